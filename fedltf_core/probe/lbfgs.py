"""L-BFGS for many models at once, at the price of one sum over the sites for each step."""

from collections.abc import Callable

import torch
from torch import Tensor

_TINY = 1e-10


def minimise(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    weights: Tensor,
    preconditioner: Tensor,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Return better weights, of shape (features, models, penalties, classes), and their losses.

    `objective` gives each model's loss, shape (models, penalties), and the gradient. A line search
    would cost more sums, so a step that raises a model's loss is undone, and the next is halved.
    """
    loss, gradient = objective(weights)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    size = torch.ones_like(_dot(weights, weights))
    for _ in range(steps):
        step = -size * _direction(gradient, history, preconditioner)
        new_loss, new_gradient = objective(weights + step)
        curvature = _dot(step, change := new_gradient - gradient)
        history.append((step, change, torch.where(curvature > _TINY, 1 / curvature, 0)))
        better = (new_loss <= loss)[None, :, :, None]
        weights, gradient = weights + better * step, new_gradient.where(better, gradient)
        loss, size = loss.minimum(new_loss), torch.where(better, 1, size / 2)
    return weights, loss


def _direction(
    gradient: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], preconditioner: Tensor
) -> Tensor:
    """Multiply the gradient by the estimated inverse Hessian (Nocedal, 1980)."""
    direction, alphas = gradient.clone(), []
    for step, change, rho in reversed(history):
        alphas.append(rho * _dot(step, direction))
        direction -= alphas[-1] * change
    direction *= preconditioner
    if history:
        _, change, rho = history[-1]
        direction *= torch.where(rho > 0, 1 / (rho * _dot(change, preconditioner * change)), 1)
    for (step, change, rho), alpha in zip(history, reversed(alphas), strict=True):
        direction += step * (alpha - rho * _dot(change, direction))
    return direction


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=(0, 3), keepdim=True)
