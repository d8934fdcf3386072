"""Submit the app to a SuperLink, pass its events on, and learn how it really ended."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedltf.flower_cli import FlowerCli
from fedltf_core.errors import DataError, RunError, SettingsError
from fedltf_core.events import Event, decode_event, emit
from server_app.records.run_folder import RunFolder

_STARTED = re.compile(r"started run (\d+)")


class ServerStoppedError(RunError):
    """The ServerApp ended without saying why, so the message ends with Flower's log."""

    cause = "The server stopped before the run was done."

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log

    def __str__(self) -> str:
        return f"{self.cause} Flower's log ends:\n{self.log}"


class Submission:
    """One `flwr run`. `run_id` is Flower's, once its log has named it."""

    def __init__(self, control: FlowerCli, folder: RunFolder) -> None:
        self.run_id: str | None = None
        self._control, self._folder = control, folder

    def follow(self, app: Path, *options: str) -> None:
        """Submit the app and emit its events until it ends. Raise unless it completed."""
        failure = None
        log_tail: deque[str] = deque(maxlen=12)
        with self._control.start("run", str(app), "--stream", *options) as stream:
            assert stream.stdout is not None
            try:
                for line in stream.stdout:
                    if (event := decode_event(line)) is None:
                        log_tail.append(line)
                        if started := _STARTED.search(line):
                            self.run_id = started[1]
                    elif event.kind == "failure":
                        failure = event
                    else:
                        emit(event)
            finally:
                stream.kill()
        # `flwr run` exits 0 even when the run fails, so its status says nothing.
        if failure:
            raise _error_for(failure)
        if (self._folder.read_summary() or {}).get("status") != "completed":
            raise ServerStoppedError("".join(log_tail).rstrip())


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    """Put into summary.json what a ServerApp that was killed could not."""
    try:
        yield
    except KeyboardInterrupt:
        folder.mark_ended("interrupted")
        raise
    except ServerStoppedError as error:
        folder.mark_ended("failed", error.cause)
        raise
    except RunError as error:
        folder.mark_ended("failed", str(error))
        raise


def _error_for(failure: Event) -> Exception:
    if failure.cause == "data":
        return DataError(failure.text)
    return (SettingsError if failure.exit_code == SettingsError.exit_code else RunError)(
        failure.text
    )
