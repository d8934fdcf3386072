"""What an aggregator is given, and the plain weighted mean."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedltf_core.settings.groups import AggregatorSettings

Arrays = dict[str, NDArray[Any]]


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
