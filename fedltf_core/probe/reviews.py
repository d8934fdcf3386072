"""Correct a noise model by the reviews, which show the true class of some images.

Whether an image was reviewed depends on its looks and its given label, and not on its true class.
So the true classes are missing at random (Rubin, 1976), and their likelihood given the image and
the label is sound however the images were picked. A list of corrections alone is the exception.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fedltf_core.chunks import by_rows, row_chunks
from fedltf_core.metrics import wilson_interval
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.noise_range import NEXT_TO_NONE, maximise_posterior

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
