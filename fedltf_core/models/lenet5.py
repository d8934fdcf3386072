"""LeNet-5 (LeCun et al., 1998), with ReLU and max-pooling."""

from torch import nn


def lenet5(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Return the backbone and its number of features."""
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


def _to_32_pixels(image_size: int) -> nn.Module:
    if image_size > 32:
        return nn.AdaptiveAvgPool2d(32)
    before = (32 - image_size) // 2
    after = 32 - image_size - before
    return nn.ZeroPad2d((before, after, before, after))
