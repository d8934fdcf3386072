"""Colour jitter with a factor and an order per image; torchvision's share them in a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedltf_core.hardware import to_device


def random_jitter(
    pixels: Tensor, *, probability: float, strength: float, hue: float, generator: torch.Generator
) -> Tensor:
    """Change brightness and contrast, and in RGB images saturation and hue, in random order.

    Args:
        pixels: In [0, 1], shape (batch, channels, side, side).
        probability: That an image is changed at all.
        strength: Each factor is uniform within this of 1.
        hue: The largest shift, as a fraction of the colour wheel.
        generator: On the CPU.
    """
    count = len(pixels)
    transforms: list[tuple[Callable[[Tensor, Tensor], Tensor], float, float]]
    transforms = [(brightness, 1.0, strength), (contrast, 1.0, strength)]
    if pixels.shape[1] == 3:
        transforms += [(saturation, 1.0, strength), (shift_hue, 0.0, hue)]
    chosen = torch.rand(count, generator=generator) < probability
    order = torch.rand(count, len(transforms), generator=generator).argsort(dim=1)
    draws = to_device(
        2 * torch.rand(count, len(transforms), generator=generator) - 1, pixels.device
    )
    pixels = pixels.clone()
    for position in range(len(transforms)):
        for column, (transform, neutral, magnitude) in enumerate(transforms):
            rows = to_device(
                (chosen & (order[:, column] == position)).nonzero()[:, 0], pixels.device
            )
            if len(rows):
                amount = neutral + magnitude * draws[rows, column].view(-1, 1, 1, 1)
                pixels[rows] = transform(pixels[rows], amount)
    return pixels


def random_greyscale(pixels: Tensor, *, probability: float, generator: torch.Generator) -> Tensor:
    if pixels.shape[1] != 3:
        return pixels
    chosen = torch.rand(len(pixels), 1, 1, 1, generator=generator) < probability
    return torch.where(to_device(chosen, pixels.device), _luminance(pixels), pixels)


def brightness(pixels: Tensor, factor: Tensor) -> Tensor:
    return (pixels * factor).clamp_(0, 1)


def contrast(pixels: Tensor, factor: Tensor) -> Tensor:
    mean = _luminance(pixels).mean(dim=(1, 2, 3), keepdim=True)
    return torch.lerp(mean, pixels, factor).clamp_(0, 1)


def saturation(pixels: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luminance(pixels), pixels, factor).clamp_(0, 1)


def shift_hue(pixels: Tensor, shift: Tensor) -> Tensor:
    """Rotate the HSV hue by a fraction of the colour wheel."""
    red, green, blue = pixels.chunk(3, dim=1)
    value = pixels.amax(dim=1, keepdim=True)
    chroma = value - pixels.amin(dim=1, keepdim=True)
    divisor = chroma.clamp_min(1e-8)
    sixths = torch.where(
        value == red,
        (green - blue) / divisor,
        torch.where(value == green, 2 + (blue - red) / divisor, 4 + (red - green) / divisor),
    )
    sixths = sixths + 6 * shift
    position = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1) % 6
    return value - chroma * torch.minimum(position, 4 - position).clamp_(0, 1)


def _luminance(pixels: Tensor) -> Tensor:
    if pixels.shape[1] != 3:
        return pixels.mean(dim=1, keepdim=True)
    red, green, blue = pixels.chunk(3, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue
