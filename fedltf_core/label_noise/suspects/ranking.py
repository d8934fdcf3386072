"""Score a site's labels by the probability that each is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedltf_core.hardware import Hardware
from fedltf_core.label_noise.noise_model import NoiseModel, fit_noise_model
from fedltf_core.label_noise.rare_classes import cap_rare_class_noise
from fedltf_core.label_noise.reviewed_labels import Reviewed
from fedltf_core.label_noise.suspects.calibration import calibrated_probs, range_after_reviews
from fedltf_core.label_noise.suspects.class_scores import (
    ShiftedFeatures,
    class_scores,
    held_out_label_scores,
)
from fedltf_core.label_noise.suspects.noise_range import (
    NoiseEstimate,
    estimate_noise,
    standardised,
)
from fedltf_core.label_noise.suspects.shrinkage import with_shrunk_pairs, with_sum
from fedltf_core.label_noise.suspects.unmixing import unmixed
from fedltf_core.label_noise.transition_matrix import at_noise_rates, uniform_transition_matrix
from fedltf_core.pixels import Pixels

FLAGGED_ABOVE = 0.5

_FEWEST_LABELS = 5
_PATTERN_IMAGES = 50  # For each class. With so many, a pattern of mistakes is half believed.
_UNMIXING = 0.5  # More of it finds more of people's mistakes, but ranks them worse.
# A model that has learnt the noise explains it away by being unsure. Held this sharp, it cannot.
_SHARP_SCALE = 2.6
# Of the class's share of the labels. It takes a noise rate of about that to flag one of them.
_FEW_LABELS_FLOOR = 0.25
_NEGLIGIBLE = 0.05  # A weight that is not worth a regression.
_NEARLY_CLEAN = 0.15  # A range from 0 to beyond this says that the labels cannot tell.


@dataclass(frozen=True)
class LabelScores:
    """What is thought of one site's labels.

    Attributes:
        scores: The probability that each label is wrong, shape (images,); 0 without a label,
            and for a reviewed one.
        suggested: Each image's likeliest class, shape (images,).
        noise_rate: The estimated share of labels still wrong; None if the labels cannot tell.
        noise_range: The lowest and the highest plausible share; None for under five labels.
    """

    scores: Tensor
    suggested: Tensor
    noise_rate: float | None
    noise_range: tuple[float, float] | None


def scoring_features(
    backbone: nn.Module, images: Pixels, hardware: Hardware, *, label_free: bool
) -> Tensor:
    """Return the features that `score_labels` takes, shape (images, features), on the CPU.

    A backbone that labels have shaped may know an image by heart, so it is shown shifted copies.
    """
    return hardware.outputs(backbone if label_free else ShiftedFeatures(backbone), images)


def score_labels(
    features: Tensor,
    logits: Tensor,
    labels: Tensor,
    *,
    trained_on: int,
    seen: int | None = None,
    reviewed: Reviewed | None = None,
) -> LabelScores:
    """Score one site's labels by any trained model. The arguments are those of `class_scores`."""
    reviewed = reviewed or Reviewed.none_of(labels)
    before = reviewed.labels_before
    if (count := int((before >= 0).sum())) < _FEWEST_LABELS:
        return _unscored(logits, labels)
    ways = class_scores(features, logits, labels, trained_on=trained_on, seen=seen)
    scores, _ = standardised(torch.stack([w * standardised(s)[0] for w, s in ways]).sum(dim=0))
    support = _pattern_support(count, logits.shape[1])
    scores, _ = standardised(scores.lerp(unmixed(scores, labels), _UNMIXING * support))
    model = fit_noise_model(_SHARP_SCALE * scores, before, keep_scale=True)
    return _scored(estimate_noise(_faded(model, before, support), before), logits, labels, reviewed)


