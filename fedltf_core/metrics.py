"""How predictions compare with labels, in counts that can be added up over sites."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class ClassCounts:
    """For each class: the images labelled so, those predicted so, and those that are both.

    Attributes:
        counts: Those three rows, shape (3, classes).
    """

    counts: NDArray[np.float64]

    @classmethod
    def from_predictions(cls, predicted: Tensor, labels: Tensor, classes: int) -> Self:
        """Count from class numbers, both of shape (images,)."""
        rows = [
            each.bincount(minlength=classes)
            for each in (labels, predicted, labels[predicted == labels])
        ]
        return cls(torch.stack(rows).double().numpy())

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
