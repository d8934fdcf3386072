"""Score a site's labels: each gets one minus the posterior probability of its given class."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedltf_core.chunks import by_rows
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.noise import class_mix, posterior, without_pattern
from fedltf_core.probe.noise_range import CAUTION_STOPS_AT, noise_range
from fedltf_core.probe.reviews import calibrated_probs, range_after_reviews
from fedltf_core.probe.site import Estimate

FLAGGED_ABOVE = 0.5

_FEWEST_LABELS = 5
_NEARLY_CLEAN = 0.15  # A range from 0 to beyond this says that the labels cannot tell.
_PATTERN_IMAGES = 25  # For each class. With so many, a pattern of mistakes is half believed.


@dataclass(frozen=True)
class LabelScores:
    """What is thought of one site's labels.

    Attributes:
        scores: The probability that each label is wrong, shape (images,). It is 0 without a label,
            for a reviewed one, and for a class that is not scored.
        suggested: Each image's likeliest class, shape (images,).
        posterior: The probability of each class, shape (images, classes); 0 without a label.
        noise_rate: The estimated share of labels still wrong; None if the labels cannot tell.
        noise_range: The lowest and the highest plausible share; None for under five labels.
    """

    scores: Tensor
    suggested: Tensor
    posterior: Tensor
    noise_rate: float | None
    noise_range: tuple[float, float] | None


def score_labels(
    estimate: Estimate, labels: SiteLabels, logits: Tensor | None = None
) -> LabelScores:
    """Score any method's labels. A model's `logits` suggest a class where there is no label."""
    trained_on = int(estimate.images)
    scores, first = torch.zeros(len(labels.given)), labels.votes[:, 0]
    by_looks = (estimate.logits + estimate.log_prior if logits is None else logits).argmax(dim=1)
    suggested = labels.given.where(labels.given >= 0, by_looks)
    known = torch.zeros_like(estimate.logits)
    known.scatter_(1, labels.leading.clamp_min(0)[:, None], (labels.leading >= 0).float()[:, None])
    rows = ((first >= 0) & estimate.scored[first]).nonzero()[:, 0]
    if len(rows) < _FEWEST_LABELS:
        return LabelScores(scores, suggested, known, None, None)
    labelled, labels = int((labels.given >= 0).sum()), labels[rows]
    logits, weight = labels.pooled(estimate.logits[rows])
    pattern = _believed_pattern(estimate, logits, weight * trained_on)
    model = noise_range(
        logits, labels.votes, pattern, weight=weight, other_labels=max(trained_on - labelled, 0)
    )
    logits = model.logits.add_(labels.group_evidence(labels.groups, logits.shape[1]))
    probs = by_rows(
        partial(posterior, transition_matrix=model.transition_matrix), logits, labels.votes
    )
    found, likeliest = by_rows(_doubts, probs, labels.votes).T
    had_label, reviewed = labels.reviewed.labels_before >= 0, labels.reviewed
    rate = float(found[had_label].sum() / had_label.sum().clamp_min(1))
    low, high = min(model.low, rate), max(model.high, rate)
    is_open, doubts = had_label & ~reviewed.mask, found
    if reviewed.mask.any():
        expected = float(found[is_open].sum()) / labelled
        if reviewed.checks.any():
            probs = calibrated_probs(logits, model.transition_matrix, labels)
            found, likeliest = _doubts(probs, labels.votes).T
        before, rate = (low, rate, high), float(found[is_open].sum()) / labelled
        low, high = range_after_reviews(before, rate, expected, labels)
    # Reviews may clear a label, but accuse none: the flags that they would add are mostly false.
    scores[rows] = doubts.minimum(found) * is_open
    # The least rate is assumed and not shown. A curve that allowed for it would miss hard images.
    shown = max(0, 1 - CAUTION_STOPS_AT / max(rate, CAUTION_STOPS_AT))
    known.index_copy_(0, rows[is_open], known[rows[is_open]].lerp_(probs[is_open], shown))
    is_changed = (scores[rows] > FLAGGED_ABOVE) | (labels.given < 0)
    suggested[rows[is_changed]] = likeliest[is_changed].long()
    unscored = 1 - len(rows) / int((first >= 0).sum())  # Any of those labels may be wrong.
    low, high = low * (1 - unscored), high + (1 - high) * unscored
    undecided = low == 0 and high > _NEARLY_CLEAN
    return LabelScores(scores, suggested, known, None if undecided else rate, (low, high))


def _doubts(probs: Tensor, votes: Tensor) -> Tensor:
    """Return the probability of any class but the first vote, and a suggestion; (images, 2)."""
    others = probs.scatter(1, votes[:, :1], 0)
    doubt = others.sum(dim=1).clamp(0, 1)
    return torch.stack([doubt, others.argmax(dim=1).where(doubt > FLAGGED_ABOVE, votes[:, 0])], 1)


def _believed_pattern(estimate: Estimate, logits: Tensor, images: float) -> Tensor:
    """Draw T towards mistakes that come from any class alike.

    The pattern that a weak probe finds, or one with few images, is mostly that of its own errors.
    """
    learnt, classes = estimate.transition_matrix, len(estimate.mix)
    probs = (logits + estimate.mix.log()).softmax(dim=1)
    mix = class_mix(probs.sum(dim=0))
    skill = 1 - float((1 - probs.amax(dim=1).mean()) / (1 - mix.max()))
    belief = max(skill, 0) / (1 + (_PATTERN_IMAGES * classes / max(images, 1)) ** 2)
    mistakes = mix @ (learnt * (1 - torch.eye(classes))) + 1e-9
    return without_pattern(mistakes, float(mistakes.sum())).lerp(learnt, belief)
