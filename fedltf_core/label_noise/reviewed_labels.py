"""How a label that a person has confirmed or corrected counts beside the others.

Images are picked for review by their looks and their labels, so neither they nor the rest are a
random sample. The noise is therefore always learnt from the labels as they were before any review.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

REVIEWED_WEIGHT = 2.0  # A given label has 1. With more, a fit rests on too few images.


@dataclass(frozen=True)
class Reviewed:
    """What reviews did to some images' labels. Each has shape (images,).

    Attributes:
        mask: Marks the labels that a person has confirmed or corrected.
        labels_before: The labels before any review; negative where there was none.
        one_sided: Marks the reviews from a list that lacks the right labels, or the wrong ones.
    """

    mask: Tensor
    labels_before: Tensor
    one_sided: Tensor

    @classmethod
    def none_of(cls, labels: Tensor) -> Self:
        mask = torch.zeros_like(labels, dtype=torch.bool)
        return cls(mask, labels, mask.clone())

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.mask[rows], self.labels_before[rows], self.one_sided[rows])

    @property
    def checks(self) -> Tensor:
        """Marks the reviews that could have gone either way, and so show how often labels err."""
        return self.mask & (self.labels_before >= 0) & ~self.one_sided

    def weights(self, site_weight: float = 1.0) -> Tensor:
        """Return each image's weight, shape (images,), for sums that get `site_weight` later.

        A reviewed label is as good at a noisy site as at any other, so that factor is undone.
        """
        return torch.where(self.mask, REVIEWED_WEIGHT / site_weight, 1.0)

    def with_answers(self, probs: Tensor, labels: Tensor) -> Tensor:
        """Make the reviewed images' class probabilities certain, in place; (images, classes)."""
        probs[self.mask] = 0
        probs[self.mask.nonzero()[:, 0], labels[self.mask]] = 1
        return probs

    def with_labels_before(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of `values` whose images had a label before any review, and those."""
        had = self.labels_before >= 0
        return (values, self.labels_before) if had.all() else (values[had], self.labels_before[had])


def noise_in_fit(transition_matrix: Tensor, reviewed_share: float) -> Tensor:
    """Return the part of the labels' noise that a fit has learnt, as a transition matrix.

    `reviewed_share` is of the fit's summed weight. Reviews go to the images that matter most, the
    wrong ones or those near a boundary, so the noise fades faster than their share grows.
    """
    identity = torch.eye(len(transition_matrix), dtype=transition_matrix.dtype)
    return transition_matrix.lerp(identity, 1 - (1 - min(max(reviewed_share, 0), 1)) ** 2)
