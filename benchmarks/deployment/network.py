"""Several machines on one: network namespaces on a bridge. Needs Linux, root and iproute2."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from client_app.site.approvals import Approvals
from fedltf.processes import NO_TELEMETRY, program
from fedltf_core.data.public.sample import read_sample
from fedltf_core.fingerprint import CODE_ROOT
from fedltf_core.settings.policy import USUAL_MIN_IMAGES
from server_app.records.run_folder import RunFolder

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

    @contextmanager
    def unplugged(self) -> Iterator[None]:
        ip("-n", self.namespace, "link", "set", "wire", "down")
        yield
        ip("-n", self.namespace, "link", "set", "wire", "up")

    def limit_uplink(self, rate: str) -> None:
        """`rate` is as tc takes it, such as 1mbit."""
        shaping = ("root", "tbf", "rate", rate, "burst", "16kb", "latency", "400ms")
        ip("netns", "exec", self.namespace, program("tc"), "qdisc", "add", "dev", "wire", *shaping)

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

    def await_upload(self, count: float) -> int:
        """Wait until its machine has sent that many more bytes, and return how many it has."""
        before = self.traffic()[1]
        while (sent := self.traffic()[1] - before) < count:
            time.sleep(0.002)
        return sent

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


def sample_sites(folder: Path, sizes: Sequence[int] = (30, 30, 30)) -> Path:
    """Write that many of the bundled pictures for each site, and return the folder."""
    sample, owners = read_sample().train, np.repeat(SITES, sizes)
    for number, picture in enumerate(sample.images[np.arange(len(owners))]):
        own = folder / owners[number] / str(sample.labels[number])
        own.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture[0]).save(own / f"{number}.png")
    return folder


class Deployment:
    """A server on the first machine, and a site on each of the others.

    Args:
        images: Has a folder for each site. Without it, each gets a few of the bundled pictures.
        release: The checkout whose FedLTF is used, if not this one. It can be changed later.
    """

    def __init__(
        self,
        out: Path,
        hosts: Sequence[Machine],
        images: Path | None = None,
        release: Path | None = None,
    ) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self.folder = out, out / "deployment"
        self.images = images or sample_sites(out / "images")
        self.server, self.sites = hosts[0], dict(zip(SITES, hosts[1:], strict=False))
        self.release, self._starts = release, 0
        options = ("--production", "--server", self.server.address, "--site", *self.sites)
        self.fedltf("init", "deploy", "init", self.folder, *options).process.wait()

    def fedltf(self, name: str, *arguments: str | Path) -> Running:
        return self._start(self.server, name, "fedltf", *arguments)

    def train(self, name: str, *overrides: str) -> Running:
        """Start a run whose folder is `name` in the benchmark's."""
        folder = f"output_dir={self.out / name}"
        return self.fedltf(name, "deploy", "run", self.folder, folder, *overrides)

    def approved(self, name: str, *overrides: str) -> Running:
        """Start a run as `train` does, and have the sites say yes if they ask."""
        running = self.train(name, *overrides)
        self.approve(
            lambda: running.process.poll() is not None or "Runs on" in running.log.read_text()
        )
        return running

    def edit_policies(self, old: str, new: str) -> None:
        for file in self.folder.glob("sites/*/site.toml"):
            file.write_text(file.read_text().replace(old, new))

    def approve(self, has_ended: Callable[[], bool]) -> float:
        """Say yes at each site as its operator would. Return the seconds that the run waited."""
        began, unasked = None, set(self.sites)
        while unasked and not has_ended():
            for name in sorted(unasked):
                folder = self.folder / "sites" / name
                if Approvals(folder / "records").waiting():
                    began = began or time.monotonic()
                    answer = ("sh", "-c", 'echo y | fedltf deploy approve "$0"', folder)
                    self._start(self.sites[name], f"{name}-approves", *answer).process.wait()
                    unasked.remove(name)
            time.sleep(0.05)
        return time.monotonic() - began if began else 0.0

    def simulate(self, name: str, like: str) -> Path:
        """Simulate the run of that name on the same images and threads, and return the folder."""
        settings = RunFolder(self.out / like).read_settings()
        same = [x for x in settings.overrides or () if not x.startswith("federation.")]
        same += [f"federation.min_images={USUAL_MIN_IMAGES}"]
        same += [f"privacy.secure_aggregation={settings.privacy.secure_aggregation}"]
        data = (f"data.path={self.images}", f"output_dir={self.out / name}")
        running = self.fedltf(name, "run", *same, *data)
        if running.process.wait():
            raise SystemExit(f"The simulation failed; see {running.log}.")
        return self.out / name

    def start_all(self) -> dict[str, Running]:
        """Start every machine, and wait until the sites have joined."""
        started = {"server": self.start_server(), **{n: self.start_site(n) for n in self.sites}}
        for name in self.sites:
            started[name].wait_for("SuperNode ID")
        return started

    def start_server(self) -> Running:
        running = self._start(self.server, "server", self.folder / "server/start.sh")
        running.wait_for("Ready")
        return running

    def start_site(self, name: str) -> Running:
        script = self.folder / "sites" / name / "start.sh"
        return self._start(self.sites[name], name, script, self.images / name)

    def stop_all(self) -> None:
        for machine in (self.server, *self.sites.values()):
            machine.signal_all(signal.SIGKILL)

    def sent_by(self, name: str) -> list[dict[str, Any]]:
        log = self.folder / "sites" / name / "work" / "sent.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()]

    def _start(self, machine: Machine, name: str, *command: str | Path) -> Running:
        self._starts += 1
        environment = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(self.release or CODE_ROOT)}
        if machine is self.server:  # A site has its own.
            environment["FEDLTF_CACHE"] = str(self.out / "cache")
        return machine.start(self.out / f"{self._starts:02}-{name}.log", *command, **environment)
