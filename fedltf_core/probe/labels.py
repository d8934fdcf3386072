"""All that a site knows of its images' classes: labels, raters' votes, reviews and groups.

Images are picked for review by their looks and their labels, so neither they nor the rest are a
random sample. The noise is therefore always learnt from the labels as they were before any review.
"""

from dataclasses import dataclass, fields
from functools import cached_property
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

    def weights(self) -> Tensor:
        """Return what each image counts for in a loss, shape (images,)."""
        return torch.where(self.mask, REVIEWED_WEIGHT, 1.0)


@dataclass(frozen=True)
class SiteLabels:
    """A row for each image. A negative class is none.

    Attributes:
        given: The labels after any reviews, shape (images,).
        votes: The labels before them, one for each rater and the commonest first; shape
            (images, raters). Where the raters tie there is no given label.
        groups: Images of one thing have the same number, shape (images,).
        named_groups: The same for the groups that the data names, without the look-alikes.
    """

    given: Tensor
    votes: Tensor
    reviewed: Reviewed
    groups: Tensor
    named_groups: Tensor

    @classmethod
    def plain(cls, labels: Tensor) -> Self:
        """Describe independent images with one rater, and no reviews."""
        rows = torch.arange(len(labels))
        return cls(labels, labels[:, None], Reviewed.none_of(labels), rows, rows)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, each.name)[rows] for each in fields(self)))

    @cached_property
    def leading(self) -> Tensor:
        """The given label or, where the raters tie, one of their votes; shape (images,)."""
        return self.given.where(self.given >= 0, self.votes[:, 0])

    def pooled(self, logits: Tensor) -> tuple[Tensor, float]:
        """Average the logits within each named group whose images share a label.

        That label was probably given once, so it is right or wrong as a whole. Also returns what
        an image then counts for: the number of separate labels, as a share of the images.
        """
        voted = self.votes[:, 0] >= 0
        rows = (voted & ~self._is_mixed(self.named_groups)).nonzero()[:, 0]
        _, groups, sizes = self.named_groups[rows].unique(return_inverse=True, return_counts=True)
        if len(sizes) == len(rows):
            return logits, 1.0
        sums = logits.new_zeros(len(sizes), logits.shape[1]).index_add_(0, groups, logits[rows])
        pooled = logits.index_put((rows,), (sums / sizes[:, None])[groups])
        return pooled, 1 - (len(rows) - len(sizes)) / int(voted.sum())

    def in_mixed_group(self) -> Tensor:
        """Mark the labelled images whose group has several labels, shape (images,)."""
        return self._is_mixed(self.groups) & (self.votes[:, 0] >= 0)

    def _is_mixed(self, groups: Tensor) -> Tensor:
        voted = self.votes[:, 0] >= 0
        base = int(self.votes.max()) + 1 if voted.any() else 1
        pairs = (groups * base + self.votes[:, 0])[voted].unique()
        found, labels = (pairs // base).unique(return_counts=True)
        return torch.isin(groups, found[labels > 1])
