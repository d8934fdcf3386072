"""Mixup (Zhang et al., 2018)."""

from torch import Tensor, lerp
from torch.nn.functional import cross_entropy


def mixup_loss(logits: Tensor, labels: Tensor, partners: Tensor, *, share: float) -> Tensor:
    """Return a loss per blended image, of which `share` had `labels` and the rest `partners`."""
    own, other = (cross_entropy(logits, each, reduction="none") for each in (labels, partners))
    return lerp(other, own, share)
