"""Make each class count alike in the ridge probe, however rare it is.

The probe is fitted twice. First each image is weighed by one over its label's count. Wrong labels
from common classes can outnumber a rare class's own images, so the second fit also weighs each
image by its trust: the probability, by the first fit, that its label is right.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from fedltf_core.label_noise.noise_model import USUAL_SCALE, fit_noise_model
from fedltf_core.label_noise.reviewed_labels import Reviewed
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.training.ridge import RidgeFit

# What is tried, once the noise is known, on the logit scale that `calibrate` sets: 1/10 to 10.
SCALE_FACTORS = tuple(10 ** (exponent / 12) for exponent in range(-12, 13))
# Of the mean count. Even classes stay above it when 40% of one's labels go to another.
_UNEVEN_BELOW = 0.5
# Wrong labels can lift a rare class's count this high. Even classes seldom sink so low by chance.
_INFLATED_UP_TO = 0.75
_LEAST_TRUST = 0.05  # So that a class whose every label is doubted still has a weight to share out.


def is_uneven(counts: Tensor) -> bool:
    """Say whether the rarest label has under half the mean count. Absent ones play no part."""
    present = counts[counts > 0].double()
    return bool(len(present) and present.min() < _UNEVEN_BELOW * present.mean())


def hides_rare_class(counts: Tensor, predicted: Tensor) -> bool:
    """Say whether a label is somewhat scarce, and a plain probe predicts it as an uneven one.

    The counts of the labels and of the predictions both have shape (classes,).
    """
    present = counts > 0
    counts, predicted = counts[present], predicted[present]
    scarce = counts < _INFLATED_UP_TO * counts.mean()
    return bool((scarce & (predicted < _UNEVEN_BELOW * predicted.mean())).any())


def class_weights(counts: Tensor) -> Tensor:
    """Return the weight for each label's images, shape (classes,), that makes the totals equal.

    The counts' own total is kept. An absent label gets 1.
    """
    present = counts > 0
    return torch.where(present, counts[present].double().mean() / counts, 1)


def label_trust(
    logits: Tensor, labels: Tensor, *, min_images: int = 1, reviewed: Reviewed | None = None
) -> Tensor:
    """Return the probability that each label is right, shape (images,); 1 if it was reviewed.

    Args:
        logits: A balanced probe's held-out ones, shape (images, classes).
        min_images: Two fits' sums differ by the doubted images. Where those, or the trusted ones,
            add up to fewer than this in a class, its images all get their mean trust.
    """
    reviewed = reviewed or Reviewed.none_of(labels)
    probs = fit_noise_model(logits, reviewed.labels_before).probs(labels)
    trust = probs.gather(1, labels[:, None])[:, 0].clamp_min(_LEAST_TRUST).where(~reviewed.mask, 1)
    if min_images == 1:
        return trust
    given = torch.zeros(logits.shape).scatter_(1, labels[:, None], 1)
    counts, trusted = given.sum(dim=0), trust @ given
    too_few = torch.minimum(trusted, counts - trusted) < min_images
    return torch.where(too_few[labels], (trusted / counts)[labels], trust)


@dataclass(frozen=True)
class HeldOutSums:
    """Weighted sums over the images' leave-one-out scores s and one-hot labels y, by strength.

    Attributes:
        residuals: Of s - y, shape (strengths, classes).
        squared_errors: Of |s - y|², shape (strengths,).
        squared_scores: Of |s - the mean label|², shape (strengths,).
    """

    residuals: NDArray[np.float64]
    squared_errors: NDArray[np.float64]
    squared_scores: NDArray[np.float64]

    @staticmethod
    def shapes(strengths: int, classes: int) -> dict[str, tuple[int, ...]]:
        squares = dict.fromkeys(("squared_errors", "squared_scores"), (strengths,))
        return {"residuals": (strengths, classes), **squares}

    @classmethod
    def of(
        cls, fit: RidgeFit, features: Tensor, labels: Tensor, strengths: Tensor, weights: Tensor
    ) -> tuple[Tensor, Self]:
        """Return one site's leverages, shape (images, strengths), and its sums.

        `weights` are those that the images had in the fit, shape (images,).
        """
        classes, leverages = len(fit.label_mean), []
        sums = [np.zeros(shape) for shape in cls.shapes(len(strengths), classes).values()]
        for rows, leverage, scores in fit.held_out_scores(features, labels, strengths, weights):
            leverages.append(leverage)
            errors = scores - one_hot(labels[rows], classes)[:, None]
            squares = (each.square().sum(dim=2) for each in (errors, scores - fit.label_mean))
            for total, values in zip(sums, (errors, *squares), strict=True):
                total += torch.tensordot(weights[rows], values, dims=1).cpu().numpy()
        return torch.cat(leverages), cls(*sums)

    def as_statistics(self) -> Mapping[str, NDArray[Any]]:
        return vars(self)

    def best_strength(self, fit: RidgeFit) -> int:
        """Return the index of the least squared error after centring; of equals, the strongest."""
        errors = self.squared_errors - np.square(self.residuals).sum(axis=1) / float(fit.images)
        return len(errors) - 1 - int(errors[::-1].argmin())

    def calibrate(self, probe: NoiseAwareProbe, fit: RidgeFit, strength_index: int) -> None:
        """Centre the probe's held-out scores, and scale them to logits of the usual size.

        A fit learns a rare class's few images by heart, and so scores new ones of it too low.
        """
        classes, images = len(fit.label_mean), float(fit.images)
        offsets = torch.from_numpy(self.residuals[strength_index]) / images
        # An image's scores add up to 1, so this matrix subtracts the offsets.
        probe.correction.copy_(torch.eye(classes) - offsets)
        variance = self.squared_scores[strength_index] / images - float(offsets.square().sum())
        probe.logit_scale.fill_(USUAL_SCALE / max(variance / classes, 1e-6) ** 0.5)
