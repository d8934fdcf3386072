"""Score a site's labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedltf_core.label_noise.suspects.evidence import opinions
from fedltf_core.label_noise.suspects.noise_fit import true_class_chances
from fedltf_core.label_noise.suspects.unmixing import unmixed

FLAGGED_ABOVE = 0.5
_FEWEST_LABELS = 5


@dataclass(frozen=True)
class LabelScores:
    """For each image, the chance that its label is wrong, and its likeliest class.

    An image without a label scores 0. `noise_rate` is None if there are too few labels to judge.
    """

    scores: Tensor
    suggested: Tensor
    noise_rate: float | None


def judge(
    features: Tensor, logits: Tensor, labels: Tensor, *, trained_on: int, seen: int | None = None
) -> LabelScores:
    """Judge the labels of one site. The arguments are those of `opinions`."""
    if (labels >= 0).sum() < _FEWEST_LABELS:
        return verdicts_from(logits.softmax(dim=1), logits, labels)
    heard = opinions(features, logits, labels, trained_on=trained_on, seen=seen)
    chances = true_class_chances(torch.stack([unmixed(each, labels) for each in heard]), labels)
    return verdicts_from(chances, logits, labels)


def verdicts_from(chances: Tensor, logits: Tensor, labels: Tensor) -> LabelScores:
    """Judge by each image's chances of being of each class, given its label."""
    labelled = labels >= 0
    if labelled.sum() < _FEWEST_LABELS:
        suggested = torch.where(labelled, labels, logits.argmax(dim=1))
        return LabelScores(torch.zeros(len(labels)), suggested, None)
    others = chances.scatter(1, labels.clamp_min(0)[:, None], 0)
    scores = others.sum(dim=1).clamp(0, 1) * labelled
    suggested = torch.where(scores > FLAGGED_ABOVE, others.argmax(dim=1), labels)
    # The model has no label to have memorised there, and knows classes that the site lacks.
    suggested = torch.where(labelled, suggested, logits.argmax(dim=1))
    return LabelScores(scores, suggested, float(scores[labelled].mean()))
