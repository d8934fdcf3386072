"""Half-precision replies: a site sends how its parameters changed, in bf16.

Rounding the parameters themselves would lose a small step altogether. Buffers go whole, since a
variance that falls steeply could otherwise come back negative.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedltf_core.wire.weights import Weights, pack, parameter_masks

_FLOATS, _CHANGE = "float32", "change"


@dataclass(frozen=True)
class Bf16DeltaCodec:
    """Encodes and decodes the replies to one model.

    Attributes:
        sent: The weights that the site was sent, which the change is measured from.
        is_parameter: Which of the float32 values are parameters, and not buffers.
    """

    sent: Weights
    is_parameter: NDArray[np.bool_]

    @classmethod
    def of(cls, module: nn.Module, sent: Weights | None = None) -> Self:
        return cls(sent or pack(module), parameter_masks(module)[_FLOATS])

    def encode(self, trained: Weights) -> Weights:
        change = torch.from_numpy((trained[_FLOATS] - self.sent[_FLOATS])[self.is_parameter])
        bits = change.bfloat16().view(torch.int16).numpy()  # NumPy has no bf16.
        return {**trained, _FLOATS: trained[_FLOATS][~self.is_parameter], _CHANGE: bits}

    def layout(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Give the shape and dtype of each array of an encoded reply."""
        parameters = int(self.is_parameter.sum())
        return {name: (array.shape, name) for name, array in self.sent.items()} | {
            _FLOATS: ((len(self.is_parameter) - parameters,), _FLOATS),
            _CHANGE: ((parameters,), "int16"),
        }

    def decode(self, reply: Weights) -> Weights:
        floats: NDArray[Any] = self.sent[_FLOATS].copy()
        floats[self.is_parameter] += (
            torch.tensor(reply[_CHANGE]).view(torch.bfloat16).float().numpy()
        )
        floats[~self.is_parameter] = reply[_FLOATS]
        return {name: floats if name == _FLOATS else reply[name] for name in self.sent}
