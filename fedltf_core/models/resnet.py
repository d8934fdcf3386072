"""torchvision's ResNets, with a stem that suits the images."""

from torch import nn

_LARGEST_SMALL_IMAGE = 64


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
