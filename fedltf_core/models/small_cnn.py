"""A four-layer network that trains in minutes on a CPU."""

from torch import nn

_WIDTHS = (16, 32, 64, 128)
_POOLED = (True, False, True, True)
_LARGEST_SIDE = 40


def small_cnn(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Return the backbone and its number of features (1,152 at 28 px)."""
    layers: list[nn.Module] = []
    side = image_size
    while side > _LARGEST_SIDE:
        layers += _block(channels, _WIDTHS[0], stride=2, pooled=False)
        channels, side = _WIDTHS[0], (side + 1) // 2
    for width, pooled in zip(_WIDTHS, _POOLED, strict=True):
        halves = pooled and side > 1
        layers += _block(channels, width, stride=1, pooled=halves)
        channels, side = width, side // 2 if halves else side
    return nn.Sequential(*layers, nn.Flatten()), channels * side * side


def _block(inputs: int, outputs: int, *, stride: int, pooled: bool) -> list[nn.Module]:
    # Pooling before the ReLU gives the same values, and the ReLU a quarter of the work.
    return [
        nn.Conv2d(inputs, outputs, 3, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        *([nn.MaxPool2d(2)] if pooled else []),
        nn.ReLU(inplace=True),
    ]
