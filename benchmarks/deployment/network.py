"""Several machines on one: network namespaces on a bridge. Needs Linux, root and iproute2."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from fedltf.processes import NO_TELEMETRY, program
from fedltf_core.data.public.sample import read_sample

SITES = ("north", "south", "west")


@dataclass(frozen=True)
class Machine:
    """A network namespace, with one address on the bridge."""

    namespace: str
    address: str

    def start(self, log: Path, *command: str | Path, **environment: str) -> "Running":
        ours = {**os.environ, **NO_TELEMETRY, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        ours["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{ours['PATH']}"
        with log.open("w") as output:
            arguments = ["ip", "netns", "exec", self.namespace, *map(str, command)]
            process = subprocess.Popen(
                arguments, stdout=output, stderr=output, env=ours | environment
            )
        return Running(process, log)

    def signal_all(self, number: signal.Signals) -> None:
        """Signal every process on this machine."""
        for process in ip("netns", "pids", self.namespace).split():
            with suppress(ProcessLookupError):
                os.kill(int(process), number)


@dataclass(frozen=True)
class Running:
    """A process on a machine, and the file that gets its output."""

    process: "subprocess.Popen[bytes]"
    log: Path

    def wait_for(self, text: str) -> None:
        """Wait until the log holds the text, and exit if the process ends first."""
        while True:
            ended = self.process.poll() is not None
            if text in self.log.read_text():
                return
            if ended:
                raise SystemExit(f"{self.log} ended without {text!r}.")
            time.sleep(0.05)

    def traffic(self) -> tuple[int, int]:
        """Return the bytes that its machine has received and sent."""
        table = Path(f"/proc/{self.process.pid}/net/dev").read_text()
        counts = table.partition("wire:")[2].split()
        return int(counts[0]), int(counts[8])


def ip(*arguments: str) -> str:
    return subprocess.run(
        [program("ip"), *arguments], check=True, capture_output=True, text=True
    ).stdout


@contextmanager
def machines(count: int) -> Iterator[list[Machine]]:
    """Make machines that reach each other and nothing else, and remove them afterwards."""
    switch = Machine(f"fedltf-{os.getpid()}", "")
    made = [Machine(f"{switch.namespace}-{n}", f"10.77.0.{n + 1}") for n in range(count)]
    try:
        ip("netns", "add", switch.namespace)
        ip("-n", switch.namespace, "link", "add", "switch", "up", "type", "bridge")
        for number, machine in enumerate(made):
            inside, port = ("-n", machine.namespace), f"port{number}"
            ip("netns", "add", machine.namespace)
            peer = ("peer", "name", port, "netns", switch.namespace)
            ip(*inside, "link", "add", "wire", "type", "veth", *peer)
            ip("-n", switch.namespace, "link", "set", port, "master", "switch", "up")
            ip(*inside, "address", "add", f"{machine.address}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip(*inside, "link", "set", device, "up")
        yield made
    finally:
        for machine in (*made, switch):
            with suppress(subprocess.CalledProcessError):
                machine.signal_all(signal.SIGKILL)
                ip("netns", "delete", machine.namespace)


class Deployment:
    """A server on the first machine, and a site with 30 pictures on each of the others."""

    def __init__(self, out: Path, hosts: Sequence[Machine]) -> None:
        self.out, self.folder, self.images = out, out / "deployment", out / "images"
        self.server, self.sites = hosts[0], dict(zip(SITES, hosts[1:], strict=True))
        self._starts = 0
        sample = read_sample().train
        for number, picture in enumerate(sample.images[np.arange(90)]):
            folder = self.images / SITES[number % 3] / str(sample.labels[number])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture[0]).save(folder / f"{number}.png")
        options = ("--server", self.server.address, "--site", *SITES)
        self.fedltf("init", "deploy", "init", self.folder, *options).process.wait()

    def fedltf(self, name: str, *arguments: str | Path) -> Running:
        return self.server.start(self._log(name), "fedltf", *arguments)

    def start_server(self) -> Running:
        running = self.server.start(self._log("server"), self.folder / "server/start.sh")
        running.wait_for("Ready")
        return running

    def start_site(self, name: str) -> Running:
        script = self.folder / "sites" / name / "start.sh"
        return self.sites[name].start(self._log(name), script, self.images / name)

    def _log(self, name: str) -> Path:
        self._starts += 1
        return self.out / f"{self._starts:02}-{name}.log"
