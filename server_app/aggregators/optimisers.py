"""Server optimisers, whose pseudo-gradient is the mean's difference from the sent weights.

They move parameters only. Buffers get the plain mean: a variance that overshot could be negative.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from server_app.aggregators.base import AggregationContext, Arrays, WeightedMean

_BETA_2, _TAU = 0.99, 1e-3


class _ServerOptimiser(WeightedMean, ABC):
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
