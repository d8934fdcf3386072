"""Losses over the images that a selector kept."""

import torch
from torch import Tensor


def mask_losses(losses: Tensor, kept: Tensor) -> Tensor:
    """Rescale a batch's losses so that their mean is that of the kept ones.

    Both tensors and the result have shape (batch,), and `kept` is boolean. With none kept the
    result has no gradient, so that the network skips the step.
    """
    count = int(kept.sum())
    return losses * kept * (len(losses) / count) if count else torch.zeros_like(losses)


def gradient_only(losses: Tensor) -> Tensor:
    """Train a second network by adding this to a loss, without changing the reported value."""
    return losses - losses.detach()
