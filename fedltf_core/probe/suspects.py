"""Score a site's labels: each gets one minus the posterior probability of its given class.

Reviews, which show the true class of some images, correct the noise model.

Whether an image was reviewed depends on its looks and its given label, and not on its true
class. So the true classes are missing at random (Rubin, 1976), and their likelihood given the
image and the label is sound however the images were picked. A list of corrections alone is the
exception.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedltf_core.arrays import by_rows, row_chunks
from fedltf_core.metrics import wilson_interval
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.noise import class_mix, posterior, without_pattern
from fedltf_core.probe.noise_range import (
    CAUTION_STOPS_AT,
    NEXT_TO_NONE,
    maximise_posterior,
    noise_range,
)
from fedltf_core.probe.site import Estimate

# The priors are normal, and centred on the model as it was. So a few reviews move it little.
_LOG_SCALE_SPREAD, _BIAS_SPREAD, _ODDS_SPREAD, _PAIR_SPREAD = 0.25, 0.3, 1.5, 0.5
# How strongly wrong labels follow an image's looks: between noise at random (0) and people's.
# Only reviews of labels that the model agrees with can show it. So many of them free it by half.
_USUAL_LOOKS, _LOOKS_SPREAD, _AGREEING_REVIEWS = 0.25, 2.5, 200
# The labels alone cannot tell a sharper model from more noise, so they count only so many times
# as much as the reviews.
_LABELS_PER_REVIEW = 10
_MOST_IMAGES = 2000  # Of each kind. More would change little.
_RATE_OFFSET = 0.05  # On both sides of a ratio of noise rates, so that tiny ones decide nothing.
FLAGGED_ABOVE = 0.5
_FEWEST_LABELS = 5
_SQUEEZE = 0.002  # Keeps the order of the scores that are held just below a flag.
_NEARLY_CLEAN = 0.15  # A range from 0 to beyond this says that the labels cannot tell.
_PATTERN_IMAGES = 25  # For each class. With so many, a pattern of mistakes is half believed.


def calibrated_probs(logits: Tensor, transition_matrix: Tensor, labels: SiteLabels) -> Tensor:
    """Return P(class | image, votes before any review), shape (images, classes).

    The logits and T were fitted to those votes. Every image has one, and some have `checks`.
    """
    votes, scores = labels.votes, logits - logits.mean(dim=0)
    scores -= scores.mean(dim=1, keepdim=True)
    scores /= (size := max(float(scores.square().mean().sqrt()), 1e-6))
    rows = torch.randperm(len(votes), generator=torch.Generator().manual_seed(0))
    sample, known = rows[:_MOST_IMAGES], rows[labels.reviewed.checks[rows]][:_MOST_IMAGES]
    agreeing = int((logits[known].argmax(dim=1) == votes[known, 0]).sum())
    looks_spread = _LOOKS_SPREAD * agreeing / (agreeing + _AGREEING_REVIEWS)
    changes = _Changes(transition_matrix, size, looks_spread)
    label_weight = min(1.0, _LABELS_PER_REVIEW * len(known) / len(sample))
    of_labels = row_chunks(logits[sample], scores[sample], votes[sample])
    of_reviews = row_chunks(logits[known], scores[known], votes[known], labels.given[known])

    def log_likelihood() -> Iterator[Tensor]:
        for chunk in of_labels:
            yield label_weight * changes.log_joint(*chunk).logsumexp(dim=1).sum()
        for *asked, answers in of_reviews:
            yield changes.log_joint(*asked).log_softmax(dim=1).gather(1, answers[:, None]).sum()

    maximise_posterior(log_likelihood, changes.unknowns)
    return by_rows(lambda *chunk: changes.log_joint(*chunk).softmax(dim=1), logits, scores, votes)


def range_after_reviews(
    first: tuple[float, float, float], rate: float, expected: float, labels: SiteLabels
) -> tuple[float, float]:
    """Return the lowest and the highest plausible share of labels that are still wrong.

    Args:
        first: The low end, the estimate and the high end, for the labels before any review.
        rate: The estimate of the share still wrong.
        expected: What that estimate was until the reviews corrected the model.
    """
    low, middle, high = first
    # The range narrows with the noise that is left, unless the reviews came as a surprise.
    narrowing = min(1, (rate + _RATE_OFFSET) / (middle + _RATE_OFFSET))
    below, above = (
        max(narrowing * x, abs(rate - expected) / 2) for x in (middle - low, high - middle)
    )
    # No order of review favours right labels, so the others are not wrong more often.
    given, reviewed, checked = labels.given, labels.reviewed, labels.reviewed.checks
    wrong, count = int((given != reviewed.labels_before)[checked].sum()), int(checked.sum())
    least, most = (end / 100 for end in wilson_interval(wrong, count)) if count else (1, 1)
    left = float((~reviewed.mask)[given >= 0].float().mean())
    # Reviews that found next to no error leave room for none at all.
    low = min(rate - below, least * left)
    return low if low > NEXT_TO_NONE else 0.0, max(rate, min(rate + above, most * left))


class _Changes:
    """Changes to a noise model.

    One is new to it: people err towards the class that an image looks like. A model that errs there
    too then agrees with the wrong label, which hides it from the labels alone.
    """

    def __init__(self, transition_matrix: Tensor, size: float, looks_spread: float) -> None:
        """`size` is the root mean square of the model's logits."""
        classes, self._size, self._looks_spread = len(transition_matrix), size, looks_spread
        mistakes = transition_matrix.clamp_min(1e-9) * (1 - torch.eye(classes))
        self._odds = mistakes / transition_matrix.diag().clamp_min(1e-3)[:, None]
        shapes = (), (classes,), (), (classes, classes), ()
        self.unknowns = [torch.zeros(shape) for shape in shapes]

    def log_joint(self, logits: Tensor, scores: Tensor, votes: Tensor) -> Tensor:
        """Return ln P(class, votes | image), shape (images, classes). `scores` are standardised."""
        log_scale, bias, odds, pairs, looks = self.unknowns
        sharper = (_LOG_SCALE_SPREAD * log_scale).expm1() * self._size * scores
        log_classes = (logits + sharper + _BIAS_SPREAD * bias).log_softmax(dim=1)
        # The odds of the label y for the class c are mistakes[c, y] * exp(pull[y] - pull[c]).
        mistakes = self._odds * (_ODDS_SPREAD * odds + _PAIR_SPREAD * pairs).exp()
        pull = ((_USUAL_LOOKS + self._looks_spread * looks) * scores).log_softmax(dim=1)
        of_any = (pull.exp() @ mistakes.T).clamp_min(1e-30).log() - pull
        for rater in votes.T[:, :, None]:
            labels = rater.clamp_min(0)
            of_given = (
                mistakes.clamp_min(1e-30).log().T[labels[:, 0]] + pull.gather(1, labels) - pull
            )
            of_vote = of_given.scatter(1, labels, 0) - softplus(of_any)
            log_classes = log_classes + (rater >= 0) * of_vote
        return log_classes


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
    scores[rows] = _with_sure_flags(found * is_open, doubts * is_open > FLAGGED_ABOVE)
    # The least rate is assumed and not shown. A curve that allowed for it would miss hard images.
    shown = max(0, 1 - CAUTION_STOPS_AT / max(rate, CAUTION_STOPS_AT))
    known.index_copy_(0, rows[is_open], known[rows[is_open]].lerp_(probs[is_open], shown))
    is_changed = (scores[rows] > FLAGGED_ABOVE) | (labels.given < 0)
    suggested[rows[is_changed]] = likeliest[is_changed].long()
    unscored = 1 - len(rows) / int((first >= 0).sum())  # Any of those labels may be wrong.
    low, high = low * (1 - unscored), high + (1 - high) * unscored
    undecided = low == 0 and high > _NEARLY_CLEAN
    return LabelScores(scores, suggested, known, None if undecided else rate, (low, high))


