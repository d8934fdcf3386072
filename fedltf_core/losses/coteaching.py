"""Co-teaching (Han et al., 2018): each of two networks learns from the other's small losses."""

import math
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from fedltf_core.losses.cores import surprises
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedltf_core.losses.selected import mask_losses


def coteaching_losses(
    first: Tensor, second: Tensor, labels: Tensor, *, forget: float
) -> tuple[Tensor, Tensor]:
    """Return both networks' losses, each of shape (batch,), from their logits."""
    ours, theirs = (cross_entropy(logits, labels, reduction="none") for logits in (first, second))
    return (
        mask_losses(ours, small_loss_mask(theirs, forget)),
        mask_losses(theirs, small_loss_mask(ours, forget)),
    )


def small_loss_mask(losses: Tensor, forget: float) -> Tensor:
    """Keep all but the share `forget` with the largest losses, and at least one."""
    count = max(1, math.floor(round((1 - forget) * len(losses), 9)))
    return losses.detach().argsort(stable=True).argsort() < count
