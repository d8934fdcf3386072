"""The private probe's T[c, y], the probability that an image of class c is given the label y.

A transition matrix has shape (classes, classes), and each row sums to 1.
"""

import torch
from torch import Tensor

from fedltf_core.probe.noise import without_pattern

_LEAST_SIGNAL = 0.05
_PRIOR_IMAGES = (3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5)
_PRIOR_NOISE_RATE, _PRIOR_NOISE_RATE_IMAGES = 0.1, 5
_DAMPING = 0.05


def uniform_transition_matrix(label_counts: Tensor) -> Tensor:
    """Return noise without a pattern: mistakes fall on a class as often as labels do.

    `label_counts` has shape (classes,). The result is float64.
    """
    return without_pattern(label_counts.double() + 0.5, _PRIOR_NOISE_RATE)


def shrink_to_prior(counts: Tensor, prior: Tensor) -> Tensor:
    """Estimate T as the posterior mean under a Dirichlet prior on each row.

    The prior weighs as many images as maximises the marginal likelihood (empirical Bayes): a great
    many if the counts differ from it only by chance.

    Args:
        counts: Images by class and given label, shape (classes, classes), float64.
        prior: A transition matrix. Only its pattern is used; the noise rate is the counts' own.
    """
    prior = _at_noise_rate_of(counts, prior)

    def log_likelihood(images: float) -> float:
        pseudo = images * prior
        cells = (pseudo + counts).lgamma() - pseudo.lgamma()
        rows = (pseudo + counts).sum(dim=1).lgamma() - pseudo.sum(dim=1).lgamma()
        return float(cells.sum() - rows.sum())

    blended = counts + max(_PRIOR_IMAGES, key=log_likelihood) * prior
    return blended / blended.sum(dim=1, keepdim=True)


def _at_noise_rate_of(counts: Tensor, pattern: Tensor) -> Tensor:
    """Multiply every class's odds of a mistake by one factor, to expect as many as were counted."""
    identity = torch.eye(len(counts), dtype=torch.float64)
    mistakes = pattern.clamp_min(1e-9) * (1 - identity)
    rates = mistakes.sum(dim=1).clamp(max=1 - 1e-6)
    images = counts.sum(dim=1) + _PRIOR_NOISE_RATE_IMAGES / len(counts)
    counted = counts.sum() - counts.trace() + _PRIOR_NOISE_RATE_IMAGES * rates.mean()
    candidates = (rates.logit() + torch.linspace(-10, 10, 1001)[:, None]).sigmoid()
    fitted = candidates[(candidates @ images - counted).abs().argmin()]
    return identity.lerp(mistakes / mistakes.sum(dim=1, keepdim=True), fitted[:, None])


def backward_correction(transition_matrix: Tensor) -> Tensor:
    """Return the matrix B for which `scores @ B` turns scores for labels into scores for classes.

    It is T's inverse (Patrini et al., 2017), damped, since two classes that are swapped half the
    time would make that wild.
    """
    classes = len(transition_matrix)
    signal = max((float(transition_matrix.trace()) - 1) / (classes - 1), _LEAST_SIGNAL)
    # (MᵀM + λI)⁻¹(Mᵀ + λI) is the inverse, pulled towards the identity where M is weak.
    matrix, pull = transition_matrix / signal, _DAMPING * torch.eye(classes)
    inverse: Tensor = torch.linalg.solve(matrix.T @ matrix + pull, matrix.T + pull)
    return inverse / signal
