"""Bound the memory that threads take to decode images."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class MemoryBudget:
    """Lets work begin in the order of arrival, as it fits. What exceeds the budget runs alone."""

    def __init__(self, total_bytes: int) -> None:
        self._total = self._free = total_bytes
        self._queue, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def reserved(self, wanted_bytes: int) -> Iterator[None]:
        share = min(wanted_bytes, self._total)
        # The thread that waits holds up the queue, or small images could starve a large one.
        with self._queue, self._freed:
            self._freed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._freed:
                self._free += share
                self._freed.notify()
