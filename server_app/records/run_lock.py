"""One process at a time in a run folder. The system frees the lock however its holder ends."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedltf_core.errors import SettingsError

_LOCK, _HOLDER = ".lock", ".holder"


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. Raise SettingsError if another process has it."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0.5)  # Another process may be merely looking.
    except Timeout:
        raise _in_use(folder) from None
    try:
        with suppress(OSError):
            (folder / _HOLDER).write_text(f"{os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        (folder / _HOLDER).unlink(missing_ok=True)
        lock.release()


def holder_of(folder: Path) -> int | None:
    """Return the id of the process that is at work in a folder, if one is."""
    try:
        process = int((folder / _HOLDER).read_text().split()[0])
        with FileLock(folder / _LOCK, timeout=0):
            return None
    except Timeout:
        return process
    except (OSError, ValueError, IndexError):
        return None


def refuse_held_folder(folder: Path) -> None:
    if holder_of(folder):
        raise _in_use(folder)


def _in_use(folder: Path) -> SettingsError:
    try:
        holder = f"process {(folder / _HOLDER).read_text()}"
    except OSError:
        holder = "another process"
    return SettingsError(f"{folder} is in use by {holder}. Wait for it to end, or stop it.")
