"""Deep images: those of over 8 bits, of signed integers or of floats."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedltf_core.images.preprocessing import ImageStats, Pair, Preprocessing
from fedltf_core.images.readers.opened import FULL_16_BIT, to_uint8, white_level_for, window_ends

OVERSHOOT = 0.1  # Resampling and sharpening leave floats this far outside their range.
_LARGEST = 1e30  # Beyond it lie only the marks for "no data", and infinity.


@dataclass(frozen=True)
class DeepImage:
    """An image's own values.

    Attributes:
        values: Grey of shape (height, width), or RGB of shape (height, width, 3).
        alpha: Shape (height, width).
        premultiplied: The values have been multiplied by alpha.
        negative: The lowest value is white.
        no_data: A value that marks the pixels without a measurement, which become black.
    """

    values: NDArray[Any]
    alpha: NDArray[Any] | None = None
    premultiplied: bool = False
    negative: bool = False
    no_data: float | None = None

    @classmethod
    def with_channels(cls, array: NDArray[Any]) -> Self:
        """Take grey or RGB, with or without alpha, in the last axis."""
        channels = np.atleast_3d(array)
        count = channels.shape[2]
        return cls(
            channels[..., :3] if count > 2 else channels[..., 0],
            channels[..., -1] if count in (2, 4) else None,
        )

    def stats(self) -> ImageStats:
        side, grey = max(self.values.shape[:2]), self.values.ndim == 2
        if self.values.dtype == np.uint8:
            return ImageStats(side, not grey, 0)
        if self.values.dtype.kind == "u":
            return ImageStats(side, not grey, max(1, int(self.values.max())), None, grey)
        return ImageStats(side, not grey, 0, self._extremes(self._measured()), grey)

    def render(self, preprocessing: Preprocessing) -> Image.Image:
        measured = None if self.values.dtype.kind == "u" else self._measured()
        if self.values.dtype == np.uint8:  # In a layout that Pillow cannot read.
            black, white = 0.0, 255.0
        elif preprocessing.window and self.values.ndim == 2:
            black, white = window_ends(preprocessing.window)
        elif measured is None:
            black, white = 0, preprocessing.white_level or FULL_16_BIT
        else:
            black, white = preprocessing.float_range or self._usual_range(measured, preprocessing)
        pixels = to_uint8(self.values, black=black, white=white)
        if self.negative:
            np.invert(pixels, out=pixels)
        if measured is not None:
            pixels *= measured
        if self.alpha is None:
            return Image.fromarray(pixels)
        # Opaque is 4095 in some files of 12 bits, and 65535 in others.
        most = float(np.nan_to_num(self.alpha).max())
        opaque = white_level_for(int(most)) if most > 1 + OVERSHOOT else 1
        alpha = to_uint8(self.alpha, white=opaque)
        if self.premultiplied:
            showing = (255 - alpha)[..., None] if pixels.ndim == 3 else 255 - alpha
            return Image.fromarray(np.minimum(pixels, 255 - showing) + showing)
        return Image.fromarray(np.dstack([pixels, alpha]))

    def _measured(self) -> NDArray[np.bool_]:
        largest = np.float64(_LARGEST)  # As a plain number it would overflow half precision.
        measured: NDArray[np.bool_] = (self.values < largest) & (self.values > -largest)
        return measured if self.no_data is None else measured & (self.values != self.no_data)

    def _extremes(self, measured: NDArray[np.bool_]) -> Pair:
        if not measured.any():
            raise ValueError("none of its pixels holds a number")
        first = self.values[np.unravel_index(measured.argmax(), measured.shape)]
        return (
            float(self.values.min(where=measured, initial=first)),
            float(self.values.max(where=measured, initial=first)),
        )

    def _usual_range(self, measured: NDArray[np.bool_], preprocessing: Preprocessing) -> Pair:
        """Find a range for a model that was trained on no such image."""
        low, high = self._extremes(measured)
        white = preprocessing.white_level
        for top in (1, white or 255) if self.values.dtype.kind == "f" else (white or FULL_16_BIT,):
            if low >= -OVERSHOOT * min(top, high) and high <= (1 + OVERSHOOT) * top:
                return 0, top
        raise ValueError(
            f"its values run from {low:.4g} to {high:.4g}, and neither a training image nor "
            "data.float_range says which are black and white"
        )
