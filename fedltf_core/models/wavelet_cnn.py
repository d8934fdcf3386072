"""Wavelet features, which serve a linear probe untrained, and two layers that refine them."""

import math

from torch import Tensor, nn

from fedltf_core.models.wavelets import Wavelets

_WIDTH = 96
_MAX_FEATURES = 2048  # The probe of fedltf_plus sends half the square of this.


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
