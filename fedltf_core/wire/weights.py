"""A module's state as one flat array per dtype, the form in which it travels and is averaged."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Weights = dict[str, NDArray[Any]]  # By dtype, such as "float32": an array of shape (values,).
_FLOATS, _CHANGE = "float32", "change"


def pack(module: nn.Module) -> Weights:
    """Copy a module's parameters and buffers out."""
    return {
        dtype: torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu().numpy()
        for dtype, tensors in _by_dtype(module).items()
    }


def unpack(weights: Mapping[str, NDArray[Any] | Tensor], module: nn.Module) -> None:
    """Overwrite a module's parameters and buffers with those packed from one like it."""
    for dtype, tensors in _by_dtype(module).items():
        flat = torch.as_tensor(weights[dtype], device=tensors[0].device)  # One copy to a GPU.
        pieces = flat.split([tensor.numel() for tensor in tensors])
        for tensor, piece in zip(tensors, pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))


def digest(weights: Weights) -> str:
    """Name weights by their content."""
    content = hashlib.sha256()
    for dtype in sorted(weights):
        content.update(weights[dtype].data)
    return content.hexdigest()[:32]


def _by_dtype(module: nn.Module) -> dict[str, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in module.state_dict().values():
        groups[str(tensor.dtype).removeprefix("torch.")].append(tensor)
    return groups


def parameter_masks(module: nn.Module) -> dict[str, NDArray[np.bool_]]:
    """Say, for each packed floating-point array, which entries are parameters."""
    pieces = defaultdict(list)
    for tensor in module.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            is_parameter = np.full(tensor.numel(), isinstance(tensor, nn.Parameter))
            pieces[str(tensor.dtype).removeprefix("torch.")].append(is_parameter)
    return {dtype: np.concatenate(parts) for dtype, parts in pieces.items()}


def tensor_sizes(module: nn.Module) -> dict[str, list[int]]:
    """Give, for each packed floating-point array, the lengths of the tensors in it."""
    return {
        dtype: [tensor.numel() for tensor in tensors]
        for dtype, tensors in _by_dtype(module).items()
        if tensors[0].is_floating_point()
    }


def add_prefix(name: str, weights: Weights) -> Weights:
    """Key weights so that they can share a site's state with others."""
    return {f"{name}/{dtype}": array for dtype, array in weights.items()}


def strip_prefix(state: Weights, name: str) -> Weights:
    """Take out the weights that `add_prefix` gave this name."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): a for key, a in state.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class Bf16DeltaCodec:
    """Encodes and decodes the replies to one model.

    Rounding the parameters themselves would lose a small step altogether. Buffers go whole, since a
    variance that falls steeply could otherwise come back negative.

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