def score_labels_by_probe(
    probe: NoiseModel,
    labels: Tensor,
    features: Callable[[], Tensor],
    *,
    trained_on: int,
    reviewed: Reviewed | None = None,
) -> LabelScores:
    """Score one site's labels by the ridge probe's held-out logits, and the site's T.

    Args:
        labels: The labels after any reviews, shape (images,); negative where there is none.
        features: Gives the probe's features, shape (images, features), if they are needed.
        trained_on: How many labelled images the whole federation trained on.
    """
    reviewed = reviewed or Reviewed.none_of(labels)
    before = reviewed.labels_before
    if (count := int((before >= 0).sum())) < _FEWEST_LABELS:
        return _unscored(probe.logits, labels)
    classes, others = probe.logits.shape[1], max(trained_on - count, 0)
    support = _pattern_support(count + others, classes)
    model = _faded(probe, before, support)
    # A small probe's strength and correction were fitted to these very labels, accidents and all.
    # A fixed regression at the site is then the better judge, if it has most of the images.
    if (share := (1 - support) * count / (count + others)) > _NEGLIGIBLE:
        local, _ = standardised(held_out_label_scores(features(), labels, classes))
        logits = probe.logits.lerp(_SHARP_SCALE * local + probe.logits.mean(dim=0), share)
        model = replace(model, logits=logits)
    estimate = estimate_noise(model, before, other_labels=others)
    return _scored(estimate, probe.logits, labels, reviewed)


def _pattern_support(images: int, classes: int) -> float:
    """Return how far to believe, from 0 to 1, a pattern of mistakes learnt from so many images."""
    return 1 / (1 + (_PATTERN_IMAGES * classes / images) ** 2)


def _faded(model: NoiseModel, labels: Tensor, support: float) -> NoiseModel:
    """Draw T towards noise without a pattern. Few images' pattern is mostly the model's errors."""
    learnt = model.transition_matrix
    counts = labels[labels >= 0].bincount(minlength=len(learnt))
    shares = counts / counts.sum()
    rate = 1 - shares @ learnt.diag()
    even = at_noise_rates(uniform_transition_matrix(counts.double()).float(), shares, rate[None])[0]
    return replace(model, transition_matrix=even.lerp(learnt, support))


def _with_floor(model: NoiseModel, labels: Tensor) -> NoiseModel:
    """Doubt the few labels of a class only at a noisy site. The scores may never have learnt it."""
    counts = labels[labels >= 0].bincount(minlength=model.logits.shape[1])
    few, shares = (counts > 0) & (counts < _FEWEST_LABELS), counts.double() / counts.sum()
    floor = (_FEW_LABELS_FLOOR * few * shares).log().float()
    return NoiseModel(
        torch.maximum(model.logits.log_softmax(dim=1), floor),
        cap_rare_class_noise(model.transition_matrix.double(), few, shares=shares).float(),
    )


def _unscored(logits: Tensor, labels: Tensor) -> LabelScores:
    suggested = torch.where(labels >= 0, labels, logits.argmax(dim=1))
    return LabelScores(torch.zeros(len(labels)), suggested, None, None)


def _scored(
    estimate: NoiseEstimate, logits: Tensor, labels: Tensor, reviewed: Reviewed
) -> LabelScores:
    """The model's `logits`, shape (images, classes), suggest a class where there is no label."""
    before, labelled = reviewed.labels_before, labels >= 0
    model = _with_floor(estimate.model, before)
    # The model as it was fitted says how much is wrong, and the shrunk one which labels are.
    total = float(_doubts(model.probs(before), before)[0].sum())
    shrunk = _with_floor(with_shrunk_pairs(estimate.model, before), before)
    scores, likeliest_other = _doubts(shrunk.probs(before), before)
    scores = with_sum(scores, total)
    rate = float(scores[before >= 0].mean())
    low, high = min(estimate.low, rate), max(estimate.high, rate)
    if reviewed.mask.any():
        unreviewed = labelled & ~reviewed.mask
        expected = float((scores * unreviewed)[labelled].mean())
        if reviewed.checks.any():
            scores, likeliest_other = _doubts(calibrated_probs(model, labels, reviewed), before)
        scores = scores * unreviewed
        first, rate = (low, rate, high), float(scores[labelled].mean())
        low, high = range_after_reviews(first, rate, expected, labels, reviewed)
    suggested = torch.where(scores > FLAGGED_ABOVE, likeliest_other, labels)
    # The model has no label to have memorised there, and knows classes that the site lacks.
    suggested = torch.where(labelled, suggested, logits.argmax(dim=1))
    undecided = low == 0 and high > _NEARLY_CLEAN
    return LabelScores(scores, suggested, None if undecided else rate, (low, high))


def _doubts(probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probability of any class but the label, and the likeliest; shapes (images,)."""
    others = probs.scatter(1, labels.clamp_min(0)[:, None], 0)
    return others.sum(dim=1).clamp(0, 1) * (labels >= 0), others.argmax(dim=1)
