"""Co-teaching (Han et al., 2018): each of two networks learns from the other's small losses."""

import math

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedltf_core.losses.selected import mask_losses


def coteaching_losses(
    first: Tensor, second: Tensor, labels: Tensor, *, forget: float, kept: Tensor | bool = False
) -> tuple[Tensor, Tensor]:
    """Give each network the cross-entropy of the images that the other finds easiest.

    Args:
        first, second: The two networks' logits, shape (batch, classes).
        labels: The given labels, shape (batch,).
        forget: The fraction of the batch that is dropped.
        kept: Marks the images that are never dropped, shape (batch,).

    Returns:
        Each network's losses, shape (batch,).
    """
    first_losses, second_losses = (
        cross_entropy(logits, labels, reduction="none") for logits in (first, second)
    )
    return (
        mask_losses(first_losses, small_loss_mask(second_losses, forget) | kept),
        mask_losses(second_losses, small_loss_mask(first_losses, forget) | kept),
    )


def small_loss_mask(losses: Tensor, forget: float) -> Tensor:
    """Keep all but the fraction `forget` with the largest losses, and at least one."""
    count = max(1, math.floor(round((1 - forget) * len(losses), 9)))
    return losses.detach().argsort(stable=True).argsort() < count
