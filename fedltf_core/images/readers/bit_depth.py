"""Scale pixel values of any depth to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FULL_16_BIT = 65535


def to_uint8(values: NDArray[Any], *, white: float) -> NDArray[np.uint8]:
    """Map 0 to 0 and `white` to 255, and clip what lies beyond."""
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
