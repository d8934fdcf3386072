"""Ways to combine the sites' weights, one reply at a time.

A new one is a class with the methods of `Aggregator`, a row in the table here, and a file in
conf/aggregator/. Its settings, and the fewest sites it needs, go in `AggregatorSettings`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedltf_core.settings.groups import AggregatorSettings

Arrays = dict[str, NDArray[Any]]
_BETA_2, _TAU = 0.99, 1e-3
_VALUES_IN_MEMORY = 1 << 22


@dataclass(frozen=True)
class AggregationContext:
    """One model in one round.

    Attributes:
        previous: The weights that were sent.
        is_parameter: For each floating-point array, which entries are not BatchNorm statistics
            or other buffers.
        trains: False in a round that only measures buffers.
        state: The aggregator's, such as a momentum. It lasts through the phase and a resume.
        scratch: A folder for this round alone.
    """

    settings: AggregatorSettings
    previous: Arrays
    is_parameter: Mapping[str, NDArray[np.bool_]]
    trains: bool
    state: Arrays
    scratch: Path


class Aggregator(Protocol):
    """Made anew for each round. Weights come as flat arrays, by name."""

    def add(self, arrays: Mapping[str, NDArray[Any]], weight: float) -> None:
        """Take one site's reply. Sites come in a fixed order."""

    def result(self) -> Arrays:
        """Return the new global weights, with the names and types of a reply."""


class WeightedMean:
    """FedAvg, summed in float64. Integer arrays are counters, copied from the first reply."""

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


class _ServerOptimiser(WeightedMean, ABC):
    """A server optimiser, whose pseudo-gradient is the mean's difference from the sent weights.

    It moves parameters only. Buffers get the plain mean: a variance that overshot could be
    negative.
    """

    def __init__(self, context: AggregationContext) -> None:
        super().__init__()
        self._context = context

    def result(self) -> Arrays:
        result, context = super().result(), self._context
        for name, mask in context.is_parameter.items() if context.trains else ():
            before = context.previous[name][mask]
            step = self._step(name, result[name][mask] - before)
            result[name][mask] = before + context.settings.lr * step
        return result

    @abstractmethod
    def _step(self, name: str, delta: NDArray[Any]) -> NDArray[Any]: ...

    def _accumulate(self, key: str, decay: float, addition: NDArray[Any]) -> NDArray[Any]:
        state = self._context.state
        state[key] = decay * state[key] + addition if key in state else addition
        return state[key]


class ServerMomentum(_ServerOptimiser):
    """FedAvgM (Hsu et al., 2019, arXiv:1909.06335)."""

    def _step(self, name: str, delta: NDArray[Any]) -> NDArray[Any]:
        return self._accumulate(f"velocity-{name}", self._context.settings.momentum, delta)


class ServerAdam(_ServerOptimiser):
    """FedAdam (Reddi et al., 2021, arXiv:2003.00295), with both moments starting at zero."""

    def _step(self, name: str, delta: NDArray[Any]) -> NDArray[Any]:
        momentum = self._context.settings.momentum
        first = self._accumulate(f"first-{name}", momentum, (1 - momentum) * delta)
        second = self._accumulate(f"second-{name}", _BETA_2, (1 - _BETA_2) * delta**2)
        return np.asarray(first / (np.sqrt(second) + _TAU))


class Median:
    """Each entry's median (Yin et al., 2018, arXiv:1803.01498). A variance stays positive.

    A few outlying replies cannot move it or its subclasses, and every site counts the same.

    They need all replies at once, so these go to disk and are read back a slice at a time.
    """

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


AGGREGATORS: dict[str, Callable[[AggregationContext], Aggregator]] = {
    "mean": lambda _: WeightedMean(),
    "momentum": ServerMomentum,
    "adam": ServerAdam,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
}
