"""Co-teaching (Han et al., 2018): each of two networks learns from the other's small losses."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedltf_core.label_noise.selectors import smallest_losses
from fedltf_core.losses.selected import mask_losses


def coteaching_losses(
    first: Tensor, second: Tensor, labels: Tensor, *, forget: float
) -> tuple[Tensor, Tensor]:
    """Return both networks' losses, each of shape (batch,), from their logits."""
    ours, theirs = (cross_entropy(logits, labels, reduction="none") for logits in (first, second))
    return (
        mask_losses(ours, smallest_losses(theirs, forget)),
        mask_losses(theirs, smallest_losses(ours, forget)),
    )
