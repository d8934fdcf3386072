"""The losses of SimCLR (Chen et al., 2020) and MoCo (He et al., 2020). Each is one per image."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def simclr_loss(first: Tensor, second: Tensor, *, temperature: float) -> Tensor:
    """Have each view, of shape (batch, width), pick its partner among the batch's other views."""
    views, count = normalize(torch.cat([first, second]), dim=1), len(first)
    similarities = (views @ views.T / temperature).fill_diagonal_(-torch.inf)
    partners = torch.arange(2 * count, device=views.device).roll(count)
    return cross_entropy(similarities, partners, reduction="none").view(2, count).mean(dim=0)


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    """Have each query pick its key from the queue's. Keys and queue are unit rows, and fixed."""
    queries = normalize(queries, dim=1)
    own = (queries * keys.detach()).sum(dim=1, keepdim=True)
    return -(torch.cat([own, queries @ queue.T], dim=1) / temperature).log_softmax(dim=1)[:, 0]
