"""How predictions compare with labels, in counts that can be added up over sites."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONFIDENCE_BINS = 50
FEWEST_TO_JUDGE = 5  # Independent images of a class, to call it weak.

Interval = tuple[float, float]

_Z = 1.96  # The normal quantile of a 95% interval.
_WEAK_BELOW = 0.5  # Of the other classes' mean recall.


@dataclass(frozen=True)
class ClassCounts:
    """For each class: the images labelled so, those predicted so, and those that are both.

    Attributes:
        counts: Those three rows, shape (3, classes).
        squares: The sum of each group's squared count, for each class and then for all; shape
            (classes + 1,). None if the images are independent.
        errors: For grades, the sums of the steps from label to prediction and of their squares.
    """

    counts: NDArray[np.float64]
    squares: NDArray[np.float64] | None = None
    errors: NDArray[np.float64] | None = None

    @classmethod
    def from_predictions(
        cls,
        predicted: Tensor,
        labels: Tensor,
        classes: int,
        groups: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Self:
        """Count from class numbers. All have shape (images,), and `weights` need `groups`."""
        weights = torch.ones(len(labels), dtype=torch.float64) if weights is None else weights
        rows = [
            each.bincount(counted, classes).double()
            for each, counted in (
                (labels, weights),
                (predicted, weights),
                (labels, weights * (predicted == labels)),
            )
        ]
        if groups is None:
            return cls(torch.stack(rows).numpy())
        cells, numbers = (groups * classes + labels).unique(return_inverse=True)
        by_class = (cells % classes).bincount(numbers.bincount(weights).double() ** 2, classes)
        in_all = groups.bincount(weights).square().sum()
        return cls(torch.stack(rows).numpy(), np.append(by_class.numpy(), float(in_all)))

    def of_classes(self, numbers: list[int]) -> Self:
        squares = None if self.squares is None else self.squares[[*numbers, -1]]
        return replace(self, counts=self.counts[:, numbers], squares=squares)

    @property
    def mean_error(self) -> float | None:
        """By how many grades a prediction is off."""
        is_known = self.errors is not None and self.images
        return round(float(np.asarray(self.errors)[0]) / self.images, 4) if is_known else None

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa with quadratic weights: 1 if every grade is right, and 0 by chance."""
        if self.errors is None or not self.images:
            return None
        (labelled, predicted, _), grades = self.counts, np.arange(self.counts.shape[1])
        by_chance = labelled @ (grades[:, None] - grades) ** 2 @ predicted / self.images
        return round(float(1 - self.errors[1] / by_chance), 4) if by_chance else None

    @property
    def groups(self) -> float:
        """How many independent images these are worth, if a group's are right or wrong together.

        That is Kish's effective sample size: the number of groups, or less if their sizes differ.
        """
        return float(self._worth[-1])

    @property
    def _worth(self) -> NDArray[np.float64]:
        images = np.append(self.counts[0], self.counts[0].sum())
        return images if self.squares is None else images**2 / np.maximum(self.squares, 1e-12)

    def recall_interval(self, number: int, z: float = _Z) -> Interval | None:
        """Return the interval of a class's recall, in percent; None if it has no image."""
        (images, _, correct), worth = self.counts[:, number], self._worth[number]
        return wilson_interval(correct / images * worth, worth, z) if images else None

    @property
    def accuracy(self) -> float | None:
        """The accuracy in percent, or None if there is no image."""
        labelled, _, correct = self.counts.sum(axis=1).tolist()
        return round(100 * correct / labelled, 2) if labelled else None

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean recall, in percent, over the classes that occur."""
        labelled, _, correct = self.counts
        present = labelled > 0
        return (
            round(100 * float((correct[present] / labelled[present]).mean()), 2)
            if present.any()
            else None
        )

    @property
    def images(self) -> int:
        return int(self.counts[0].sum())

    @property
    def interval(self) -> Interval | None:
        """The accuracy's 95% interval, in percent."""
        images, _, correct = self.counts.sum(axis=1)
        return wilson_interval(correct / images * self.groups, self.groups) if images else None

    @property
    def balanced_interval(self) -> Interval | None:
        """The balanced accuracy's 95% interval, in percent.

        The recalls' Wilson intervals are combined by the method of variance estimates recovery
        (Zou and Donner, 2008), which stays sound for a class with few images.
        """
        labelled, _, correct = self.counts[:, self.counts[0] > 0]
        if not len(labelled):
            return None
        recalls = 100 * correct / labelled
        bounds = np.array(list(filter(None, map(self.recall_interval, range(len(self.counts[0]))))))
        below, above = np.linalg.norm(bounds - recalls[:, None], axis=0) / len(recalls)
        return round(float(recalls.mean() - below), 2), round(float(recalls.mean() + above), 2)

    @property
    def weak_classes(self) -> list[int]:
        """The classes with under half the others' mean recall, where that gap is not chance."""
        labelled, _, correct = self.counts
        present = np.flatnonzero(labelled > 0)
        recalls = 100 * correct[present] / labelled[present]
        others = (recalls.sum() - recalls) / max(1, len(present) - 1)
        # One-sided at 5% over all classes together, or some class would often look weak by chance.
        z = NormalDist().inv_cdf(1 - 0.05 / max(1, len(present)))
        return [
            int(number)
            for number, recall, usual in zip(present, recalls, others, strict=True)
            if recall < _WEAK_BELOW * usual
            and self._worth[number] >= FEWEST_TO_JUDGE
            and (self.recall_interval(int(number), z) or (0, 100))[1] < usual
        ]

    def per_class(self) -> list[dict[str, float | None]]:
        """Return each class's images, its recall (under "accuracy") and precision in percent."""

        def percent(part: float, whole: float) -> float | None:
            return round(100 * part / whole, 2) if whole else None

        return [
            {
                "images": int(n),
                "accuracy": percent(correct, n),
                "precision": percent(correct, predicted),
            }
            for n, predicted, correct in self.counts.T.tolist()
        ]

    @property
    def unscored(self) -> list[int]:
        """The classes that have no image."""
        return [int(number) for number in np.flatnonzero(self.counts[0] == 0)]

    @property
    def never_predicted(self) -> list[int]:
        labelled, predicted, _ = self.counts
        return [int(number) for number in np.flatnonzero((labelled > 0) & (predicted == 0))]


