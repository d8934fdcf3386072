"""The classifier, and the table of backbones that it is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedltf_core.images.preprocessing import Fit, Interpolation, Pair, Preprocessing
from fedltf_core.models.crop import TrainingCrop
from fedltf_core.models.lenet5 import lenet5
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec
from fedltf_core.models.resnet import resnet
from fedltf_core.models.small_cnn import small_cnn
from fedltf_core.models.wavelet_cnn import wavelet_cnn
from fedltf_core.settings.privacy_statement import PrivacyStatement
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
