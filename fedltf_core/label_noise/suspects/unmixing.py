"""Undo the label noise that class scores have learnt.

If many T-shirts are labelled shirt, even the clearest T-shirt gets much of a shirt's score.
"""

import torch
from torch import Tensor

from fedltf_core.label_noise.transition_matrix import damped_inverse

_CLEAREST_SHARE = 0.5
_PRIOR_IMAGES = 10
_DAMPING = 0.1


def unmixed(scores: Tensor, labels: Tensor) -> Tensor:
    """Transform scores of shape (images, classes) so that each class's clearest look pure."""
    classes = scores.shape[1]
    identity = torch.eye(classes)
    scores = scores - scores.mean(dim=1, keepdim=True)
    counts = (labels[labels >= 0].bincount(minlength=classes) * _CLEAREST_SHARE).long()
    best, second = scores.topk(2).values.split(1, dim=1)
    margins = scores - torch.where(scores == best, second, best)
    clearest = margins.argsort(dim=0, descending=True, stable=True).argsort(dim=0) < counts
    sums = clearest.float().T @ scores
    pure = identity - 1 / classes
    unit = sums.trace() / counts.sum().clamp_min(1) / pure[0, 0]
    if unit <= 1e-6:
        return scores
    mixing = (sums / unit + _PRIOR_IMAGES * pure) / (counts + _PRIOR_IMAGES)[:, None] + 1 / classes
    return scores @ damped_inverse(mixing, _DAMPING)
