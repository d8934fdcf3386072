"""Keep a class that the probe hardly ever predicts from being taken for label noise.

In every function, `rare` is a mask of shape (classes,), and `labels` has shape (images,).
"""

import torch
from torch import Tensor

_RARE_UP_TO = 0.25  # Predictions of a class for each label of it.


def label_frequencies(labels: Tensor, classes: int) -> Tensor:
    """Return each class's share of the labels, shape (classes,)."""
    return labels.bincount(minlength=classes) / max(1, len(labels))


def rare_classes(predicted_counts: Tensor, label_counts: Tensor) -> Tensor:
    """Mark the classes that are predicted far less often than they are given."""
    return predicted_counts <= _RARE_UP_TO * label_counts


def cap_rare_class_noise(transition_matrix: Tensor, rare: Tensor, *, shares: Tensor) -> Tensor:
    """Doubt a rare class's labels no more than the average label.

    Otherwise all its images would pass for mislabelled ones of other classes, and it would be lost.

    Args:
        transition_matrix: T[class, label], shape (classes, classes). The result is one too.
        shares: The frequencies of the given labels, shape (classes,).
    """
    mistakes = transition_matrix * (1 - torch.eye(len(shares)))
    arriving = shares @ mistakes
    allowed = (arriving.sum() * shares / arriving.clamp_min(1e-200)).clamp(max=1)
    mistakes = mistakes * torch.where(rare, allowed, 1).clamp_min(1e-6)
    return mistakes + (1 - mistakes.sum(dim=1)).diag()


def floor_rare_class_probs(rare: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Give a rare class at least its share of the labels as its probability, in every image.

    Takes and returns logits of shape (images, classes).
    """
    floor = label_frequencies(labels, logits.shape[1]) * rare
    return torch.maximum(logits.log_softmax(dim=1), floor.log())


def rare_class_logit_adjustment(rare: Tensor, labels: Tensor) -> Tensor:
    """Return what training adds to the logits, so that it learns a rare class as if it were common.

    This is logit adjustment (Menon et al., 2021, arXiv:2007.07314). The shape is (classes,).
    """
    shares = labels.bincount(minlength=len(rare)).clamp_min(1) / max(1, len(labels))
    return (len(rare) * shares).log().clamp(max=0) * rare
