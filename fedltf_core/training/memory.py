"""Fit the batch sizes to the memory that there is, and refuse classes that will not fit."""

import copy

import torch
from torch import Tensor, nn

from fedltf_core.arrays import FEW_CLASSES
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.phases import Phase
from fedltf_core.settings.schema import Settings

_COPIES_OF_WEIGHTS = 10  # Gradients, moments, a target or teacher, and the server's sums.
_TEMPORARIES = 1.5  # What the backward pass needs, as a multiple of what the forward one keeps.
_DEFAULT_SHARE = 0.5
_WORTH_A_WARNING = 4e9
# In bytes: the libraries, and what goes with a class for each image, class and feature. A pair of
# classes costs most, because L-BFGS keeps 40 tables of the transition matrix's size.
_LIBRARIES, _PER_IMAGE, _PER_CLASS, _PER_FEATURE = 0.8e9, 32, 250, 100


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


def check_classes_fit(
    classes: int, features: int, *, memory: float, largest_site: int
) -> list[str]:
    """Refuse so many classes that the probe or the search for suspects would run out of memory.

    Args:
        memory: Bytes on the smallest machine that holds a site.

    Returns:
        A warning if they take over half of it, or over 4 GB.
    """
    per_class = _PER_IMAGE * largest_site + _PER_CLASS * classes + _PER_FEATURE * features
    needed = _LIBRARIES + classes * per_class
    if classes <= FEW_CLASSES or needed <= min(_DEFAULT_SHARE * memory, _WORTH_A_WARNING):
        return []
    text = (
        f"{classes:,} classes, with {largest_site:,} images at the largest site, need about "
        f"{needed / 1e9:.1f} GB, and there are {memory / 1e9:.1f} GB."
    )
    if needed > memory:
        raise DataError(
            f"{text} Check that the labels name classes and not single images. If they do, merge "
            "or drop the rarest classes, or use a machine with more memory."
        )
    return [f"{text} Other programs may leave too little."]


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
