"""Local intrinsic dimension (LID). Wrong labels scatter predictions, which raises it."""

import torch
from torch import Tensor

_NEIGHBOURS = 20
_ROWS_AT_ONCE = 512
FEWEST_POINTS = 3


def lid_from_distances(distances: Tensor) -> Tensor:
    """Return the maximum-likelihood estimate (Levina and Bickel, 2004), shape (points,).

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
    for chunk in points.split(_ROWS_AT_ONCE):
        # The faster way through a matrix product loses the small distances.
        distances = torch.cdist(chunk, points, compute_mode="donot_use_mm_for_euclid_dist")
        estimates.append(
            lid_from_distances(distances.topk(neighbours + 1, largest=False).values[:, 1:])
        )
    return torch.cat(estimates).mean().item()
