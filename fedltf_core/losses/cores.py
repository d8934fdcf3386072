"""The confidence-regularised loss of CORES (Cheng et al., 2021)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

_FLOOR = 1e-8  # All that keeps the loss from falling for ever.


def surprises(logits: Tensor) -> Tensor:
    """Return the loss that each class would give as the label, shape (batch, classes)."""
    return -(logits.softmax(dim=1) + _FLOOR).log()


def cores_loss(logits: Tensor, labels: Tensor, shares: Tensor, *, beta: float) -> Tensor:
    """Return, per image, CE less beta times the CE of a label drawn by `shares`. It may be < 0."""
    return cross_entropy(logits, labels, reduction="none") - beta * (surprises(logits) @ shares)
