"""Each class's curve of sensitivity against false alarms, in counts that add up over sites."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from fedltf_core.arrays import by_rows
from fedltf_core.metrics import Interval, run_means, wilson_interval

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
    """Each class's curve of sensitivity against false alarms.

    `counts` has each class's own images, and then the others, by score; (classes, 2, BINS).
    """

    counts: NDArray[np.float64]

    @classmethod
    def of(
        cls, scores: Tensor, marks: Tensor, posterior: Tensor | None = None, min_images: int = 1
    ) -> Self:
        """Count images by each class's log-odds. All three have shape (images, classes).

        Args:
            marks: 1 where the label gives the class, 0 where it does not, and -1 for no label.
            posterior: The probability that each image is of each class. Without it, a wrong label
                passes for an image that the model has missed.
            min_images: No bin holds fewer images with a class's label, or without it.
        """
        counts = np.zeros((scores.shape[1], 2, BINS))
        for number, own in enumerate(scores.clamp(EDGES[0], EDGES[-1]).float().T.numpy()):
            mark = marks[:, number].numpy()
            members = mark * 1.0 if posterior is None else posterior[:, number].numpy()
            for rows in (np.flatnonzero(mark == 1), np.flatnonzero(mark == 0)):
                if len(rows) < min_images:
                    continue
                rows = rows[own[rows].argsort(kind="stable")] if min_images > 1 else rows
                bins = np.digitize(run_means(own[rows], min_images), EDGES[1:-1])
                counts[number] += [
                    np.bincount(bins, x, BINS) for x in (members[rows], 1 - members[rows])
                ]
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

    def average_precision(self, number: int) -> float | None:
        """Return the mean, over the class's images, of the precision at each one's score."""
        if not self.has_curve(number):
            return None
        found, alarms = self._from_each_edge(number)
        return round(float(self.counts[number, 0] @ (found / alarms) / found[0]), 4)

    def best_threshold(self, number: int) -> float:
        """Return the probability from which the F1 score is highest; 0.5 without a curve."""
        if not self.has_curve(number):
            return 0.5
        found, alarms = self._from_each_edge(number)
        f1 = 2 * found / (alarms + found[0])
        # Edges without an image between them tie, and the middle one leaves the widest margin.
        return float(expit(EDGES[int(np.median(np.flatnonzero(f1 >= f1.max() - 1e-6)))]))

    def _from_each_edge(self, number: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Count the class's images, and all images, from each bin up."""
        found, others = self.curve(number)[:, :-1] * self.counts[number].sum(axis=1)[:, None]
        return found, np.maximum(found + others, 1e-12)

    def interval(self, number: int, sensitivity: float) -> Interval:
        """Return the 95% interval, in percent, of what a threshold finds among new images."""
        return wilson_interval(sensitivity * self.images(number), self.images(number))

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


def probability_text(probability: float) -> str:
    """Give three digits of its distance from 0 or from 1."""
    distance = max(min(probability, 1 - probability), 1e-15)
    return f"{probability:.{2 - math.floor(math.log10(distance))}f}"


def class_log_odds(logits: Tensor) -> Tensor:
    """Return each class's score against all the others, shape (images, classes)."""
    return by_rows(_log_odds, logits)


def _log_odds(logits: Tensor) -> Tensor:
    logits = logits.double().nan_to_num(0, 1e4, -1e4)
    log_probs = logits.log_softmax(dim=1)
    others = (-log_probs.expm1()).log()
    # For the likeliest class that difference rounds to nothing.
    top = logits.argmax(dim=1, keepdim=True)
    others.scatter_(1, top, log_probs.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True))
    return (log_probs - others).float()
