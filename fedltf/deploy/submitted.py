"""The runs that were submitted to a deployment. Each has a folder, and a process that follows it.

That process belongs to no terminal. It holds the folder's lock, and writes the run's log.
"""

import fcntl
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from fedltf.deploy.layout import ServerFolder, read_state, write_state
from fedltf_core.errors import SettingsError
from fedltf_core.events import Event, decode_event, print_plain
from server_app.records.run_status import holds_a_run

_KEPT_LOGS = 100


@dataclass(frozen=True)
class SubmittedRun:
    """A run that was handed to a deployment's server.

    Its record has these keys:

    folder: The run folder.
    run_config: What it was submitted with.
    patient: Whether it goes on by itself after a restart of the server.
    server_start, flower_run: The ids of the server's start and of the run, once it is submitted.
    outcome: `completed`, `failed` or `interrupted`, once it has ended.
    """

    path: Path

    @classmethod
    def create(cls, server: ServerFolder) -> Self:
        """Make the folder, and drop the oldest that have ended. It is no run without a record."""
        for old in [run for run in cls.all_of(server) if run.record.get("outcome")][:-_KEPT_LOGS]:
            shutil.rmtree(old.path, ignore_errors=True)
        name = f"{datetime.now():%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}"
        (path := server.path / "submitted" / name).mkdir(parents=True)
        return cls(path)

    @classmethod
    def all_of(cls, server: ServerFolder) -> list[Self]:
        """List them, oldest first."""
        runs = (cls(file.parent) for file in sorted(server.path.glob("submitted/*/run.json")))
        return [run for run in runs if run.record]

    @property
    def server(self) -> ServerFolder:
        return ServerFolder(self.path.parent.parent)

    @property
    def app(self) -> Path:
        return self.path / "fedltf"

    @property
    def log(self) -> Path:
        return self.path / "log"

    @property
    def stop_request(self) -> Path:
        return self.path / "stop"

    @property
    def record(self) -> dict[str, Any]:
        return read_state(self.path / "run.json")

    def update(self, **values: object) -> None:
        write_state(self.path / "run.json", **self.record | values)

    @property
    def is_followed(self) -> bool:
        with (self.path / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def launch(self) -> None:
        """Start its process, unless it has one or has ended."""
        with (self.path / "lock").open("a") as lock, self.log.open("a") as log:
            for _ in range(5):  # Another process may be merely looking.
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.02)
            else:
                return
            if not self.record.get("outcome"):
                subprocess.Popen(
                    [sys.executable, "-m", "fedltf.runtimes.background", str(self.path)],
                    cwd=self.path,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    pass_fds=[lock.fileno()],  # So the lock is never free in between.
                )

    def stop(self) -> None:
        """End the run, so that no restart takes it up, and wait until it has ended."""
        self.stop_request.touch()
        self.launch()
        while self.is_followed:
            time.sleep(0.1)

    def events(self, *, follow: bool) -> Iterator[Event]:
        """Yield the log's events. With `follow`, go on until the run's process has ended."""
        with self.log.open("a+b") as log:
            log.seek(0)
            unfinished, more = b"", True
            while more:
                more = follow and self.is_followed
                *lines, unfinished = (unfinished + log.read()).split(b"\n")
                yield from filter(None, (decode_event(x.decode(errors="replace")) for x in lines))
                time.sleep(0.1 * more)


def show_log(folder: Path, *, follow: bool) -> None:
    """Print the latest run's log."""
    if not (runs := SubmittedRun.all_of(ServerFolder.of(folder))):
        raise SettingsError(f"No run has been submitted to {folder}. Use `fedltf deploy run`.")
    for event in runs[-1].events(follow=follow):
        print_plain(event)


def stop_runs(folder: Path) -> str:
    """Stop every run that has not ended, and return how to go on with each."""
    lines = []
    for run in SubmittedRun.all_of(ServerFolder.of(folder)):
        if not run.record.get("outcome"):
            run.stop()
            results = Path(run.record["folder"])
            if run.record.get("outcome") != "interrupted":
                lines.append(f"{results} had just ended.")
            elif holds_a_run(results):
                lines.append(f"Stopped. To go on: fedltf resume {shlex.quote(str(results))}")
            else:
                lines.append("Stopped a run that had not yet begun to train.")
    return "\n".join(lines) or "No run is going."
