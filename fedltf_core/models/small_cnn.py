"""A four-layer network that trains in minutes on a CPU."""

from torch import nn

_WIDTHS = (16, 32, 64, 128)
_POOLED = (True, False, True, True)
_LARGEST_SIDE = 40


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
