"""Local self-regularisation (Jiang, Sun, Wang and Liu, 2022)."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss

_DISTILLATION_SHARPNESS = 3
_FLOOR = 1e-6


def lsr_loss(
    plain: Tensor,
    augmented: Tensor,
    labels: Tensor,
    *,
    blend: float,
    gamma: float,
    entropy_weight: float,
    form: Literal["code", "paper"],
) -> Tensor:
    """Fit the labels with a sharpened blend of two predictions, and make the two agree.

    Args:
        plain, augmented: The logits of an image and of a changed copy, shape (batch, classes).
        labels: The given labels, shape (batch,).
        blend: The plain image's share.
        gamma: The weight of their Jensen-Shannon divergence.
        entropy_weight: Used by the code's form alone.
        form: The authors' code takes a second softmax of probabilities, which bounds the loss.

    Returns:
        One loss per image, shape (batch,).
    """
    squared = (blend * plain.softmax(dim=1) + (1 - blend) * augmented.softmax(dim=1)).square()
    sharpened = squared / squared.sum(dim=1, keepdim=True)
    first, second = (
        (_DISTILLATION_SHARPNESS * logits).softmax(dim=1).clamp_min(_FLOOR)
        for logits in (plain, augmented)
    )
    middle = (first + second) / 2
    divergence = (first * (first / middle).log() + second * (second / middle).log()).sum(dim=1) / 2
    if form == "paper":
        fit = nll_loss(sharpened.clamp_min(1e-30).log(), labels, reduction="none")
        return fit + gamma * divergence
    entropy = -(first.softmax(dim=1) * first.log_softmax(dim=1)).sum(dim=1)
    fit = cross_entropy(sharpened, labels, reduction="none")
    return fit + gamma * divergence / plain.shape[1] + entropy_weight * entropy
