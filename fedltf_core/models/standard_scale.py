"""Train a last layer on standardised features, so that one learning rate suits any backbone."""

import math

import torch
from torch import Tensor, nn

_STANDARD_LENGTH = 10.0


def standard_scale(mean_square: float) -> float:
    """Return the divisor for centred features with that mean square length."""
    return math.sqrt(max(mean_square, 1e-12)) / _STANDARD_LENGTH


@torch.no_grad()
def adapt_to_standardised(head: nn.Linear, centre: Tensor, scale: Tensor | float) -> None:
    """Make the layer give for (x - centre) / scale what it gave for x.

    `centre` has shape (features,), and `scale` is one number.
    """
    head.bias.add_(head.weight @ centre)
    head.weight.mul_(scale)


def adapt_to_raw(head: nn.Linear, centre: Tensor, scale: Tensor | float) -> None:
    """Make the layer give for x what it gave for (x - centre) / scale."""
    adapt_to_standardised(head, -centre / scale, 1 / scale)
