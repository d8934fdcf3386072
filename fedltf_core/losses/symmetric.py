"""Symmetric cross-entropy (Wang et al., 2019)."""

from torch import Tensor
from torch.nn.functional import cross_entropy


def symmetric_cross_entropy(
    logits: Tensor, labels: Tensor, *, alpha: float, beta: float, log_zero: float
) -> Tensor:
    """Return alpha * CE + beta * reverse CE per image, for logits of shape (batch, classes).

    Reverse CE swaps prediction and label, and takes the negative number `log_zero` for ln 0. It is
    bounded, which limits the gradient from a label that the network disagrees with.
    """
    forward = cross_entropy(logits, labels, reduction="none")
    reverse = -log_zero * (1 - (-forward).exp())
    return alpha * forward + beta * reverse
