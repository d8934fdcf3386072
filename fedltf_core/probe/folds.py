"""Deal a site's groups into folds that are even in each class.

The folds follow from a hash of each group, and never from the run's seed. Otherwise a new seed
would give new sums over the same images, and their differences would give single images away.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from fedltf_core.probe.labels import SiteLabels
from fedltf_core.seeds import derive_seed

FOLDS = 5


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
