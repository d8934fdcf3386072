"""All that a site knows of its images' classes, and the folds that its groups are dealt into.

Images are picked for review by their looks and their labels, so neither they nor the rest are a
random sample. The noise is therefore always learnt from the labels as they were before any
review.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedltf_core.probe.noise import class_mix
from fedltf_core.seeds import derive_seed

REVIEWED_WEIGHT = 2.0  # A given label has 1. With more, a fit rests on too few images.
# The labels of a group's other images are partly wrong too, so its classes agree more than they do.
_GROUP_SHARPENING = 20.0
FOLDS = 5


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


def group_lots(groups: Tensor, names: Sequence[str]) -> Tensor:
    """Return a number from 0 to 1 for each group: a hash of the first of its images' `names`."""
    first: dict[int, str] = {}
    for group, name in zip(groups.tolist(), names, strict=True):
        first[group] = min(first.get(group, name), name)
    lots = [_lot(first[group]) for group in range(len(first))]
    return torch.tensor(lots, dtype=torch.float64)


@lru_cache(maxsize=2**17)  # A site needs them for every sum.
def _lot(name: str) -> float:
    return derive_seed(0, "fold", name) / 2**63


def deal_folds(
    labels: SiteLabels,
    lots: Tensor,
    *,
    trained: int,
    min_images: int = 1,
    label_folds: Tensor | None = None,
    shared: Sequence[int] = (),
) -> Tensor:
    """Return each image's fold, shape (images,); FOLDS if none of its group is trained on.

    The folds follow from a hash of each group, and never from the run's seed. Otherwise a new seed
    would give new sums over the same images, and their differences would give single images away.

    Args:
        lots: Those of `group_lots`.
        trained: How many of the first images are trained on, if they have a label.
        min_images: A rare label is spread over only as many folds as leave this many in each.
        label_folds: How many of the first folds each label may lie in, shape (classes,). It takes
            the place of `min_images` where that applies to the total over the sites.
        shared: The rows whose groups other sites hold too. Their lots alone decide.
    """
    first = labels.votes[:, 0].where(labels.votes[:, 0] >= 0, labels.given)[:trained]
    if label_folds is not None:  # A corrected image must lie where its new label can be summed.
        now = labels.leading[:trained]
        first = first.where(label_folds[first].minimum(label_folds[now]) == FOLDS, now)
    rows = (first >= 0).nonzero()[:, 0]
    return deal_groups(labels.groups, rows, first[rows], lots, min_images, label_folds, shared)


def deal_groups(
    all_groups: Tensor,
    rows: Tensor,
    first: Tensor,
    lots: Tensor,
    min_images: int,
    label_folds: Tensor | None,
    shared: Sequence[int],
) -> Tensor:
    """Do the work of `deal_folds`. Each of `rows` has its label in `first`, and may recur."""
    groups, folds = all_groups[rows], torch.full((len(lots),), FOLDS)
    everywhere = all_groups[list(shared)]
    folds[everywhere] = (FOLDS * lots[everywhere]).long()
    rarest = first.bincount().argsort(stable=True)
    if label_folds is not None:
        rarest = rarest[label_folds[rarest].argsort(stable=True)]
        rarest = rarest[label_folds[rarest] > 0]
    for label in rarest.tolist():  # A group goes by its rarest label.
        sizes = groups[first == label].bincount(minlength=len(lots))
        own = sizes.nonzero()[:, 0]
        if len(own := own[folds[own] == FOLDS]):
            own = own[lots[own].argsort(stable=True)]
            # Or the few images of every site would go to the same folds.
            offset = float(lots[own[0]]) * 2**20 % 1
            if label_folds is None:
                placed = folds.bincount(sizes, minlength=FOLDS + 1)[:FOLDS]
                folds[own] = _cut(sizes[own], placed, offset, min_images)
            else:
                folds[own] = _runs(len(own), int(label_folds[label]), offset)
    return folds[all_groups]


def _cut(sizes: Tensor, placed: Tensor, offset: float, min_images: int) -> Tensor:
    """Cut a row of groups into even runs. So a group's fold hardly depends on the other groups.

    The runs go first to the folds where the label has images already, or those would be withheld.
    """
    for parts in range(FOLDS, 0, -1):
        runs = _runs(len(sizes), parts, offset)
        order = torch.arange(FOLDS).roll(-int(offset * (FOLDS - parts + 1)))
        folds = order[placed[order].argsort(descending=True, stable=True)][:parts].msort()[runs]
        if (folds.bincount(sizes, minlength=FOLDS) + placed)[folds].min() >= min_images:
            break
    return folds


def _runs(groups: int, parts: int, offset: float) -> Tensor:
    return ((torch.arange(groups).double() + offset) * parts / groups).long()


def fewer_folds(label_folds: Tensor, cells: Tensor, least: int) -> Tensor:
    """Take folds from each label that has some images in one, but fewer than `least`.

    `cells` counts the images of all sites by fold and label, shape (FOLDS, classes).
    """
    too_small = ((cells > 0) & (cells < least)).any(dim=0)
    return label_folds.where(~too_small, (label_folds - 1).minimum(cells.sum(dim=0) // least))


def in_large_cell(cells: Tensor, least: int) -> Tensor:
    """Mark the values, shape (images,), that occur at least `least` times."""
    return cells.bincount()[cells] >= least
