"""Progress, as one-line events: only a run's log reaches whoever submitted it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Literal

from fedltf_core.errors import DataError, FedLTFError, RunError, SettingsError

_MARK = "fedltf-event "
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
DRY_RUN_ENDED = "Dry run: nothing was trained."
# A fixed list, since the words leave the site.
Activity = Literal["reading images", "making features", "training"]
Watcher = Callable[[Activity, float], None]
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@dataclass(frozen=True)
class Event:
    """Something that a person may want to see.

    A `tick` moves a progress bar and a `round` also deserves a line; both carry `done`, the
    finished fraction of the whole run. A `failure` carries the exit code that it calls for,
    the `cause` "data" if it was a DataError, and the `overrides` of a RunError.
    """

    kind: Literal["note", "warning", "tick", "round", "failure"]
    text: str
    done: float = 0.0
    seconds_left: float | None = None
    exit_code: int = 0
    cause: str = ""
    overrides: list[str] = field(default_factory=list)

    def plain(self) -> str:
        """Return the line that a person reads."""
        prefix = {"warning": "Warning: ", "failure": "The run failed: "}.get(self.kind, "")
        known = self.kind == "round" and self.seconds_left is not None
        return (
            prefix
            + printable(self.text)
            + (f"  {format_duration(self.seconds_left or 0)} left" if known else "")
        )

    def encoded(self) -> str:
        """Return the line that `decode_event` finds in a log."""
        return _MARK + json.dumps(asdict(self))


Listener = Callable[[Event], None]


def decode_event(line: str) -> Event | None:
    """Return the event in a line of a log, if it holds one."""
    _, mark, payload = line.partition(_MARK)
    try:
        # Other output can share the line, since threads write to one log.
        return Event(**json.JSONDecoder().raw_decode(payload)[0]) if mark else None
    except (ValueError, TypeError):
        return None


def failure_event(error: FedLTFError) -> Event:
    cause = "data" if isinstance(error, DataError) else ""
    overrides = list(error.overrides) if isinstance(error, RunError) else []
    return Event("failure", str(error), exit_code=error.exit_code, cause=cause, overrides=overrides)


def error_from(failure: Event) -> FedLTFError:
    """Undo `failure_event`, in the process that shows the run."""
    if failure.cause == "data":
        return DataError(failure.text)
    if failure.exit_code == SettingsError.exit_code:
        return SettingsError(failure.text)
    error = RunError(failure.text)
    error.overrides = failure.overrides
    return error


def print_plain(event: Event) -> None:
    if event.kind != "tick":
        print(event.plain(), flush=True)


def print_encoded(event: Event) -> None:
    print(event.encoded() + "\n", end="", flush=True)


_listener: ContextVar[Listener] = ContextVar("listener", default=print_plain)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the events that are emitted inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def emit(event: Event) -> None:
    _listener.get()(event)


def format_duration(seconds: float) -> str:
    """Format a duration as m:ss or h:mm:ss."""
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align a table: the first column to the left, the others to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    )


def printable(text: str) -> str:
    """Spell out what in a user's names would steer a terminal, or cannot be encoded."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def report_progress(activity: Activity, done: float) -> None:
    """Tell the watcher the finished fraction. It may raise, to abandon the task.

    Only a deployed site's worker listens, so this costs nothing.
    """
    if watcher := _watcher.get():
        watcher(activity, done)


def part_of_progress(start: float, share: float) -> AbstractContextManager[None]:
    """Have what is reported inside count as that share of a longer activity."""
    outer = _watcher.get()
    return watching(outer and (lambda activity, done: outer(activity, start + share * done)))


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
