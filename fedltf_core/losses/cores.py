"""The confidence-regularised loss of CORES (Cheng et al., 2021)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

_FLOOR = 1e-8  # All that keeps the loss from falling for ever.


def losses_by_class(logits: Tensor) -> Tensor:
    """Return the cross-entropy that each class would give as the label, shape (batch, classes)."""
    return -(logits.softmax(dim=1) + _FLOOR).log()


def cores_loss(logits: Tensor, labels: Tensor, label_prior: Tensor, *, beta: float) -> Tensor:
    """Return CE less beta times the expected CE of a label drawn from the prior.

    Args:
        logits: Shape (batch, classes).
        labels: The given labels, shape (batch,).
        label_prior: The frequency of each given label, shape (classes,).
        beta: The weight of the regulariser, which rewards confident predictions.

    Returns:
        One loss per image, shape (batch,). It may be negative.
    """
    return cross_entropy(logits, labels, reduction="none") - beta * (
        losses_by_class(logits) @ label_prior
    )
