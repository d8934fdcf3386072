"""A site's class mix and its transition matrix T, fitted to its labels by EM.

T[c, y] is the probability that an image of class c is given the label y. `votes` has shape
(images, raters), and is negative where there is none.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedltf_core.arrays import row_chunks

USUAL_RATE = 0.3

_EM_STEPS = 25
_USUAL_RATE_IMAGES = 10
_SITE_PRIOR, _SHARED_PRIOR = 8, 2  # In images, for each cell of T.
_NEXT_GRADE = 0.25  # How much less likely a mistake is for each further step.
_LEAST_RATE, _MOST_RATE = 0.005, 0.9


def log_likelihood(transition_matrix: Tensor, votes: Tensor) -> Tensor:
    """Return ln P(votes | class), shape (..., images, classes): one factor of T for each vote."""
    by_label = pad(transition_matrix.clamp_min(1e-12).log().mT, (0, 0, 0, 1))
    return by_label[..., votes, :].sum(dim=-2)  # -1 picks the row of zeros.


def posterior(logits: Tensor, votes: Tensor, transition_matrix: Tensor) -> Tensor:
    """Return P(class | image, votes), shape (images, classes). The logits include the mix."""
    return log_likelihood(transition_matrix, votes).add_(logits).softmax(dim=1)


def class_mix(counts: Tensor) -> Tensor:
    """Return each class's share, shape (classes,). Half an image keeps its log finite."""
    return (counts + 0.5) / (counts + 0.5).sum()


def has_rare_class(counts: Tensor, below: float = 0.5) -> bool:
    """Say whether a class has under that share of the mean count. Absent ones play no part."""
    present = counts[counts > 0].double()
    return bool(len(present) and present.min() < below * present.mean())


def without_pattern(targets: Tensor, rate: float | Tensor, *, ordered: bool = False) -> Tensor:
    """Return the T in which every class errs alike, and names others in proportion to `targets`.

    If the classes are `ordered`, a mistake is the rarer the further it goes.
    """
    identity, grades = torch.eye(len(targets), dtype=targets.dtype), torch.arange(len(targets))
    elsewhere = targets * (1 - identity)
    if ordered:
        elsewhere *= _NEXT_GRADE ** (grades[:, None] - grades).abs()
    return identity.lerp(elsewhere / elsewhere.sum(dim=1, keepdim=True), rate)


def at_rate(pattern: Tensor, mix: Tensor, rate: Tensor) -> Tensor:
    """Multiply all of a T's mistakes by one factor. Rates of shape (n, 1, 1) give n matrices."""
    identity = torch.eye(len(mix))
    mistakes = pattern.clamp_min(1e-9) * (1 - identity)
    mistakes = mistakes * rate / (mix @ mistakes.sum(dim=1))
    mistakes *= (_MOST_RATE / mistakes.sum(dim=-1, keepdim=True)).clamp(max=1)
    return mistakes + identity * (1 - mistakes.sum(dim=-1, keepdim=True))


def shared_transition_matrix(counts: Tensor, label_mix: Tensor, *, ordered: bool = False) -> Tensor:
    """Return the federation's T, from all sites' `expected_counts`."""
    rate = max(1 - float(counts.trace() / counts.sum().clamp_min(1)), _LEAST_RATE)
    return _rows(
        counts + _SHARED_PRIOR * len(counts) * without_pattern(label_mix, rate, ordered=ordered)
    )


def fit_noise(
    logits: Tensor, votes: Tensor, shared: Tensor, *, weight: float = 1
) -> tuple[Tensor, Tensor]:
    """Return the site's T and its mix. T is drawn towards `shared`, at the site's own rate.

    Args:
        logits: Shape (images, classes), without any mix. No image's own label has shaped them.
        weight: What an image counts for, if some were labelled together.
    """
    classes = len(shared)
    start = class_mix(votes[votes >= 0].bincount(minlength=classes)).log()
    transition_matrix, log_mix = shared, start
    for _ in range(_EM_STEPS):
        counts, sums = torch.zeros(classes, classes), torch.zeros(3, classes)
        for some_logits, some_votes in row_chunks(logits, votes):
            prior = (some_logits := some_logits + log_mix).softmax(dim=1)
            probs = posterior(some_logits, some_votes, transition_matrix)
            counts += weight * expected_counts(probs, some_votes)
            sums += weight * torch.stack([x.sum(dim=0) for x in (probs, prior, prior * prior)])
        # A Newton step. The mean posterior would be the mix only if the logits were calibrated at
        # this site, and where they are not, that update lets a class vanish.
        found, expected, squares = sums
        log_mix = log_mix + (found - expected - log_mix + start) / (2 * (expected - squares) + 1)
        wrong = counts.sum() - counts.trace()
        rate = (wrong + USUAL_RATE * _USUAL_RATE_IMAGES) / (counts.sum() + _USUAL_RATE_IMAGES)
        usual = at_rate(shared, class_mix(found), rate)
        transition_matrix = _rows(counts + _SITE_PRIOR * classes * usual)
    return transition_matrix, log_mix.softmax(dim=0)


def expected_counts(probs: Tensor, votes: Tensor) -> Tensor:
    """Count the votes by true class and label, from a `posterior`; shape (classes, classes)."""
    counts = torch.zeros(probs.shape[1] + 1, probs.shape[1])
    for rater in votes.T:
        counts.index_add_(0, rater % len(counts), probs)
    return counts[:-1].T


def _rows(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=1, keepdim=True)
