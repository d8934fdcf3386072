"""Count which labels each class is given, from a probe's held-out scores.

The images that the probe is surest of stand in for their class, as anchor points do in Patrini et
al. (2017), so their labels show the noise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class VoteCounts:
    """A confusion matrix in which each image counts by its squared margin. All are float64.

    Attributes:
        votes: Summed by predicted class and given label, shape (classes, classes).
        squares: The squared votes, summed by predicted class, shape (classes,).
        predicted: The number of images of each predicted class, shape (classes,).
    """

    votes: Tensor
    squares: Tensor
    predicted: Tensor

    @staticmethod
    def shapes(classes: int) -> dict[str, tuple[int, ...]]:
        return {"votes": (classes, classes), "squares": (classes,), "predicted": (classes,)}

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, *, min_images: int = 1) -> Self:
        """Count one site's images.

        Args:
            scores: Shape (images, classes). The margin is the gap between the top two.
            labels: The given labels, shape (images,).
            min_images: The cells of a row that rest on fewer images are pooled, and the pool is
                shared out among them as the labels are. A pool with fewer is left out.
        """
        classes, (top, ranked) = scores.shape[1], scores.topk(2)
        vote, predicted = (top[:, 0].double() - top[:, 1]).square(), ranked[:, 0]
        cells = predicted * classes + labels
        small = cells.bincount(minlength=classes**2) < min_images
        pooled = predicted[small[cells]].bincount(minlength=classes)
        counted = ~small[cells] | (pooled[predicted] >= min_images)

        def summed(places: Tensor, values: Tensor, length: int) -> Tensor:
            return values.new_zeros(length).index_add_(0, places[counted], values[counted])

        votes, small = summed(cells, vote, classes**2).view(classes, -1), small.view(classes, -1)
        shares = small * labels.bincount(minlength=classes).double()
        shares /= shares.sum(dim=1, keepdim=True).clamp_min(1)
        votes = torch.where(small, (votes * small).sum(dim=1, keepdim=True) * shares, votes)
        squares, images = (summed(predicted, x, classes) for x in (vote**2, torch.ones_like(vote)))
        return cls(votes, squares, images)

    @classmethod
    def from_statistics(cls, statistics: Mapping[str, NDArray[Any]]) -> Self:
        return cls(*(torch.tensor(statistics[name]).clamp_min(0) for name in cls.shapes(0)))

    def as_statistics(self) -> dict[str, NDArray[Any]]:
        return {name: values.numpy() for name, values in vars(self).items()}

    @property
    def effective_counts(self) -> Tensor:
        """The votes, with each row scaled to its effective sample size, (Σv)² / Σv²."""
        total = self.votes.sum(dim=1)
        images = torch.minimum(total.square() / self.squares.clamp_min(1e-200), self.predicted)
        return self.votes * (images / total.clamp_min(1e-200))[:, None]
