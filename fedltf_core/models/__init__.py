"""The classifier, and the table of backbones that it is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedltf_core.models.lenet5 import lenet5
from fedltf_core.models.resnet import resnet
from fedltf_core.models.small_cnn import small_cnn

ModuleT = TypeVar("ModuleT", bound=nn.Module)

BACKBONES: dict[str, Callable[[int, int], tuple[nn.Module, int]]] = {
    "small_cnn": small_cnn,
    "lenet5": lenet5,
    "resnet18": partial(resnet, 18),
    "resnet34": partial(resnet, 34),
    "resnet50": partial(resnet, 50),
}


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a classifier and to prepare images for it."""

    architecture: str
    channels: int
    image_size: int
    classes: tuple[str, ...]


class Network(nn.Module):
    """A backbone and one linear layer: pixels in [0, 1] go in, logits come out."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.backbone, self.features = BACKBONES[spec.architecture](spec.channels, spec.image_size)
        self.head = nn.Linear(self.features, len(spec.classes))

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(pixels))
        return logits


def blank(build: Callable[[], ModuleT]) -> ModuleT:
    """Build a module whose weights are about to be loaded, without drawing random ones."""
    with torch.device("meta"):
        module = build()
    return module.to_empty(device="cpu")


def blank_network(spec: ModelSpec) -> Network:
    return blank(lambda: Network(spec))