def _with_sure_flags(scores: Tensor, were_flagged: Tensor) -> Tensor:
    """Let reviews add a flag only if it is as sure as those there were, or more would be false."""
    bar = float(scores[were_flagged].mean()) if were_flagged.any() else FLAGGED_ABOVE
    is_held = ~were_flagged & (scores > FLAGGED_ABOVE) & (scores < bar)
    return scores.where(~is_held, FLAGGED_ABOVE - _SQUEEZE * (1 - scores))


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


def score_questions(estimate: Estimate, labels: Sequence[SiteLabels]) -> list[LabelScores]:
    """Score the labels of each of a target's questions."""
    return list(map(score_labels, estimate.by_question(), labels))


def overall_noise(
    scores: Sequence[LabelScores], counts: Sequence[int]
) -> tuple[float | None, tuple[float, float] | None]:
    """Return the rate and the range over several questions, which have so many labels each."""
    known = [
        (x.noise_rate, x.noise_range, n)
        for x, n in zip(scores, counts, strict=True)
        if x.noise_range
    ]
    if len(known) < 2:
        return known[0][:2] if known else (None, None)
    rates, ranges, weights = zip(*known, strict=True)
    low, high = np.average(ranges, axis=0, weights=weights).tolist()
    return None if None in rates else float(np.average(rates, weights=weights)), (low, high)


def label_errors(estimate: Estimate, scores: LabelScores, answers: Tensor) -> Tensor:
    """Split a finding's range of wrong labels by the site's T.

    Returns the number of images labelled with it, the fewest and the most of the missed labels,
    and the same of the false ones; shape (5,).
    """
    if not scores.noise_range:
        return torch.zeros(5)
    mistakes = estimate.mix * (1 - estimate.transition_matrix.diag())  # False, and missed.
    wrong = (answers >= 0).sum() * torch.tensor(scores.noise_range)
    false, missed = (mistakes / mistakes.sum())[:, None] * wrong
    labelled = (answers == 1).sum()[None]
    return torch.cat([labelled, missed.minimum((answers == 0).sum()), false.minimum(labelled)])