def wilson_interval(correct: float, images: float, z: float = _Z) -> Interval:
    """Return the score interval of a proportion (Wilson, 1927), in percent; 95% by default."""
    correct = min(max(correct, 0), images)
    centre = (correct + z**2 / 2) / (images + z**2)
    reach = z * math.sqrt(correct * (images - correct) / images + z**2 / 4) / (images + z**2)
    return round(float(100 * max(centre - reach, 0)), 2), round(float(100 * (centre + reach)), 2)


def stratum(hits: float, sampled: int, size: int) -> NDArray[np.float64]:
    """Return what one site's random sample of `size` things adds to a `stratified_share`."""
    weight = size / sampled if sampled else 0
    return np.array([sampled, weight * sampled, weight * hits, weight**2 * sampled], np.float64)


def stratified_share(sums: NDArray[np.float64]) -> tuple[float, Interval]:
    """Return the percentage of hits over the strata, and its interval by Kish's effective size."""
    _, size, hits, squares = sums.tolist()
    share, worth = min(hits / size, 1), size**2 / squares
    return round(100 * share, 2), wilson_interval(share * worth, worth)


def clearly_above(
    first: float, first_interval: Interval, second: float, second_interval: Interval
) -> bool:
    """Say whether the first score is above the second by more than chance (Newcombe, 1998).

    The scores are taken for independent. On the same images that errs towards "no".
    """
    return first - second > math.hypot(first - first_interval[0], second_interval[1] - second)


def compare_accuracies(first: float, second: float, images: float) -> int:
    """Return 1 if the first percentage of `images` is clearly higher, -1 if lower, and else 0."""
    one, other = ((x, wilson_interval(x / 100 * images, images)) for x in (first, second))
    return clearly_above(*one, *other) - clearly_above(*other, *one)


def confidence_histogram(
    logits: Tensor, labels: Tensor, min_images: int = 1
) -> NDArray[np.float64]:
    """Count the images, and those predicted right, by confidence; shape (2, CONFIDENCE_BINS).

    Bin b holds the confidences from b / CONFIDENCE_BINS. One with fewer than `min_images` is merged
    into the next lower bin that has any, and a remainder at the low end is left out.
    """
    confidence, predicted = logits.nan_to_num().softmax(dim=1).max(dim=1)
    bins = (confidence * CONFIDENCE_BINS).long().clamp(max=CONFIDENCE_BINS - 1)
    rows = [each.bincount(minlength=CONFIDENCE_BINS) for each in (bins, bins[predicted == labels])]
    counts, merged = torch.stack(rows).double().numpy(), np.zeros((2, CONFIDENCE_BINS))
    pool = np.zeros(2)
    for number in reversed(range(CONFIDENCE_BINS)):
        pool += counts[:, number]
        if pool[0] >= min_images:
            merged[:, number], pool = pool, np.zeros(2)
    return merged


def run_means(values: NDArray[np.floating], least: int) -> NDArray[np.float64]:
    """Replace runs of at least so many sorted values by their mean, so that no bin holds fewer."""
    runs = np.minimum(np.arange(len(values)) // least, max(len(values) // least - 1, 0))
    return np.asarray(np.bincount(runs, values) / np.bincount(runs))[runs]
