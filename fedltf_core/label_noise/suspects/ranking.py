"""Score a site's labels by the probability that each is wrong."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedltf_core.hardware import Hardware
from fedltf_core.label_noise.suspects.class_scores import ShiftedFeatures, class_scores
from fedltf_core.label_noise.suspects.noise_fit import true_class_probs
from fedltf_core.label_noise.suspects.unmixing import unmixed
from fedltf_core.pixels import Pixels

FLAGGED_ABOVE = 0.5

_FEWEST_LABELS = 5


@dataclass(frozen=True)
class LabelScores:
    """What is thought of one site's labels.

    Attributes:
        scores: The probability that each label is wrong, shape (images,); 0 without a label.
        suggested: Each image's likeliest class, shape (images,).
        noise_rate: The estimated share of wrong labels; None if there are too few to tell.
    """

    scores: Tensor
    suggested: Tensor
    noise_rate: float | None
    noise_range: tuple[float, float] | None = None


def scoring_features(
    backbone: nn.Module, images: Pixels, hardware: Hardware, *, label_free: bool
) -> Tensor:
    """Return the features that `score_labels` takes, shape (images, features), on the CPU.

    A backbone that labels have shaped may know an image by heart, so it is shown shifted copies.
    """
    return hardware.outputs(backbone if label_free else ShiftedFeatures(backbone), images)


def score_labels(
    features: Tensor, logits: Tensor, labels: Tensor, *, trained_on: int, seen: int | None = None
) -> LabelScores:
    """Score one site's labels by any trained model. The arguments are those of `class_scores`."""
    if (labels >= 0).sum() < _FEWEST_LABELS:
        return scores_from_probs(logits.softmax(dim=1), logits, labels)
    scores = class_scores(features, logits, labels, trained_on=trained_on, seen=seen)
    probs = true_class_probs(torch.stack([unmixed(each, labels) for each in scores]), labels)
    return scores_from_probs(probs, logits, labels)


def scores_from_probs(probs: Tensor, logits: Tensor, labels: Tensor) -> LabelScores:
    """Score labels by a posterior that is already known.

    Args:
        probs: P(class | image, label), shape (images, classes).
        logits: From the image alone, shape (images, classes). They label unlabelled images.
        labels: The given labels, shape (images,); negative where there is none.
    """
    labelled = labels >= 0
    if labelled.sum() < _FEWEST_LABELS:
        suggested = torch.where(labelled, labels, logits.argmax(dim=1))
        return LabelScores(torch.zeros(len(labels)), suggested, None)
    others = probs.scatter(1, labels.clamp_min(0)[:, None], 0)
    scores = others.sum(dim=1).clamp(0, 1) * labelled
    suggested = torch.where(scores > FLAGGED_ABOVE, others.argmax(dim=1), labels)
    # The model has no label to have memorised there, and knows classes that the site lacks.
    suggested = torch.where(labelled, suggested, logits.argmax(dim=1))
    return LabelScores(scores, suggested, float(scores[labelled].mean()))
