"""How much of the run is done, and how long the rest will take."""

import time

from fedltf_core.events import Event, emit


class Progress:
    """Extrapolates from the time that the work so far took. Work is in supervised epochs."""

    def __init__(self, total_work: float, done_before: float = 0.0) -> None:
        self._total = total_work
        self._done = self._before = done_before
        self._started = time.monotonic()

    def advance(self, work: float, doing: str) -> None:
        """Add finished work, and move the progress bar."""
        self._done += work
        emit(Event("tick", doing, *self._state()))

    def announce(self, line: str) -> None:
        """Show a finished round's line."""
        emit(Event("round", line, *self._state()))

    def _state(self) -> tuple[float, float | None]:
        share = min(1.0, self._done / self._total) if self._total else 0.0
        if self._done == self._before:
            return share, None
        pace = (time.monotonic() - self._started) / (self._done - self._before)
        return share, pace * self._total * (1 - share)
