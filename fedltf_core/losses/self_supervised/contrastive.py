"""The contrastive losses of SimCLR (Chen et al., 2020) and MoCo (He et al., 2020)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def simclr_loss(first: Tensor, second: Tensor, *, temperature: float) -> Tensor:
    """Return NT-Xent: each view picks its positive from among the batch's other views.

    Args:
        first, second: The projections of two views of each image, shape (batch, width).
        temperature: Divides the cosine similarities.

    Returns:
        The mean over each image's two views, shape (batch,).
    """
    views, count = normalize(torch.cat([first, second]), dim=1), len(first)
    similarities = (views @ views.T / temperature).fill_diagonal_(-torch.inf)
    positives = torch.arange(2 * count, device=views.device).roll(count)
    return cross_entropy(similarities, positives, reduction="none").view(2, count).mean(dim=0)


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    """Return InfoNCE: each query picks its key from among the queue's negatives.

    Args:
        queries: Shape (batch, width).
        keys: Unit rows of the same shape. Receives no gradient.
        queue: Unit rows, shape (negatives, width).
        temperature: Divides the cosine similarities.

    Returns:
        One loss per image, shape (batch,).
    """
    queries = normalize(queries, dim=1)
    positive = (queries * keys.detach()).sum(dim=1, keepdim=True)
    return -(torch.cat([positive, queries @ queue.T], dim=1) / temperature).log_softmax(dim=1)[:, 0]
