"""How the baselines find wrong labels: by sieves, votes, mixtures and intrinsic dimension.

Logits have shape (images, classes) and features (images, features). Losses, labels and each
result have shape (images,).
"""

import warnings
from collections import Counter

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedltf_core.losses import losses_by_class

_ROWS_AT_ONCE = 1024
_NEIGHBOURS = 20
_LID_ROWS_AT_ONCE = 512
FEWEST_POINTS = 3


@torch.no_grad()
def cores_sieve(logits: Tensor, labels: Tensor) -> Tensor:
    """Keep an image whose loss is at most its mean loss over all classes (Cheng et al., 2021)."""
    return cross_entropy(logits, labels, reduction="none") <= losses_by_class(logits).mean(dim=1)


def knn_vote_mask(features: Tensor, labels: Tensor, *, neighbours: int, classes: int) -> Tensor:
    """Keep an image if its label wins or ties among the nearest, itself included.

    Each votes with its cosine similarity (Zhu, Dong and Liu, 2022).
    """
    directions, kept = normalize(features, dim=1), []
    for rows in torch.arange(len(labels), device=labels.device).split(_ROWS_AT_ONCE):
        nearest = (directions[rows] @ directions.T).topk(min(neighbours, len(labels)))
        votes = nearest.values.new_zeros(len(rows), classes)
        votes.scatter_add_(1, labels[nearest.indices], nearest.values)
        kept.append(votes.gather(1, labels[rows, None])[:, 0] >= votes.amax(dim=1))
    return torch.cat(kept)


def relabelled(logits: Tensor, labels: Tensor, *, above: float) -> Tensor:
    """Replace a label by the prediction wherever that has a probability over `above`."""
    confidence, predicted = logits.softmax(dim=1).max(dim=1)
    return torch.where(confidence > above, predicted, labels)


def gmm_upper_component(values: ArrayLike, seed: int, starts: int = 1) -> NDArray[np.bool_]:
    """Mark the rows in the component whose mean has the larger sum; none if all are alike.

    The covariance is diagonal, since FedNoRo has few sites for its number of classes.

    `values` has shape (rows,) or (rows, columns). Of several random starts, the commonest answer
    wins.
    """
    rows = np.asarray(values, np.float64)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if len(np.unique(rows, axis=0)) < 2:
        return np.zeros(len(rows), bool)
    # Late, because a deployed site starts a process for every message.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    answers: Counter[bytes] = Counter()
    for start in range(starts):
        mixture = GaussianMixture(2, covariance_type="diag", random_state=(seed + start) % 2**32)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            components = mixture.fit_predict(rows)
        upper = components == mixture.means_.sum(axis=1).argmax()
        answers[(upper & ~upper.all()).tobytes()] += 1
    return np.frombuffer(answers.most_common(1)[0][0], bool)


def lid_from_distances(distances: Tensor) -> Tensor:
    """Estimate the local intrinsic dimension (Levina and Bickel, 2004), shape (points,).

    Wrong labels scatter predictions, which raises it.

    `distances` are to each point's neighbours, ascending, shape (points, neighbours). Where they
    are all equal, the estimate is 0.
    """
    logs = (distances + 1e-12).log()
    mean = (logs - logs[:, -1:]).mean(dim=1)
    return torch.where(mean < -1e-9, -1 / mean, 0)


def mean_lid(points: Tensor) -> float:
    """Average the estimate over points of shape (points, width), from 20 neighbours each."""
    points, neighbours = points.cpu().double(), min(_NEIGHBOURS, len(points) - 1)
    estimates = []
    for chunk in points.split(_LID_ROWS_AT_ONCE):
        # The faster way through a matrix product loses the small distances.
        distances = torch.cdist(chunk, points, compute_mode="donot_use_mm_for_euclid_dist")
        estimates.append(
            lid_from_distances(distances.topk(neighbours + 1, largest=False).values[:, 1:])
        )
    return torch.cat(estimates).mean().item()
