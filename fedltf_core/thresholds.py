"""Each class's curve of sensitivity against false alarms, in counts that add up over sites."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

# A class's score is the log of its odds, since probabilities crowd at 0 and 1.
EDGES = np.sinh(np.linspace(-4.4, 4.4, 177))
BINS = len(EDGES) - 1
FEWEST_IMAGES = 5  # Of a class, for a threshold.


class OperatingPoint(NamedTuple):
    """An alarm is raised from the class's probability `threshold` up. The rest are shares."""

    threshold: float
    sensitivity: float
    false_alarms: float  # Of the other classes' images.
    real_alarms: float  # Of all alarms, where the classes are as common as in the counts.


@dataclass(frozen=True)
class Curves:
    """`counts` has each class's own images, and then the others, by score; (classes, 2, BINS)."""

    counts: NDArray[np.float64]

    @classmethod
    def of(cls, logits: Tensor, members: Tensor, min_images: int = 1) -> Self:
        """Count images by their logits, shape (images, classes).

        Args:
            members: The probability that each image is of each class. A wrong label would
                otherwise pass for an image that the model has missed.
            min_images: Runs of so many images take their mean score, so no bin holds fewer.
        """
        counts, images = np.zeros((logits.shape[1], 2, BINS)), len(logits)
        if images < min_images:
            return cls(counts)
        runs = np.minimum(np.arange(images) // min_images, images // min_images - 1)
        for number, scores in enumerate(log_odds(logits).T.numpy()):
            order = scores.argsort(kind="stable")
            means = np.bincount(runs, scores[order]) / np.bincount(runs)
            bins, own = np.digitize(means[runs], EDGES[1:-1]), members[:, number].numpy()[order]
            counts[number] = [np.bincount(bins, each, BINS) for each in (own, 1 - own)]
        return cls(counts.clip(min=0))

    def images(self, number: int) -> float:
        return float(self.counts[number, 0].sum())

    def has_curve(self, number: int) -> bool:
        return bool(self.counts[number].sum(axis=1).min().round() >= FEWEST_IMAGES)

    def curve(self, number: int) -> NDArray[np.float64]:
        """Return the sensitivity and the false alarms from each edge up, shape (2, BINS + 1)."""
        above = np.pad(self.counts[number, :, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
        return np.asarray(above / above[:, :1])

    def auroc(self, number: int) -> float | None:
        """Return the area under the class's curve; None if it has too few images for one."""
        if not self.has_curve(number):
            return None
        found, alarms = self.curve(number)
        return round(float(-np.diff(alarms) @ (found[1:] + found[:-1]) / 2), 4)

    def at(self, number: int, sensitivity: float) -> OperatingPoint:
        """Return the highest threshold at which that share of the class is found."""
        found, alarms = self.curve(number)
        edge = int(np.flatnonzero(found[:-1] >= sensitivity - 1e-12)[-1])
        within = (found[edge] - sensitivity) / max(found[edge] - found[edge + 1], 1e-12)
        score, false_alarms = (
            float(np.interp(edge + within, range(BINS + 1), each)) for each in (EDGES, alarms)
        )
        real, false = self.counts[number].sum(axis=1) * (sensitivity, false_alarms)
        return OperatingPoint(float(expit(score)), sensitivity, false_alarms, real / (real + false))


def log_odds(logits: Tensor) -> Tensor:
    """Return each class's score, shape (images, classes), within the range of the bins."""
    logits = logits.double().nan_to_num(0, 1e4, -1e4)
    log_probs = logits.log_softmax(dim=1)
    others = (-log_probs.expm1()).log()
    # For the likeliest class that difference rounds to nothing.
    top = logits.argmax(dim=1, keepdim=True)
    others.scatter_(1, top, log_probs.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True))
    return (log_probs - others).clamp(EDGES[0], EDGES[-1])
