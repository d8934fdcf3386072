"""Keep a run's summary.json and metrics.jsonl current."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from typing import Any

from fedltf_core.errors import FedLTFError
from fedltf_core.events import Event, emit
from server_app.records.run_folder import RunFolder
from server_app.records.summary import PhaseSummary, Summary
from server_app.records.tensorboard_log import TensorBoardLog
from server_app.rounds.round import Outcome


class RunRecorder:
    """`started` is when this process took the run up, by `time.monotonic`."""

    def __init__(self, folder: RunFolder, summary: Summary, started: float) -> None:
        self.folder, self.summary = folder, summary
        self._started = started - summary.seconds  # A resumed run has taken time already.
        self._board: TensorBoardLog | None = None

    @contextmanager
    def recording(self, *, tensorboard: bool) -> Iterator[None]:
        """Save the summary now, and again with the status that says how the block ended."""
        try:
            self.save()
            if tensorboard:
                board = self.folder.path / "tensorboard"
                self._board = TensorBoardLog(board, self.folder.read_metrics())
            yield
            self.summary.status, self.summary.date = "completed", date.today().isoformat()
            self.save()
        except BaseException as error:
            self.summary.status = "failed" if isinstance(error, Exception) else "interrupted"
            if isinstance(error, Exception):
                self.summary.error = str(error) if isinstance(error, FedLTFError) else repr(error)
            with suppress(OSError):  # A full disk is the likely cause, and is told already.
                self.save()
            raise
        finally:
            if self._board:
                self._board.close()

    def save(self) -> None:
        self.summary.seconds = round(time.monotonic() - self._started, 2)
        self.folder.write_summary(self.summary)

    def warn(self, text: str) -> None:
        """Show a warning, and keep it in the summary."""
        if text not in self.summary.warnings:  # A resume does some things again.
            self.summary.warnings.append(text)
        emit(Event("warning", text))

    def add_round(
        self, phase: PhaseSummary, outcome: Outcome, seconds: float, scores: Mapping[str, Any]
    ) -> None:
        """Record the phase's latest round. `scores` are the server's own, for the same line."""
        self.summary.count_images(phase, outcome.images_counted, outcome.images_asked)
        for site in self.summary.sites:
            site.rounds_missed += site.name in outcome.left_out
        self.add_line(
            {
                "phase": phase.name,
                "round": phase.rounds,
                "seconds": round(seconds, 3),
                "sites": outcome.counted,
                "left_out": outcome.left_out,
                **outcome.metrics,
                "test_accuracy": phase.test_accuracy,
                **scores,
            }
        )

    def add_line(self, line: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl, and to TensorBoard's log if there is one."""
        self.folder.add_round(line)
        if self._board:
            self._board.add(line)
