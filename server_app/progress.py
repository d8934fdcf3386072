"""How much of the run is done, and how long the rest will take."""

import time

from fedltf_core.events import Event, emit


class Progress:
    """Extrapolates from the time that the work so far took. Work is in supervised epochs."""

    def __init__(self, total_work: float) -> None:
        self._total = total_work
        self._done = 0.0
        self._started = time.monotonic()

    def advance(self, work: float, doing: str) -> None:
        self._done += work
        emit(Event("tick", doing, *self._state()))

    def announce(self, line: str) -> None:
        emit(Event("round", line, *self._state()))

    def _state(self) -> tuple[float, float | None]:
        if not self._done:
            return 0.0, None
        share = min(1.0, self._done / self._total)
        return share, (time.monotonic() - self._started) * (1 - share) / share
