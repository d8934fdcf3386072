"""Co-teaching (Han et al., 2018): each of two networks learns from the other's small losses."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedltf_core.losses.selected import over_kept
from fedltf_core.selectors import smallest_losses


def coteaching_losses(
    first: Tensor, second: Tensor, labels: Tensor, *, forget: float
) -> tuple[Tensor, Tensor]:
    """Return both networks' losses, each of shape (batch,), from their logits."""
    ours, theirs = (cross_entropy(logits, labels, reduction="none") for logits in (first, second))
    return (
        over_kept(ours, smallest_losses(theirs, forget)),
        over_kept(theirs, smallest_losses(ours, forget)),
    )
