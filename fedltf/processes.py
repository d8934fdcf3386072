"""Start Flower's programs, and make sure that they end. Nothing here imports PyTorch."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tomli_w

NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_PR_SET_PDEATHSIG = 1


def flower_environment(home: Path) -> dict[str, str]:
    """Return an environment with a Flower home of our own, which marks our processes too."""
    theirs = (os.environ.get(name) for name in ("no_proxy", "NO_PROXY"))  # Python reads only one.
    hosts = ",".join(filter(None, ["127.0.0.1,localhost", *theirs])).split(",")
    unproxied = "*" if "*" in hosts else ",".join(dict.fromkeys(hosts))
    return {
        **os.environ,
        **NO_TELEMETRY,
        "FLWR_HOME": str(home),
        "PATH": _search_path(),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "no_proxy": unproxied,
        "NO_PROXY": unproxied,
    }


def program(name: str) -> str:
    """Find a command even if our virtual environment is not activated."""
    return shutil.which(name, path=_search_path()) or name


def start(
    command: Sequence[str], environment: Mapping[str, str], cwd: Path, **options: Any
) -> "subprocess.Popen[str]":
    """Start a program that, on Linux, is told to stop if we are killed."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    return subprocess.Popen(
        [program(command[0]), *command[1:]],
        env=environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        encoding="utf-8",
        errors="replace",
        **options,
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def wait_until_listening(port: int, process: "subprocess.Popen[str]", seconds: float = 90) -> bool:
    """Wait until a loopback port listens. Return False if the process or the time ends first."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        if is_listening(port):
            return True
        time.sleep(0.1)
    return False


def stop_processes_of(flwr_home: Path) -> None:
    """End every process that was started with this Flower home, and their children.

    Ray's processes outlive their parents, so parentage alone would miss some.
    """
    marked = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("FLWR_HOME") == str(flwr_home):
                marked |= {process, *process.children(recursive=True)}
    for process in marked:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(marked, timeout=1)


def _search_path() -> str:
    scripts = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent)]
    return os.pathsep.join([*scripts, os.environ.get("PATH", ""), "/usr/sbin"])


@dataclass(frozen=True)
class FlowerCli:
    """Flower's own command line.

    Runs `flwr` with its own Flower home, whose default connection is that SuperLink.
    """

    home: Path

    @classmethod
    def create(cls, home: Path, port: int, authority: Path | None = None) -> "FlowerCli":
        """Write a Flower home for the connection. Without an `authority` it is not encrypted."""
        trust = {"root-certificates": str(authority)} if authority else {"insecure": True}
        superlink = {"default": "fedltf", "fedltf": {"address": f"127.0.0.1:{port}", **trust}}
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(tomli_w.dumps({"superlink": superlink}), encoding="utf-8")
        return cls(home)

    def start(self, *arguments: str) -> "subprocess.Popen[str]":
        """Start `flwr`, with all its output in one pipe."""
        environment = flower_environment(self.home)
        return start(
            ["flwr", *arguments],
            environment,
            self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def output_of(self, *arguments: str, timeout: float = 60) -> str:
        """Run `flwr` for at most `timeout` seconds, and return what it printed."""
        with self.start(*arguments) as process:
            try:
                return process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                return "Flower gave no answer."
