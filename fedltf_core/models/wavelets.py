"""Fixed edge and texture features: a small scattering transform (Bruna and Mallat, 2013).

Nothing in it is learnt, so no label can spoil it and no site's images are in its weights.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d

from fedltf_core.hardware import layout_for

_WIDTH = 96
_MAX_FEATURES = 2048  # The probe of fedltf_plus sends half the square of this.
_ANGLES = 4
_FINE_WIDTH, _FINE_FREQUENCY = 0.8, 2.0  # In pixels, and in radians per pixel.
_LARGEST_SIDE = 40
_FLOOR = 1e-4  # Keeps the slope of the roots finite.
# Brightness; for each angle two scales of one modulus and two signed parts; pairs of angles.
_GREY_MAPS = 1 + 6 * _ANGLES + _ANGLES**2
_COLOUR_MAPS = 2 * (_ANGLES + 2)


def wavelet_cnn(channels: int, image_size: int) -> tuple[nn.Module, int]:
    """Return the backbone and its number of features (2,009 in grey, 1,908 in colour)."""
    wavelets = Wavelets(channels, image_size)
    side = min(wavelets.side, math.isqrt(_MAX_FEATURES // wavelets.maps))
    features = wavelets.maps * side * side
    backbone = nn.Sequential(
        wavelets,
        nn.BatchNorm2d(wavelets.maps, affine=False, eps=1e-4),
        _Refinement(wavelets.maps, pool=wavelets.side - side + 1),
        nn.Flatten(),
        nn.BatchNorm1d(features, affine=False, eps=1.0),  # Centres them, as in small_cnn.
    )
    return backbone, features


class _Refinement(nn.Module):
    """A residual block that adds nothing at first, so that fine-tuning starts from the probe."""

    def __init__(self, maps: int, *, pool: int) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(pool, stride=1) if pool > 1 else nn.Identity()
        last = nn.Conv2d(_WIDTH, maps, 3, padding=1, bias=False)
        nn.init.zeros_(last.weight)
        self.layers = nn.Sequential(
            nn.Conv2d(maps, _WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm2d(_WIDTH),
            nn.ReLU(inplace=True),
            self.pool,
            last,
        )

    def forward(self, maps: Tensor) -> Tensor:
        refined: Tensor = self.pool(maps) + self.layers(maps)
        return refined


class Wavelets(nn.Module):
    """Turns pixels in [0, 1] into feature maps of shape (batch, maps, side, side)."""

    fine: Tensor
    coarse: Tensor
    window: Tensor

    def __init__(self, channels: int, image_size: int) -> None:
        super().__init__()
        self._coloured, self._halvings = channels == 3, 0
        while image_size > _LARGEST_SIDE:
            image_size, self._halvings = math.ceil(image_size / 2), self._halvings + 1
        self.side = math.ceil(image_size / 4)
        self.maps = _GREY_MAPS + _COLOUR_MAPS * self._coloured
        taps = torch.tensor([1.0, 3.0, 3.0, 1.0], device="cpu") / 8
        self.register_buffer("window", taps[:, None] * taps)
        self.register_buffer("fine", _morlets(scale=1))
        self.register_buffer("coarse", _morlets(scale=2))

    def forward(self, pixels: Tensor) -> Tensor:
        # In bf16 the roots would magnify the rounding of faint responses.
        with torch.autocast(pixels.device.type, enabled=False):
            for _ in range(self._halvings):
                pixels = avg_pool2d(pixels, 2, ceil_mode=True)
            pixels = (pixels.clamp_min(0) + _FLOOR).sqrt()
            maps = self._grey_maps(pixels.mean(dim=1, keepdim=True))
            if self._coloured:
                maps += self._colour_maps(pixels)
            return (
                (torch.cat([self._downsampled(each) for each in maps], dim=1) + _FLOOR)
                .sqrt()
                .sqrt()
            )

    def _grey_maps(self, grey: Tensor) -> list[Tensor]:
        fine, coarse = _filtered(grey, self.fine), _filtered(grey, self.coarse, stride=2)
        edges = self._downsampled(_modulus(fine))
        signed = [self._downsampled(fine.relu()), coarse.relu()]
        second_order = _modulus(_filtered(edges, self.fine))
        return [self._downsampled(grey), edges, _modulus(coarse), *signed, second_order]

    def _colour_maps(self, pixels: Tensor) -> list[Tensor]:
        red, green, blue = pixels.split(1, dim=1)
        opponents = torch.cat([red - green, (red + green) / 2 - blue], dim=1)
        chroma = self._downsampled(opponents)
        edges = _modulus(_filtered(opponents, self.coarse, stride=2))
        return [edges, chroma.relu(), (-chroma).relu()]

    def _downsampled(self, maps: Tensor) -> Tensor:
        """Blur, and keep every other row and column."""
        count, odd = int(maps.shape[1]), int(maps.shape[-1]) % 2
        window = self.window.expand(count, 1, -1, -1)
        return conv2d(_channels_last(maps), window, stride=2, padding=1 + odd, groups=count)


def _filtered(maps: Tensor, wavelets: Tensor, stride: int = 1) -> Tensor:
    """Return every map's real response at each angle, and then the imaginary ones."""
    # One dense convolution is faster on a CPU than a grouped one of this shape.
    identity = torch.eye(int(maps.shape[1]), device=maps.device)[None, :, None, :, None, None]
    weights = (identity * wavelets.unflatten(0, (2, _ANGLES))[:, None, :, None]).flatten(0, 2)
    return conv2d(_channels_last(maps), weights, None, stride, wavelets.shape[-1] // 2)


def _channels_last(maps: Tensor) -> Tensor:
    """Unlike `contiguous`, this also gives a single map the strides that keep the layout."""
    if layout_for(maps.device) != torch.channels_last:
        return maps
    if maps.shape[1] == 1:
        return maps[:, 0, :, :, None].permute(0, 3, 1, 2)
    return maps.contiguous(memory_format=torch.channels_last)


def _modulus(responses: Tensor) -> Tensor:
    real, imaginary = (responses * responses).chunk(2, dim=1)
    return (real + imaginary + _FLOOR**3).sqrt()


def _morlets(scale: int) -> Tensor:
    """Return the real parts at each angle, and then the imaginary ones."""
    offsets = torch.arange(-2.0 * scale, 2 * scale + 1, device="cpu")
    down, across = torch.meshgrid(offsets, offsets, indexing="ij")
    angles = torch.arange(_ANGLES, device="cpu")[:, None, None] * math.pi / _ANGLES
    phase = (across * angles.cos() + down * angles.sin()) * _FINE_FREQUENCY / scale
    gaussian = torch.exp(-(across**2 + down**2) / (2 * (_FINE_WIDTH * scale) ** 2))
    gaussian = gaussian / gaussian.sum()
    real = gaussian * phase.cos()
    real -= gaussian * real.sum(dim=(1, 2), keepdim=True)  # So that a flat image gives nothing.
    return torch.cat([real, gaussian * phase.sin()])
