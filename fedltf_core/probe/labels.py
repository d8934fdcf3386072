"""All that a site knows of its images' classes: labels, raters' votes, reviews and groups.

Images are picked for review by their looks and their labels, so neither they nor the rest are a
random sample. The noise is therefore always learnt from the labels as they were before any review.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedltf_core.probe.noise import class_mix

REVIEWED_WEIGHT = 2.0  # A given label has 1. With more, a fit rests on too few images.
# The labels of a group's other images are partly wrong too, so its classes agree more than they do.
_GROUP_SHARPENING = 20.0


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

    def certain(self, scored: Tensor, *, learn_noise: bool) -> Tensor:
        """Mark the labels that are taken as right. `scored` marks the classes in several folds."""
        return self.reviewed.mask | ~scored[self.leading] | (not learn_noise)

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

    def group_evidence(self, groups: Tensor, classes: int) -> Tensor:
        """Return the log-likelihood of the other labels in each image's group; (images, classes).

        It is 0 unless the group has several labels. They count as much as such labels agree at
        this site, by a Dirichlet prior on a group's classes.
        """
        evidence, first = torch.zeros(()).expand(len(groups), classes), self.votes[:, 0]
        rows = (self._is_mixed(groups) & (first >= 0)).nonzero()[:, 0]
        numbers, own = groups[rows].unique(return_inverse=True)[1], one_hot(first[rows], classes)
        others = (torch.zeros_like(own).index_add_(0, numbers, own)[numbers] - own).float()
        mix = class_mix(first[first >= 0].bincount(minlength=classes))
        agreement, chance = ((own * others).sum(dim=1) / others.sum(dim=1)).mean(), mix @ mix
        if not agreement > chance:
            return evidence
        concentration = (1 - agreement) / (agreement - chance) / _GROUP_SHARPENING
        likelihood = others / mix + concentration
        return evidence.index_add(0, rows, (likelihood / likelihood.amax(1, keepdim=True)).log())

    def _is_mixed(self, groups: Tensor) -> Tensor:
        voted = self.votes[:, 0] >= 0
        base = int(self.votes.max()) + 1 if voted.any() else 1
        pairs = (groups * base + self.votes[:, 0])[voted].unique()
        found, labels = (pairs // base).unique(return_counts=True)
        return torch.isin(groups, found[labels > 1])
