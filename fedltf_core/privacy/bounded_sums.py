"""The private probe's statistics, before their noise.

Each group adds a term of length at most 1 to each, which is the mean of its images' terms. That
holds whatever the arguments are: a term that is not finite is left out. `features` has shape
(images, features). `labels` and `groups`, which numbers each image's group, have shape (images,).
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedltf_core.privacy.releases import CENTRE, SUMS, VOTES

Sums = dict[str, NDArray[np.float64]]

OCTAVES = torch.arange(-16.0, 17.0, dtype=torch.float64)  # Of the features' lengths.
_LONGEST = 1 - 1e-6  # The rest is room for the rounding of a sum.
_SHORTEST = 1e-100  # Far below it, the squares underflow and a length comes out too small.
_ROWS_AT_ONCE = 4096
_FULL_VOTE_MARGIN = 3.0  # In logits.


def shapes(task: str, features: int, classes: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each statistic of a release."""
    products = (features * (features + 1) // 2,)
    by_task: dict[str, dict[str, tuple[int, ...]]] = {
        CENTRE: {"directions": (features,), "lengths": (len(OCTAVES),), "images": ()},
        SUMS: {"products": products, "by_label": (features, classes), "labels": (classes,)},
        VOTES: {"votes": (classes, classes)},
    }
    return by_task[task]


def centre_sums(features: Tensor, groups: Tensor) -> Sums:
    """Sum the features at length 1, and count the groups, also by the log of their length.

    An image is shared between the two octaves beside it, which keeps the histogram's mean exact.
    """
    directions = torch.zeros(features.shape[1], dtype=torch.float64)
    lengths = torch.zeros_like(OCTAVES)
    for some, shares in _chunks(features, _shares(groups)):
        directions += shares @ _at_unit_length(some := some.double())
        octave = some.norm(dim=1, keepdim=True).log2()
        lengths += _LONGEST * shares @ (1 - (octave - OCTAVES).abs()).nan_to_num(0).clamp(0, 1)
    images = np.asarray(float(len(groups.unique())))
    return {"directions": directions.numpy(), "lengths": lengths.numpy(), "images": images}


def ridge_sums(
    features: Tensor, labels: Tensor, groups: Tensor, centre: Tensor, classes: int
) -> Sums:
    """Return ZᵀZ, ZᵀY and the label counts, where Z is the centred features at length 1.

    `centre` has shape (features,). ZᵀZ is packed as `unpacked_products` reads it.
    """
    width = features.shape[1]
    products, by_label = (
        torch.zeros(rows, width, dtype=torch.float64) for rows in (width, classes)
    )
    for some, given, shares in _chunks(features, labels, _shares(groups)):
        unit = _at_unit_length(some.double() - centre.double())
        products.addmm_(unit.T, weighted := shares[:, None] * unit)
        by_label.index_add_(0, given, weighted)
    # Each entry above the diagonal stands for two, so a term's length is that of z squared.
    packed = (math.sqrt(2) * products.triu(1) + products.diag().diag())[_upper(width)]
    return {
        "products": packed.numpy(),
        "by_label": by_label.T.contiguous().numpy(),
        "labels": _LONGEST * labels.bincount(_shares(groups), minlength=classes).double().numpy(),
    }


def unpacked_products(packed: NDArray[np.float64], width: int) -> Tensor:
    """Return ZᵀZ, shape (width, width)."""
    upper = torch.zeros(width, width, dtype=torch.float64)
    upper[_upper(width)] = torch.tensor(packed)
    above = upper.triu(1) / math.sqrt(2)
    return above + above.T + upper.diag().diag()


def vote_sums(
    features: Tensor, labels: Tensor, groups: Tensor, weight: Tensor, bias: Tensor
) -> Sums:
    """Sum the votes by predicted class and label. A vote is a squared margin, up to 1.

    `weight`, shape (classes, features), and `bias`, shape (classes,), give the logits.
    """
    classes, weight = len(bias), weight.double()
    votes = torch.zeros(classes * classes, dtype=torch.float64)
    for image, label, share in zip(features, labels.tolist(), _shares(groups), strict=True):
        # One at a time: in a batch, an image's place could round a tie the other way.
        top, ranked = (weight @ image.double() + bias).topk(2)
        margin = float(top[0] - top[1]) / _FULL_VOTE_MARGIN
        if math.isfinite(margin):
            votes[int(ranked[0]) * classes + label] += _LONGEST * share * min(1.0, margin) ** 2
    return {"votes": votes.view(classes, classes).numpy()}


def _shares(groups: Tensor) -> Tensor:
    return 1 / groups.bincount()[groups].double()


def _chunks(*columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(_ROWS_AT_ONCE) for each in columns), strict=True)


def _at_unit_length(rows: Tensor) -> Tensor:
    lengths = rows.norm(dim=1, keepdim=True)
    usable = lengths.isfinite() & (lengths > _SHORTEST)
    return torch.where(usable, rows / lengths * _LONGEST, 0)


def _upper(width: int) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool).triu()
