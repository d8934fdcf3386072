"""Sample selection and relabelling.

Logits have shape (images, classes) and features (images, features). Losses, labels and each result
have shape (images,).
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedltf_core.losses.cores import losses_by_class

_ROWS_AT_ONCE = 1024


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
