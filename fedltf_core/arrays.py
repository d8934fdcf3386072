"""Arrays that are too large to hold whole: images on disk, and tables of images by classes."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Up to this many classes, nothing is cut: that is faster, and sums keep their rounding.
FEW_CLASSES = 128
_VALUES_AT_ONCE = 2**21


class Pixels(Protocol):
    """An array of shape (count, channels, side, side), which need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray[np.uint8]: ...


def rows_at_once(usual: int, classes: int, *, per_class: int = 1) -> int:
    """Return how many rows to take, if each has `per_class` values for every class."""
    fitting = usual if classes <= FEW_CLASSES else _VALUES_AT_ONCE // (classes * per_class)
    return max(1, min(usual, fitting))


def row_chunks(table: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut a table of shape (images, classes), and other values for those images, alike."""
    size = rows_at_once(*table.shape)
    return list(zip(*(each.split(size) for each in (table, *others)), strict=True))


def by_rows(function: Callable[..., Tensor], table: Tensor, *others: Tensor) -> Tensor:
    """Return `function(table, *others)`, for a function that treats each image on its own."""
    return torch.cat([function(*chunk) for chunk in row_chunks(table, *others)])
