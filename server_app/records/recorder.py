"""Keep a run's summary.json, metrics.jsonl and progress current, also through a resume."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

from fedltf_core.errors import FedLTFError, import_extra
from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from server_app.records.run_folder import RunFolder
from server_app.records.summary import PhaseSummary, Summary
from server_app.rounds import Outcome

_OURS = ".fedltf"
_NOT_MEASURES = ("format_version", "round")


def require_tensorboard() -> None:
    import_extra("tensorboard", "tensorboard")


class TensorBoardLog:
    """Starts from the rounds that still count, so a resume leaves no round in it twice."""

    def __init__(self, folder: Path, lines: Iterable[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob(f"*{_OURS}"):
            earlier.unlink()
        self._writer, self._step = SummaryWriter(str(folder), filename_suffix=_OURS), 0
        for line in lines:
            self.add(line)

    def add(self, line: Mapping[str, Any]) -> None:
        self._step += 1
        for name, value in line.items():
            if isinstance(value, int | float) and name not in _NOT_MEASURES:
                tag = name if name == "test_accuracy" else f"{line['phase']}/{name}"
                self._writer.add_scalar(tag, value, self._step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class RunRecorder:
    """The writer of a run's summary and metrics.

    `started` is when this process took the run up, by `time.monotonic`.
    """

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


def resumed_summary(
    fresh: Summary, saved: Summary | None, on_disk: Mapping[str, Any], damaged: Sequence[str]
) -> tuple[Summary, list[str]]:
    """Return the summary, with this resume noted in it, and what to warn of.

    Args:
        fresh: What a new run on this machine would start with.
        saved: The checkpoint's, if there is one.
        on_disk: The content of summary.json, which has what was said after that checkpoint.
        damaged: The names of later checkpoints that could not be read.
    """
    summary, warnings = fresh, []
    if saved:
        summary = saved.model_copy(update={"hardware": fresh.hardware})
        summary.warnings = list(dict.fromkeys([*saved.warnings, *on_disk.get("warnings", [])]))
        if saved.hardware != fresh.hardware:
            warnings.append(
                f"The run was on {saved.hardware}, and goes on with {fresh.hardware}, "
                "which rounds differently."
            )
    last = summary.phases[-1] if summary.phases else None
    where = f"after {last.name} round {last.rounds}" if last else "from the start"
    interrupted = on_disk.get("status") == "interrupted"
    why = on_disk.get("error") or (
        "it was interrupted" if interrupted else "its process was killed"
    )
    summary.resumes = [*on_disk.get("resumes", []), f"Resumed {where}: {why}"]
    emit(Event("note", f"Going on {where}."))
    if damaged:
        warnings.append(f"{format_names(damaged)} is damaged, so the run goes on {where}.")
    return summary, warnings
