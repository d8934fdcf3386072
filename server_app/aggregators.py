"""Ways to combine the sites' arrays, one reply at a time."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class Aggregator(Protocol):
    def add(self, arrays: Mapping[str, NDArray[Any]], weight: float) -> None: ...

    def result(self) -> Arrays: ...


class WeightedMean:
    """A running sum in float64. Integer arrays are counters, and are copied from the first."""

    def __init__(self) -> None:
        self._sums: Arrays = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._total = 0.0

    def add(self, arrays: Mapping[str, NDArray[Any]], weight: float) -> None:
        self._total += weight
        for name, array in arrays.items():
            self._dtypes[name] = array.dtype
            if array.dtype.kind != "f":
                self._sums.setdefault(name, array)
            elif name in self._sums:
                self._sums[name] += np.multiply(array, weight, dtype=np.float64)
            else:
                self._sums[name] = np.multiply(array, weight, dtype=np.float64)

    def result(self) -> Arrays:
        return {
            name: np.asarray(total / self._total, self._dtypes[name])
            if total.dtype.kind == "f"
            else total
            for name, total in self._sums.items()
        }


AGGREGATORS: dict[str, Callable[[], Aggregator]] = {"mean": WeightedMean}
