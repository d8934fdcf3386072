"""Random views of a whole batch at once, with independent parameters for every image.

Parameters are drawn on the CPU and pixels are transformed on the device, so that a seed gives the
same views everywhere. The transformation runs the same kernels whatever was drawn.
"""

import math
from functools import cache
from itertools import permutations

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedltf_core.hardware import to_device
from fedltf_core.settings.phases import AugmentSettings

_LOG_WIDEST_ASPECT = math.log(4 / 3)
_ATTEMPTS = 10
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_ALL_BUT_HUE = (*(_BRIGHTNESS, _CONTRAST, _SATURATION) * 2, _BRIGHTNESS)
# By the number of transforms, a sequence that has each of their orders as a subsequence. The whole
# batch goes through it, and an image skips the turns that are not its own. Hue costs most.
_TURNS = {2: (_BRIGHTNESS, _CONTRAST, _BRIGHTNESS), 4: (*_ALL_BUT_HUE, _HUE, *_ALL_BUT_HUE)}


def draw_view(
    count: int, channels: int, settings: AugmentSettings, generator: torch.Generator
) -> Tensor:
    """Draw the parameters of one view of each image: fp32, shape (count, parameters)."""
    crops = draw_crops(
        count, min_area=settings.min_crop_area, flip=settings.flip, generator=generator
    )
    jitters = draw_jitter(
        count,
        channels,
        probability=settings.jitter,
        strength=settings.jitter_strength,
        hue=settings.hue,
        generator=generator,
    )
    greys = draw_greyscale(count, channels, probability=settings.greyscale, generator=generator)
    return torch.cat([crops.flatten(1), jitters, greys[:, None]], dim=1)


def apply_view(pixels: Tensor, drawn: Tensor) -> Tensor:
    """Crop, flip, jitter and grey a batch of shape (batch, channels, side, side) in [0, 1]."""
    view = crop_and_flip(pixels, drawn[:, :6].unflatten(1, (2, 3)).contiguous())
    return greyscale(jitter(view, drawn[:, 6:-1]), drawn[:, -1])


def random_view(pixels: Tensor, settings: AugmentSettings, generator: torch.Generator) -> Tensor:
    """Draw and apply at once, in a step that is not replayed."""
    drawn = draw_view(len(pixels), pixels.shape[1], settings, generator)
    return apply_view(pixels, to_device(drawn, pixels.device))


def draw_crops(count: int, *, min_area: float, flip: float, generator: torch.Generator) -> Tensor:
    """Draw affine maps, shape (count, 2, 3). Each mirrors with probability `flip`."""
    extent = crop_extents(count, min_area, generator)
    mirrored = torch.rand(count, generator=generator) < flip
    transform = torch.zeros(count, 2, 3)
    transform[:, 0, 0] = torch.where(mirrored, -extent[:, 0], extent[:, 0])
    transform[:, 1, 1] = extent[:, 1]
    transform[:, :, 2] = (1 - extent) * (2 * torch.rand(count, 2, generator=generator) - 1)
    return transform


def crop_and_flip(pixels: Tensor, transform: Tensor) -> Tensor:
    """Stretch the drawn part of each image to full size."""
    grid = affine_grid(transform, list(pixels.shape), align_corners=False)
    # Clamping does the work of padding_mode="border", which MPS lacks.
    edge = 1 - 1 / pixels.shape[-1]
    return grid_sample(pixels, grid.clamp_(-edge, edge), align_corners=False)


def crop_extents(count: int, min_area: float, generator: torch.Generator) -> Tensor:
    """Draw each crop's width and height as fractions of the side, shape (count, 2).

    The first of several draws that fits is kept, else the whole image.
    """
    area = torch.empty(count, _ATTEMPTS).uniform_(min_area, 1, generator=generator)
    aspect = torch.empty(count, _ATTEMPTS)
    aspect.uniform_(-_LOG_WIDEST_ASPECT, _LOG_WIDEST_ASPECT, generator=generator).exp_()
    drawn = torch.stack([area * aspect, area / aspect], dim=2).sqrt()
    candidates = torch.cat([drawn, torch.ones(count, 1, 2)], dim=1)
    first_that_fits = (candidates <= 1).all(dim=2).byte().argmax(dim=1)
    return candidates[torch.arange(count), first_that_fits]


def draw_jitter(
    count: int,
    channels: int,
    *,
    probability: float,
    strength: float,
    hue: float,
    generator: torch.Generator,
) -> Tensor:
    """Draw changes of brightness and contrast, and in RGB of saturation and hue, in random order.

    Args:
        probability: That an image is changed at all.
        strength: Each factor is uniform within this of 1.
        hue: The largest shift, as a fraction of the colour wheel.
        generator: On the CPU.

    Returns:
        Each transform's amount, and then 1 or 0 for each turn; shape (count, transforms + turns).
        With a probability of 0 it has no columns, and `jitter` then does no work.
    """
    transforms = _transforms(channels)
    chosen = torch.rand(count, 1, generator=generator) < probability
    positions = torch.rand(count, transforms, generator=generator).argsort(dim=1)
    draws = 2 * torch.rand(count, transforms, generator=generator) - 1
    if not probability:  # Only now, so that later draws are the same either way.
        return torch.empty(count, 0)
    amounts = [1.0 + strength * draws[:, :_HUE], hue * draws[:, _HUE:]]
    return torch.cat([*amounts, _turns_taken(transforms)[positions.unbind(1)] * chosen], dim=1)


def jitter(pixels: Tensor, drawn: Tensor) -> Tensor:
    """Apply what `draw_jitter` drew to pixels in [0, 1], shape (batch, channels, side, side)."""
    if not drawn.shape[1]:
        return pixels
    transforms, columns = _transforms(pixels.shape[1]), drawn.T[..., None, None, None].unbind()
    for column, taken in zip(_TURNS[transforms], columns[transforms:], strict=True):
        changed = (brightness, contrast, saturation, shift_hue)[column](pixels, columns[column])
        # With weights of 0 and 1 this is exact, and on a CPU it is faster than `where`.
        pixels = torch.lerp(pixels, changed, taken)
    return pixels


def draw_greyscale(
    count: int, channels: int, *, probability: float, generator: torch.Generator
) -> Tensor:
    """Return 1 for the images that turn grey and 0 for the others, shape (count,)."""
    if channels != 3:
        return torch.zeros(count)
    return (torch.rand(count, generator=generator) < probability).float()


def greyscale(pixels: Tensor, drawn: Tensor) -> Tensor:
    if pixels.shape[1] != 3:
        return pixels
    return torch.lerp(pixels, _luminance(pixels), drawn.view(-1, 1, 1, 1))


def _transforms(channels: int) -> int:
    return 4 if channels == 3 else 2


@cache
def _turns_taken(transforms: int) -> Tensor:
    """Mark the turns that give an order. Index it with the position of each transform."""
    turns = _TURNS[transforms]
    table = torch.zeros(*[transforms] * transforms, len(turns))
    for positions in permutations(range(transforms)):
        turn = -1
        for column in sorted(range(transforms), key=positions.__getitem__):
            turn = turns.index(column, turn + 1)
            table[(*positions, turn)] = 1
    return table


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


def random_rotation(pixels: Tensor, *, degrees: float, generator: torch.Generator) -> Tensor:
    """Turn each image by up to `degrees` either way. The corners become black."""
    angle = math.radians(degrees) * (2 * torch.rand(len(pixels), generator=generator) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros(len(pixels))
    transform = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = affine_grid(to_device(transform, pixels.device), list(pixels.shape), align_corners=False)
    return grid_sample(pixels, grid, align_corners=False)
