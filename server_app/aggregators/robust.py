"""Aggregators that a few outlying replies cannot move. Every site counts the same in them.

They need all replies at once, so these go to disk and are read back a slice at a time.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from server_app.aggregators.base import AggregationContext, Arrays

_VALUES_IN_MEMORY = 1 << 22


class Median:
    """Each entry's median (Yin et al., 2018, arXiv:1803.01498). A variance stays positive."""

    def __init__(self, context: AggregationContext) -> None:
        self._context = context
        self._counters: Arrays = {}
        self._replies = 0

    def add(self, arrays: Mapping[str, NDArray[Any]], weight: float) -> None:
        self._replies += 1
        for name, array in arrays.items():
            if array.dtype.kind != "f":
                self._counters.setdefault(name, array)
                continue
            with (self._context.scratch / name).open("ab") as file:
                file.write(array.data)

    def result(self) -> Arrays:
        return self._by_entry(lambda values: np.median(values, axis=0))

    def _by_entry(self, combine: Callable[[NDArray[Any]], NDArray[Any]]) -> Arrays:
        result = dict(self._counters)
        for name in self._context.is_parameter:
            result[name] = np.empty_like(self._context.previous[name])
            for entries, values in self._slices(name):
                result[name][entries] = combine(values)
        return result

    def _slices(self, name: str) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        """Yield runs of entries, with their values in shape (replies, entries)."""
        like, width = self._context.previous[name], max(1, _VALUES_IN_MEMORY // self._replies)
        with (self._context.scratch / name).open("rb") as file:
            for start in range(0, like.size, width):
                values = np.empty((self._replies, min(width, like.size - start)), like.dtype)
                for reply, row in enumerate(values):
                    file.seek((reply * like.size + start) * like.itemsize)
                    file.readinto(row.data)
                yield slice(start, start + width), values.astype(np.float64)


class TrimmedMean(Median):
    """Each entry's mean without its extremes: a fraction `trim` at each end, and at least one."""

    def result(self) -> Arrays:
        cut = max(1, math.floor(Fraction(str(self._context.settings.trim)) * self._replies))
        return self._by_entry(lambda values: np.sort(values, axis=0)[cut:-cut].mean(axis=0))


class Krum(Median):
    """The reply nearest to its neighbours (Blanchard et al., 2017, arXiv:1703.02757).

    Distances are over parameters. The winner's buffers come with it, since they belong together.
    """

    def result(self) -> Arrays:
        if not self._context.trains:  # All parameters are equal then.
            return super().result()
        distances = np.zeros((self._replies, self._replies))
        for name, mask in self._context.is_parameter.items():
            for entries, values in self._slices(name):
                changes = (values - self._context.previous[name][entries])[:, mask[entries]]
                products = changes @ changes.T
                distances += products.diagonal() + products.diagonal()[:, None] - 2 * products
        neighbours = self._replies - self._context.settings.faulty - 2
        winner = np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(axis=1).argmin()
        return self._by_entry(lambda values: values[winner])
