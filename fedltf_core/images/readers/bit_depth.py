"""Scale pixel values of any depth to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedltf_core.images.preprocessing import Pair

FULL_16_BIT = 65535
_USUAL_BITS = (8, 10, 12, 14, 16, 32)
_VALUES_AT_ONCE = 1 << 20


def to_uint8(values: NDArray[Any], *, white: float, black: float = 0) -> NDArray[np.uint8]:
    """Map `black` to 0 and `white` to 255, and clip what lies beyond. NaN becomes 0."""
    scaled = np.empty(values.shape, np.uint8)
    rows = max(1, _VALUES_AT_ONCE * len(values) // values.size)
    # A narrow range that is far from 0, or a tiny one, would be lost in single precision.
    precision: Any = np.float64 if black or white < 1 else np.float32
    with np.errstate(all="ignore"):
        for top in range(0, len(values), rows):
            band = (values[top : top + rows].astype(precision) - black) * (255 / (white - black))
            scaled[top : top + rows] = np.fmax(band.round(), 0).clip(max=255)
    return scaled


def white_level_for(peak: int) -> int:
    """Return the top of the smallest usual range that holds `peak`, or 0 for 0."""
    return next(2**bits - 1 for bits in _USUAL_BITS if peak < 2**bits) if peak else 0


def window_ends(window: Pair) -> Pair:
    """Return the values that are black and white in a linear window (DICOM PS3.3, C.11.2.1.2)."""
    centre, width = window
    black = centre - width / 2
    return black, black + max(width - 1, 1e-3)  # A width of 1 is a threshold.
