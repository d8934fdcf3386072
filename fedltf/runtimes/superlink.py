"""A simulation SuperLink of our own, which leaves the user's Flower home and daemon alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedltf.flower_cli import FlowerCli
from fedltf.processes import (
    flower_environment,
    free_port,
    start,
    stop_processes_of,
    wait_until_listening,
)
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.errors import RunError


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
