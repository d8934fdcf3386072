"""Rank labels less by which pairs of classes are confused, and more by the image.

A model errs on the same pairs as people do, and is too sure of itself there. Taken at its word, T
would put the model's own mistakes on those pairs ahead of blatant errors on the others.
"""

from dataclasses import replace

import torch
from scipy.optimize import brentq
from torch import Tensor

from fedltf_core.label_noise.noise_model import NoiseModel
from fedltf_core.label_noise.rare_classes import label_frequencies

_MOST_SHRINKAGE = 0.75
_TINY = 1e-12


def with_shrunk_pairs(model: NoiseModel, labels: Tensor) -> NoiseModel:
    """Draw T towards mistakes that fall on each label as often, but come from any class.

    It moves as far as the median pair already has such mistakes, so noise on a few pairs stays.
    `labels` has shape (images,), and is negative where there is none.
    """
    learnt = model.transition_matrix
    identity = torch.eye(len(learnt))
    shares = label_frequencies(labels[labels >= 0], len(learnt))
    wrongly_given = shares @ (learnt * (1 - identity))
    targets = wrongly_given.clamp_min(_TINY) * (1 - identity)
    even = identity.lerp(targets / targets.sum(dim=1, keepdim=True), wrongly_given.sum())
    pairs = (shares > 0)[:, None] & (shares > 0) & (identity == 0)
    if not pairs.any():
        return model
    evenness = float((learnt / even.clamp_min(_TINY))[pairs].median().clamp_max(1))
    return replace(model, transition_matrix=learnt.lerp(even, _MOST_SHRINKAGE * evenness))


def with_sum(scores: Tensor, total: float) -> Tensor:
    """Multiply the odds of all probabilities, shape (images,), so that they add up to `total`."""
    log_odds = scores.double().clamp_max(1 - _TINY).logit()

    def excess(shift: float) -> float:
        return float((log_odds + shift).sigmoid().sum()) - total

    if not excess(-20) < 0 < excess(20):  # All are as good as 0 or 1.
        return scores
    return torch.sigmoid(log_odds + brentq(excess, -20, 20)).float()
