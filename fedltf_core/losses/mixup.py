"""Mixup (Zhang et al., 2018)."""

from torch import Tensor, lerp
from torch.nn.functional import cross_entropy


def mixup_loss(logits: Tensor, labels: Tensor, other_labels: Tensor, *, lam: float) -> Tensor:
    """Return the cross-entropy of blended images against both of their labels.

    Args:
        logits: Of the blends, shape (batch, classes).
        labels, other_labels: Of the two images in each blend, shape (batch,).
        lam: The first image's weight in the blend, the paper's λ.

    Returns:
        One loss per image, shape (batch,).
    """
    first, second = (
        cross_entropy(logits, each, reduction="none") for each in (labels, other_labels)
    )
    return lerp(second, first, lam)
