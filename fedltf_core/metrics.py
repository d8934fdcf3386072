"""How predictions compare with labels, in counts that can be added up over sites."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class ClassCounts:
    """For each class: the images labelled so, those predicted so, and those that are both."""

    counts: NDArray[np.float64]

    @classmethod
    def between(cls, predicted: Tensor, labels: Tensor, classes: int) -> Self:
        rows = [
            each.bincount(minlength=classes)
            for each in (labels, predicted, labels[predicted == labels])
        ]
        return cls(torch.stack(rows).double().numpy())

    @property
    def percent(self) -> float | None:
        labelled, _, both = self.counts.sum(axis=1).tolist()
        return round(100 * both / labelled, 2) if labelled else None

    @property
    def balanced_percent(self) -> float | None:
        """The mean over the classes that occur, so that a rare one counts as much as any."""
        labelled, _, both = self.counts
        present = labelled > 0
        return (
            round(100 * float((both[present] / labelled[present]).mean()), 2)
            if present.any()
            else None
        )

    def per_class(self) -> list[dict[str, float | None]]:
        def share(part: float, whole: float) -> float | None:
            return round(100 * part / whole, 2) if whole else None

        return [
            {"images": int(n), "accuracy": share(both, n), "precision": share(both, predicted)}
            for n, predicted, both in self.counts.T.tolist()
        ]

    @property
    def unscored(self) -> list[int]:
        return [int(number) for number in np.flatnonzero(self.counts[0] == 0)]

    @property
    def never_predicted(self) -> list[int]:
        labelled, predicted, _ = self.counts
        return [int(number) for number in np.flatnonzero((labelled > 0) & (predicted == 0))]
