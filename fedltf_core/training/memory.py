"""Fit the batch sizes to the memory of the device that trains."""

import copy
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from fedltf_core.errors import SettingsError
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.phases import Phase
from fedltf_core.settings.schema import Settings

_COPIES_OF_WEIGHTS = 10  # Gradients, moments, a target or teacher, and the server's sums.
_TEMPORARIES = 1.5  # What the backward pass needs, as a multiple of what the forward one keeps.
_DEFAULT_SHARE = 0.5


def total_memory(device: torch.device) -> int:
    """Return the device's memory in bytes. Not the free part, so that runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = psutil.virtual_memory().total
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # A container may have less than its host.
            total = min(total, int(Path(limit).read_text()))
    return total


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def with_batches_that_fit(
    settings: Settings, network: Network, spec: ModelSpec, *, memory: int, largest_site: int
) -> tuple[Settings, list[str]]:
    """Halve a preset's batch until it takes half the memory; refuse one beyond all of it.

    Args:
        memory: Bytes on the smallest device that trains.
        largest_site: Images at the largest site, which no batch can exceed.

    Returns:
        The settings, and a note for each batch size that was lowered.
    """
    phases = {name: phase for name, phase in settings.phases.items() if phase.backbone_batch_size}
    per_image = _bytes_per_image(network, spec) if phases else 0
    fixed = _COPIES_OF_WEIGHTS * weight_bytes(network)

    def needed(phase: Phase, batch: int) -> float:
        return fixed + _TEMPORARIES * per_image * phase.views * min(batch, largest_site)

    notes = []
    for name, phase in phases.items():
        key, batch = f"{name}.batch_size", phase.backbone_batch_size
        while (
            not settings.fixes(key) and batch > 3 and needed(phase, batch) > _DEFAULT_SHARE * memory
        ):
            batch //= 2
        if needed(phase, batch) > memory:
            raise SettingsError(
                f"{key}={batch} needs about {needed(phase, batch) / 1e9:.1f} GB at "
                f"{spec.image_size} px, and there are {memory / 1e9:.1f} GB. "
                f"Lower {key} or data.image_size, or choose a smaller model."
            )
        if batch != phase.backbone_batch_size:
            notes.append(f"{key} is {batch}, not {phase.backbone_batch_size}, to fit in memory.")
            settings = settings.with_values({key: batch})
    return settings, notes


def _bytes_per_image(network: Network, spec: ModelSpec) -> int:
    """Measure what a forward pass keeps for the backward one."""
    trial = copy.deepcopy(network).cpu().train()
    weights = {each.untyped_storage().data_ptr() for each in trial.parameters()}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            kept[address] = tensor.detach()

    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
    ):
        trial(torch.zeros(2, *spec.preprocessing.shape))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) // 2
