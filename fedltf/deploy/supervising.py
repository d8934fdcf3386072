"""What the server's and the sites' start scripts share, and the log of a site's processes."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedltf.deploy.layout import write_state
from fedltf.processes import flower_environment, stop_processes_of
from fedltf_core.errors import SettingsError

LOST_REPLY = "Failed to push task output"  # Flower's words, which our worker uses too.
AFTER_CUDA_ERROR = 3  # The worker's exit status.
# Flower's eight lines for each message, which sent.jsonl records better.
_ROUTINE = re.compile(r"INFO\S* ?\S*: +($|\[RUN |Receiv(ing:|ed succ)|Sending:|Sent succ)")
# Lines after which the SuperNode has to start again, and what each means.
_FATAL_LINES = {
    "Failed to activate SuperNode": "The server refused this key. That is usual for a minute "
    "after a crash; otherwise the coordinator has to add it",
    # After a freeze, it would wait for ever for the rest of that reply, and look alive.
    LOST_REPLY: "The SuperNode has lost a reply",
}
_STATES = {
    "SuperNode ID:": "connected",
    "Connection successful": "connected",
    "Connection attempt failed": "unreachable",
}


@contextmanager
def sole_supervisor(folder: Path) -> Iterator[tuple[dict[str, str], Path]]:
    """Hold a folder, end what a killed start left, and yield an environment and an empty cwd."""
    home, empty = folder / "run" / "flwr-home", folder / "run" / "empty"
    lock = FileLock(folder / "run" / "lock")
    try:
        empty.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # Mail and zip files lose the mode.
        lock.acquire(timeout=0.5)  # `deploy status` may be merely looking.
    except Timeout:
        raise SettingsError(
            f"{folder} has been started already. Stop that start.sh first."
        ) from None
    except OSError as error:
        raise SettingsError(
            f"{folder} cannot be written ({error.strerror}). Give it to this user."
        ) from error
    try:
        stop_processes_of(home)
        yield flower_environment(home), empty
    finally:
        stop_processes_of(home)
        lock.release()


def is_supervised(folder: Path) -> bool:
    """Say whether the folder's start script is running."""
    if not (file := folder / "run" / "lock").exists():
        return False
    try:
        with FileLock(file, timeout=0):
            return False
    except Timeout:
        return True


def stop_gently(process: "subprocess.Popen[str]") -> None:
    """Send SIGTERM, and wait a little for the process to end."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)


def say(text: str) -> None:
    print(f"fedltf: {text}", flush=True)


class SiteLog:
    """Processes write to `pipe`. `fatal` gathers the reasons to start the SuperNode again."""

    def __init__(self, state_file: Path) -> None:
        self.fatal: list[str] = []
        self._state_file, self._state = state_file, ("", "")
        reading, self.pipe = os.pipe()
        threading.Thread(target=self._read, args=(reading,), daemon=True).start()

    def note(self, state: str, reason: str = "") -> None:
        """Record the state of the connection, for `deploy status`."""
        if (state, reason) != self._state:
            self._state = state, reason
            with suppress(OSError):
                write_state(self._state_file, state=state, reason=reason, since=time.time())

    def _read(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as lines:
            for line in (each for each in lines if not _ROUTINE.search(each)):
                with suppress(OSError):  # The terminal has been closed.
                    print(line, end="", flush=True)
                self.fatal.extend(why for text, why in _FATAL_LINES.items() if text in line)
                for state in (state for text, state in _STATES.items() if text in line):
                    self.note(state)
