"""Find out what a transformers image processor does to a pixel, by showing it plain colours.

Its files do not say. A class has defaults of its own, and may flip the channels, skip the
normalisation or divide twice.
"""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

_SIDE = 64
# Black, the primaries, and a colour to check the result on. Grey takes the first value of each.
_COLOURS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (51, 153, 102))
_TOLERANCE = 1e-5  # Above float32's rounding, and far below one level in 255.


@dataclass(frozen=True)
class Normalisation:
    """A network is given `(pixels - mean) / std`, for pixels in [0, 1].

    Attributes:
        bgr: The channels are reversed first. `mean` and `std` are in the network's order.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


def measure_normalisation(processor: Any, channels: int) -> Normalisation:
    """Return what the processor does to each pixel, or raise a ValueError if it does more."""
    colours = torch.tensor(_COLOURS)[:, :channels]
    outputs = torch.stack([_processed(processor, each) for each in colours.tolist()])
    pixels, black = colours.double() / 255, outputs[0]
    gains = (outputs[1 : 1 + channels] - black).sum(dim=0)
    for bgr in (False, True):
        expected = black + gains * (pixels.flip(1) if bgr else pixels)
        if gains.all() and ((outputs - expected) / gains).abs().max() < _TOLERANCE:
            return Normalisation(
                _as_stated(-black / gains, getattr(processor, "image_mean", None)),
                _as_stated(1 / gains, getattr(processor, "image_std", None)),
                bgr,
            )
    raise ValueError(f"its {type(processor).__name__} does more than scale and shift each channel")


def _processed(processor: Any, colour: list[int]) -> Tensor:
    """Return the middle pixel, which no padding reaches; shape (channels,)."""
    image = Image.new("L" if len(colour) == 1 else "RGB", (_SIDE, _SIDE), tuple(colour))
    batch: Tensor | None = processor(image, return_tensors="pt").get("pixel_values")
    if batch is None or batch.shape[:-2] != (1, len(colour)):
        raise ValueError(f"its {type(processor).__name__} does not give one plain image")
    return batch[0, :, batch.shape[2] // 2, batch.shape[3] // 2].double()


def _as_stated(measured: Tensor, stated: Any) -> tuple[float, ...]:
    """Prefer the processor's own figures where they hold, since those carry no rounding."""
    if stated is not None:
        exact = torch.tensor(stated, dtype=torch.float64).flatten()
        if len(exact) in (1, len(measured)) and (exact - measured).abs().max() < _TOLERANCE:
            measured = exact.expand(len(measured))
    return tuple(measured.tolist())
