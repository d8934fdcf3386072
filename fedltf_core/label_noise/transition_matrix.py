"""Estimate and use T[c, y], the probability that an image of class c is given the label y.

A transition matrix has shape (classes, classes), and each row sums to 1.
"""

import torch
from torch import Tensor

from fedltf_core.chunks import by_rows
from fedltf_core.label_noise.rare_classes import cap_rare_class_noise
from fedltf_core.label_noise.votes import VoteCounts

# The inverse temperatures that are tried for turning a ridge probe's scores into logits.
LOGIT_SCALES = tuple(10 ** (exponent / 12) for exponent in range(25))
LEAST_SIGNAL = 0.05

_PRIOR_IMAGES = (3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5)
_PRIOR_NOISE_RATE, _PRIOR_NOISE_RATE_IMAGES = 0.1, 5
_DAMPING = 0.05


def uniform_transition_matrix(label_counts: Tensor) -> Tensor:
    """Return noise without a pattern: mistakes fall on a class as often as labels do.

    `label_counts` has shape (classes,). The result is float64.
    """
    identity = torch.eye(len(label_counts), dtype=torch.float64)
    elsewhere = (label_counts + 0.5) * (1 - identity)
    return identity.lerp(elsewhere / elsewhere.sum(dim=1, keepdim=True), _PRIOR_NOISE_RATE)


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


def at_noise_rates(pattern: Tensor, mix: Tensor, rates: Tensor) -> Tensor:
    """Multiply every class's odds of a mistake by one factor, to give each of the noise rates.

    Args:
        pattern: A transition matrix.
        mix: The share of each true class, shape (classes,).
        rates: Shape (rates,). The result has shape (rates, classes, classes).
    """
    identity = torch.eye(len(pattern))
    mistakes = pattern.clamp_min(1e-9) * (1 - identity)
    by_class = mistakes.sum(dim=1, keepdim=True)
    candidates = (by_class.T.logit(1e-6) + torch.linspace(-15, 15, 1501)[:, None]).sigmoid()
    fitted = candidates[(candidates @ mix - rates[:, None]).abs().argmin(dim=1)]
    return identity.lerp(mistakes / by_class, fitted[:, :, None])


def site_transition_matrix(
    scores: Tensor, labels: Tensor, *, prior: Tensor, rare: Tensor
) -> Tensor:
    """Estimate one site's T from all its images.

    Args:
        scores: A probe's held-out scores, shape (images, classes).
        labels: The given labels, shape (images,).
        prior: The transition matrix to shrink towards, usually the federation's.
        rare: Marks the classes that the probe hardly predicts, shape (classes,).
    """
    estimate = shrink_to_prior(VoteCounts.of(scores, labels).effective_counts, prior.double())
    shares = labels.bincount(minlength=len(estimate)).double() / max(1, len(labels))
    return cap_rare_class_noise(estimate, rare, shares=shares).float()


def backward_correction(transition_matrix: Tensor) -> Tensor:
    """Return the matrix B for which `scores @ B` turns scores for labels into scores for classes.

    It is T's inverse (Patrini et al., 2017), damped, since two classes that are swapped half the
    time would make that wild.
    """
    classes = len(transition_matrix)
    signal = max(label_signal(float(transition_matrix.trace()) / classes, classes), LEAST_SIGNAL)
    return damped_inverse(transition_matrix / signal, _DAMPING) / signal


def damped_inverse(matrix: Tensor, damping: float) -> Tensor:
    """Return (MᵀM + λI)⁻¹(Mᵀ + λI): the inverse, pulled towards the identity where M is weak."""
    pull = damping * torch.eye(len(matrix))
    inverse: Tensor = torch.linalg.solve(matrix.T @ matrix + pull, matrix.T + pull)
    return inverse


def posterior(logits: Tensor, labels: Tensor, transition_matrix: Tensor) -> Tensor:
    """Return P(class | image, label) by Bayes' rule, shape (images, classes).

    Args:
        logits: For the class, from the image alone, shape (images, classes).
        labels: The given labels, shape (images,); negative where there is none.
    """

    def of_rows(logits: Tensor, labels: Tensor) -> Tensor:
        likelihood = transition_matrix.T[labels.clamp_min(0)].log()
        return (logits + torch.where((labels >= 0)[:, None], likelihood, 0)).softmax(dim=1)

    return by_rows(of_rows, logits, labels)


def label_signal(accuracy: float, classes: int) -> float:
    """Rescale the share of right labels: 1 if they are always right, 0 if they are random."""
    return (accuracy * classes - 1) / (classes - 1)
