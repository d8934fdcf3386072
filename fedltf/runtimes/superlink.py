"""A simulation SuperLink of our own, which leaves the user's Flower home and daemon alone."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedltf.runtimes import NO_TELEMETRY
from fedltf_core.data.locate import cache_folder
from fedltf_core.errors import RunError

_START_SECONDS = 90


@dataclass(frozen=True)
class SuperLink:
    environment: dict[str, str]
    folder: Path

    def flwr(self, *arguments: str) -> "subprocess.Popen[str]":
        """Start a `flwr` command against this SuperLink."""
        return subprocess.Popen(
            [program("flwr"), *arguments],
            env=self.environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )


def program(name: str) -> str:
    """Find one of Flower's commands even if our virtual environment is not activated."""
    return shutil.which(name, path=_search_path()) or name


def _search_path() -> str:
    ours = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent)]
    return os.pathsep.join([*ours, os.environ.get("PATH", "")])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def private_superlink(scratch: Path) -> Iterator[SuperLink]:
    # Ray's workers import from the working directory first, so it has to be empty.
    home, empty, log = scratch / "flwr-home", scratch / "empty", scratch / "superlink.log"
    home.mkdir()
    empty.mkdir()
    port = free_port()
    (home / "config.toml").write_text(
        '[superlink]\ndefault = "own"\n'
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = {
        **os.environ,
        **NO_TELEMETRY,
        "FEDLTF_CACHE": str(cache_folder()),
        "FLWR_HOME": str(home),
        "PATH": _search_path(),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, keeps Ray on loopback.
        "no_proxy": "127.0.0.1,localhost",
    }
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        environment.pop(name, None)  # Else every worker takes that many, not its own share.
    command = [program("flower-superlink"), "--insecure", "--simulation"]
    command += [
        "--disable-runtime-dependency-installation",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            cwd=empty,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        _wait_for(port, process, log)
        yield SuperLink(environment, empty)
    finally:
        stop_processes_of(home)
        process.wait()


def _wait_for(port: int, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.1)
    raise RunError(f"Flower's SuperLink did not start:\n{log.read_text(errors='replace')[-2000:]}")


def stop_processes_of(flwr_home: Path) -> None:
    """End every process that was started with this Flower home, and their children.

    Ray's processes outlive their parents, so parentage alone would miss some.
    """
    ours = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("FLWR_HOME") == str(flwr_home):
                ours |= {process, *process.children(recursive=True)}
    for process in ours:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(ours, timeout=1)
