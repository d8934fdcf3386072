"""The interface of an image array, which may lie in memory or on disk."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Pixels(Protocol):
    """An array of shape (count, channels, side, side), which need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray[np.uint8]: ...
