"""SGD and Adam through PyTorch's functional forms.

Its classes import the compiler, which costs a deployed site a second or more for every message,
and their bookkeeping outweighs the step itself on a small layer.
"""

import torch
from torch import nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedltf_core.settings.phases import PhaseSettings


class Optimiser:
    """The phase's optimiser at one learning rate. Its moments start at zero."""

    def __init__(self, module: nn.Module, settings: PhaseSettings, lr: float) -> None:
        self._settings, self._lr, self._parameters = settings, lr, list(module.parameters())
        self._fused = self._parameters[0].device.type in ("cpu", "cuda")
        self._moments = [torch.zeros_like(each) for each in self._parameters]
        if settings.optimizer == "adam":
            self._squares = [torch.zeros_like(each) for each in self._parameters]
            self._steps = [
                torch.zeros((), device=each.device if self._fused else "cpu")
                for each in self._parameters
            ]

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and clear it."""
        grads = {n: each.grad for n, each in enumerate(self._parameters) if each.grad is not None}
        parameters, moments = ([x[n] for n in grads] for x in (self._parameters, self._moments))
        settings, gradients = self._settings, list(grads.values())
        if settings.optimizer == "adam":
            squares, steps = ([x[n] for n in grads] for x in (self._squares, self._steps))
            adam(
                list(parameters), gradients, moments, squares, [], steps,
                lr=self._lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=settings.weight_decay,
                fused=self._fused, amsgrad=False, maximize=False,
            )  # fmt: skip
        else:
            sgd(
                list(parameters), gradients, [x if settings.momentum else None for x in moments],
                lr=self._lr, momentum=settings.momentum, weight_decay=settings.weight_decay,
                fused=self._fused, dampening=0, nesterov=False, maximize=False,
            )  # fmt: skip
        for each in parameters:
            each.grad = None
