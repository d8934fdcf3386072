"""Flower's simulation runtime on Ray: sites train side by side, each worker a process."""

import os
import tempfile
from collections import deque
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from fedltf.runtimes.staging import stage_app
from fedltf.runtimes.superlink import SuperLink, private_superlink
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import RunError, SettingsError
from fedltf_core.events import Event, decode_event, emit
from fedltf_core.hardware import Hardware
from fedltf_core.settings.schema import Settings
from server_app.preflight import preflight
from server_app.run_folder import RunFolder

_MOST_WORKERS = 8
_BYTES_PER_WORKER = 2 << 30


def run(settings: Settings, run_config: Mapping[str, str]) -> None:
    if find_spec("ray") is None:
        raise SettingsError("runtime=ray needs Ray, which is not installed. Use runtime=inprocess.")
    try:
        plan = preflight(settings)  # Refuses bad input before Ray's slow start.
    finally:
        load_dataset.cache_clear()
    settings, hardware = plan.settings, plan.hardware
    del plan
    folder = RunFolder(settings.output_dir)
    try:
        with tempfile.TemporaryDirectory(prefix="fedltf-", ignore_cleanup_errors=True) as scratch:
            app = stage_app(Path(scratch, "fedltf"), {**run_config, "events": "encoded"})
            with private_superlink(Path(scratch)) as superlink:
                _submit_and_follow(superlink, app, _resources(settings, hardware), folder)
    except KeyboardInterrupt:
        folder.mark_ended("interrupted")
        raise
    except RunError as error:
        folder.mark_ended("failed", str(error))
        raise


def _resources(settings: Settings, hardware: Hardware) -> str:
    cpus = min(torch.get_num_threads(), os.cpu_count() or 1)
    by_memory = max(1, psutil.virtual_memory().available // _BYTES_PER_WORKER)
    workers = min(cpus, settings.partition.sites, by_memory, _MOST_WORKERS)
    each = cpus // workers
    emit(Event("note", f"Starting Ray. Workers: {workers}; CPU cores for each: {each}."))
    gpu_share = int(100 / workers) / 100 if hardware.device.type == "cuda" else 0.0
    return (
        f"num-supernodes={workers} init-args-num-cpus={workers * each} "
        f"client-resources-num-cpus={each} client-resources-num-gpus={gpu_share}"
    )


def _submit_and_follow(superlink: SuperLink, app: Path, resources: str, folder: RunFolder) -> None:
    failure = None
    log_tail: deque[str] = deque(maxlen=20)
    with superlink.flwr("run", str(app), "--stream", "--federation-config", resources) as stream:
        assert stream.stdout is not None
        try:
            for line in stream.stdout:
                if (event := decode_event(line)) is None:
                    log_tail.append(line)
                elif event.kind == "failure":
                    failure = event
                else:
                    emit(event)
        finally:
            stream.kill()
    # `flwr run` exits 0 even when the run fails, so its status says nothing.
    if failure:
        refused = failure.exit_code == SettingsError.exit_code
        raise (SettingsError if refused else RunError)(failure.text)
    if (folder.read_summary() or {}).get("status") != "completed":
        raise RunError(f"The run on Ray stopped early. Flower's log ends:\n{''.join(log_tail)}")
