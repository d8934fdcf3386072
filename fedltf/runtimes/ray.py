"""Flower's simulation runtime on Ray: sites train side by side, each worker a process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from fedltf.processes import (
    FlowerCli,
    flower_environment,
    free_port,
    start,
    stop_processes_of,
    wait_until_listening,
)
from fedltf.runtimes.submission import ServerStoppedError, Submission, stage_app
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.errors import RunError, SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.settings.schema import Settings
from server_app.planning.preflight import check_machine, preflight
from server_app.records.run_folder import RunFolder

_MOST_LOCAL_WORKERS, _MOST_CLUSTER_WORKERS = 8, 64
_BYTES_PER_WORKER = 2 << 30
_CONNECT_SECONDS = 45
_LIST_MACHINES = """
import json, sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
print(json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))
"""


@dataclass(frozen=True)
class Workers:
    """How many Ray workers there are, and the CPU cores and the share of a GPU that each has."""

    count: int
    cpus: int
    gpus: float


def run(settings: Settings, run_config: Mapping[str, str]) -> None:
    """Start a private SuperLink, and simulate the run on it."""
    if find_spec("ray") is None:
        raise SettingsError("runtime=ray needs Ray, which is not installed. Use runtime=inprocess.")
    on_gpu, address = check_machine(settings).device.type == "cuda", settings.ray.address
    if not settings.resumed:
        settings = preflight(settings).settings  # Refuses bad input before Ray's slow start.
    workers = (
        cluster_workers(settings, _machines(address))
        if address
        else local_workers(settings, on_gpu)
    )
    doing = f"Joining Ray at {address}" if address else "Starting Ray"
    shares = f"CPU cores for each: {workers.cpus}; GPU share: {workers.gpus:g}"
    emit(Event("note", f"{doing}. Workers: {workers.count} (ray.workers); {shares}."))
    resources = (
        f"num-supernodes={workers.count} client-resources-num-cpus={workers.cpus} "
        f"client-resources-num-gpus={workers.gpus}"
    )
    if not address:
        resources += f" init-args-num-cpus={workers.count * workers.cpus}"
    # Flower fills a cluster with workers, so there only the messages under way can cap them.
    window = workers.count if address else 4 * workers.count
    folder = RunFolder(settings.output_dir)
    with (
        _recording_failure(folder),
        tempfile.TemporaryDirectory(prefix="fedltf-", ignore_cleanup_errors=True) as scratch,
    ):
        app = stage_app(
            Path(scratch, "fedltf"),
            settings,
            {**run_config, "events": "encoded", "window": str(window)},
        )
        with private_superlink(Path(scratch), address) as control:
            Submission(control, folder.path).follow(app, "--federation-config", resources)


def local_workers(settings: Settings, on_gpu: bool) -> Workers:
    """Share out this machine's cores, memory and GPUs, where `ray.*` does not say how."""
    asked, cores = settings.ray, min(torch.get_num_threads(), os.cpu_count() or 1)
    if asked.gpus and not on_gpu:
        raise SettingsError(f"ray.gpus={asked.gpus:g} needs a CUDA device. Drop it.")
    by_memory = psutil.virtual_memory().available // _BYTES_PER_WORKER
    fitting = max(1, min(cores // (asked.cpus or 1), by_memory, _MOST_LOCAL_WORKERS))
    count = min(asked.workers or fitting, settings.partition.sites)
    if asked.gpus:
        count = min(count, torch.cuda.device_count() * int(1 / asked.gpus))
    gpus = asked.gpus if asked.gpus is not None else int(100 / count) / 100 if on_gpu else 0.0
    return Workers(count, asked.cpus or max(1, cores // count), gpus)


def cluster_workers(settings: Settings, machines: list[dict[str, float]]) -> Workers:
    """Fit workers into a cluster. `machines` has Ray's resources of each, such as CPU and GPU."""
    cpus, gpus = settings.ray.cpus or 1, settings.ray.gpus or 0.0
    room = sum(
        int(min(each.get("CPU", 0) / cpus, each.get("GPU", 0) / gpus if gpus else float("inf")))
        for each in machines
    )
    if not room:
        raise SettingsError(
            f"No machine at ray.address={settings.ray.address} has ray.cpus={cpus} and "
            f"ray.gpus={gpus:g}. Ask for less."
        )
    most = settings.ray.workers or _MOST_CLUSTER_WORKERS
    return Workers(min(room, most, settings.partition.sites), cpus, gpus)


def _machines(address: str) -> list[dict[str, float]]:
    """Ask in another process, because Ray goes on trying a wrong address for minutes."""
    try:
        command = [sys.executable, "-I", "-c", _LIST_MACHINES, address]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_CONNECT_SECONDS)
        if answer.returncode == 0:
            return list(json.loads(answer.stdout.splitlines()[-1]))
        cause = answer.stderr.strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_CONNECT_SECONDS} s"
    raise SettingsError(
        f"ray.address={address} cannot be joined ({cause:.300}). Give the head's HOST:PORT, and "
        "run this on a machine of the cluster."
    )


@contextmanager
def _recording_failure(folder: RunFolder) -> Iterator[None]:
    """Put into summary.json what a ServerApp that was killed could not."""
    try:
        yield
    except KeyboardInterrupt:
        folder.mark_ended("interrupted")
        raise
    except RunError as error:
        cause = error.cause if isinstance(error, ServerStoppedError) else str(error)
        folder.mark_ended("failed", cause)
        raise


@contextmanager
def private_superlink(scratch: Path, ray_address: str | None) -> Iterator[FlowerCli]:
    """Run a SuperLink on a free loopback port, and end it and all that it started afterwards."""
    # Ray's workers import from the working directory first, so it has to be empty.
    home, empty, log = scratch / "flwr-home", scratch / "empty", scratch / "superlink.log"
    empty.mkdir()
    port = free_port()
    control = FlowerCli.create(home, port)
    environment = {
        **flower_environment(home),
        "FEDLTF_CACHE": str(cache_folder()),
        "RAY_ADDRESS": ray_address or "local",
    }
    if not ray_address:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On every system: loopback only.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        environment.pop(name, None)  # Else every worker takes that many, not its own share.
    command = [
        "flower-superlink",
        "--insecure",
        "--simulation",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command.append("--disable-runtime-dependency-installation")
    with log.open("wb") as output:
        process = start(command, environment, empty, stdout=output, stderr=output)
    try:
        if not wait_until_listening(port, process):
            raise RunError(
                f"Flower's SuperLink did not start:\n{log.read_text(errors='replace')[-2000:]}"
            )
        yield control
    finally:
        stop_processes_of(home)
        process.wait()
