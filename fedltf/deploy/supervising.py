"""What the server's and the sites' start scripts share."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedltf.processes import flower_environment, stop_processes_of
from fedltf_core.errors import SettingsError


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
