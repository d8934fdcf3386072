"""The proximal term of FedProx (Li et al., 2020) and FedCorr (Xu et al., 2022)."""

import torch
from torch import Tensor, nn

_EPSILON = 1e-12  # A norm has no gradient at zero, which is where every round starts.


class ParameterDistance:
    """How far a module's parameters are from those that it had when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._pairs = [(each, each.detach().clone()) for each in module.parameters()]

    def squared(self) -> Tensor:
        return torch.stack(
            [(current - initial).square().sum() for current, initial in self._pairs]
        ).sum()

    def norm(self) -> Tensor:
        return (self.squared() + _EPSILON).sqrt()
