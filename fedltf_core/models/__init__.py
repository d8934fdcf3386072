"""The classifier, and the table of backbones that it is built from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedltf_core.images.preprocessing import Fit, Interpolation, Pair, Preprocessing
from fedltf_core.models.backbones import TrainingCrop, lenet5, resnet, small_cnn
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec
from fedltf_core.models.wavelets import wavelet_cnn
from fedltf_core.settings.privacy import PrivacyStatement
from fedltf_core.targets import Predicts, Target, target_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# Each takes the channels and the image size, and returns a module and its number of features.
BACKBONES: dict[str, Callable[[int, int], tuple[nn.Module, int]]] = {
    "small_cnn": small_cnn,
    "wavelet_cnn": wavelet_cnn,
    "lenet5": lenet5,
    "resnet18": partial(resnet, 18),
    "resnet34": partial(resnet, 34),
    "resnet50": partial(resnet, 50),
}
_STANDARD_LENGTH = 10.0


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a classifier and to prepare images for it.

    Attributes:
        crop: The side of the square that the backbone cuts from each image, if it does.
        label_free_backbone: No label of this data has shaped the backbone.
        interpolation: The filter that resizes, in the decoder and in a pretrained backbone.
        privacy: What the run that trained it protected; None if its file does not say.
        thresholds: For each finding, the probability from which it counts as present.
    """

    architecture: str
    channels: int
    image_size: int
    classes: tuple[str, ...]
    fit: Fit = "stretch"
    white_level: int | None = None
    crop: int | None = None
    pretrained: PretrainedSpec | None = None
    label_free_backbone: bool = False
    interpolation: Interpolation = "bilinear"
    window: Pair | None = None
    float_range: Pair | None = None
    privacy: PrivacyStatement | None = None
    predicts: Predicts = "class"
    thresholds: tuple[float, ...] | None = None

    @property
    def target(self) -> Target:
        return target_of(self.predicts, self.classes, self.thresholds)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(
            self.channels,
            self.image_size,
            self.fit,
            self.white_level,
            self.interpolation,
            self.window,
            self.float_range,
        )


class Network(nn.Module):
    """A backbone and one linear layer.

    It takes pixels in [0, 1] of shape (batch, channels, side, side), and gives logits of shape
    (batch, classes). `features` is the width of the backbone's output.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.backbone: nn.Module
        if spec.pretrained:
            self.backbone, self.features = (
                PretrainedBackbone(spec.pretrained, interpolation=spec.interpolation),
                spec.pretrained.features,
            )
        else:
            build = BACKBONES[spec.architecture]
            self.backbone, self.features = build(spec.channels, spec.crop or spec.image_size)
        if spec.crop:
            self.backbone = nn.Sequential(TrainingCrop(spec.crop), self.backbone)
        self.head, self.target = nn.Linear(self.features, len(spec.classes)), spec.target

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(pixels))
        return logits


def build_uninitialised(build: Callable[[], ModuleT]) -> ModuleT:
    """Build a module whose weights are about to be loaded, without drawing random ones."""
    with torch.device("meta"):
        module = build()
    # Not by `to_empty`, which takes half a second to import SymPy in every new process.
    for part in module.modules():
        tensors = (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False))
        for name, each in (pair for pair in tensors if pair[1].is_meta):
            empty = torch.empty(each.shape, dtype=each.dtype)
            is_parameter = isinstance(each, nn.Parameter)
            setattr(part, name, nn.Parameter(empty, each.requires_grad) if is_parameter else empty)
    return module


def uninitialised_network(spec: ModelSpec) -> Network:
    return build_uninitialised(lambda: Network(spec))


def standard_scale(mean_square: float) -> float:
    """Return the divisor for centred features with that mean square length."""
    return math.sqrt(max(mean_square, 1e-12)) / _STANDARD_LENGTH


@torch.no_grad()
def adapt_to_standardised(head: nn.Linear, centre: Tensor, scale: Tensor | float) -> None:
    """Make the layer give for (x - centre) / scale what it gave for x.

    `centre` has shape (features,), and `scale` is one number.
    """
    head.bias.add_(head.weight @ centre)
    head.weight.mul_(scale)


def adapt_to_raw(head: nn.Linear, centre: Tensor, scale: Tensor | float) -> None:
    """Make the layer give for x what it gave for (x - centre) / scale."""
    adapt_to_standardised(head, -centre / scale, 1 / scale)
