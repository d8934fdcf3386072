"""The backbones that train from scratch. Each builder also returns its number of features."""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from fedltf_core.hardware import to_device

_WIDTHS = (16, 32, 64, 128)
_POOLED = (True, False, True, True)
_LARGEST_SIDE = 40
_LARGEST_SMALL_IMAGE = 64


def small_cnn(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Return the backbone and its number of features (2,048 at 28 and at 32 px)."""
    layers: list[nn.Module] = []
    side = image_size
    while side > _LARGEST_SIDE:
        layers += _block(channels, _WIDTHS[0], stride=2, pooled=False)
        channels, side = _WIDTHS[0], (side + 1) // 2
    for width, pooled in zip(_WIDTHS, _POOLED, strict=True):
        layers += _block(channels, width, stride=1, pooled=pooled)
        channels, side = width, (side + 1) // 2 if pooled else side
    features = channels * side * side
    # Features that are all positive turn each step of the last layer into a shift of whole
    # classes. This centres them; the large eps keeps it from amplifying the quiet ones.
    centre = nn.BatchNorm1d(features, affine=False, eps=1.0)
    return nn.Sequential(*layers, nn.Flatten(), centre), features


def _block(inputs: int, outputs: int, *, stride: int, pooled: bool) -> list[nn.Module]:
    # Pooling before the ReLU gives the same values, and the ReLU a quarter of the work.
    return [
        nn.Conv2d(inputs, outputs, 3, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        *([nn.MaxPool2d(2, ceil_mode=True)] if pooled else []),
        nn.ReLU(inplace=True),
    ]


def lenet5(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """LeNet-5 (LeCun et al., 1998), with ReLU and max-pooling."""
    backbone = nn.Sequential(
        _to_32_pixels(image_size),
        nn.Conv2d(channels, 6, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 120),
        nn.ReLU(inplace=True),
        nn.Linear(120, 84),
        nn.ReLU(inplace=True),
    )
    return backbone, 84


class _PoolTo32(nn.Module):
    """Adaptive average pooling, which on MPS takes only sides that are multiples of 32."""

    def forward(self, pixels: Tensor) -> Tensor:
        if not pixels.is_mps:
            return adaptive_avg_pool2d(pixels, 32)
        # Pooling is linear and separable, so pooling the identity gives its matrix.
        matrix = adaptive_avg_pool1d(torch.eye(pixels.shape[-1]), 32).to(pixels)
        with torch.autocast("mps", enabled=False):
            return matrix.T @ pixels.contiguous() @ matrix


def _to_32_pixels(image_size: int) -> nn.Module:
    if image_size > 32:
        return _PoolTo32()
    before = (32 - image_size) // 2
    after = 32 - image_size - before
    return nn.ZeroPad2d((before, after, before, after))


def resnet(depth: int, channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Return the backbone and its number of features."""
    from torchvision.models import get_model  # Slow to import, and the other models do without.

    network = get_model(f"resnet{depth}", weights=None)
    if image_size <= _LARGEST_SMALL_IMAGE:
        # ImageNet's stem would shrink a 32 px image to 8 px before the first block.
        network.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    features = network.fc.in_features
    network.fc = nn.Identity()
    return network, features


class TrainingCrop(nn.Module):
    """Cuts a random, perhaps mirrored square in training, and the central one otherwise."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, pixels: Tensor) -> Tensor:
        side, spare = self._side, pixels.shape[-1] - self._side
        if not self.training:
            return pixels[..., spare // 2 : spare // 2 + side, spare // 2 : spare // 2 + side]
        corners = torch.randint(spare + 1, (len(pixels), 2)).tolist()
        mirrored = to_device(torch.rand(len(pixels), 1, 1, 1) < 0.5, pixels.device)
        crops = torch.stack(
            [
                image[:, y : y + side, x : x + side]
                for image, (y, x) in zip(pixels, corners, strict=True)
            ]
        )
        return torch.where(mirrored, crops.flip(-1), crops)
