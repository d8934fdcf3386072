"""Whether a folder holds a run, how that stands, and its lock. This loads no PyTorch."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedltf_core.errors import SettingsError

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
_ENTRIES = (SUMMARY, CONFIG, METRICS, "model.safetensors", "checkpoints", "sites")
_LOCK, _HOLDER = ".lock", ".holder"


def holds_a_run(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG)


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Return None if it is missing or damaged. A resume writes it anew."""
    try:
        return dict(json.loads((folder / SUMMARY).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def status_of(folder: Path) -> str | None:
    return (read_summary(folder) or {}).get("status")


def refuse_used_folder(path: Path) -> None:
    """Raise SettingsError if a new run could not have the folder to itself."""
    if os.path.isfile(path):
        raise SettingsError(f"output_dir={path} is a file. Name a new or empty folder.")
    refuse_held_folder(path)
    refuse_earlier_run(path)


def refuse_earlier_run(path: Path) -> None:
    if found := next((name for name in _ENTRIES if os.path.lexists(path / name)), None):
        raise SettingsError(
            f"output_dir={path} already holds a run ({found} is there). "
            "Name another folder, or go on with that run by `fedltf resume`."
        )


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. Raise SettingsError if another process has it.

    The system frees the lock however its holder ends.
    """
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
