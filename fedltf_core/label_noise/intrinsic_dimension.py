"""Local intrinsic dimension. Wrong labels scatter a network's predictions, which raises it."""

import torch
from torch import Tensor

_NEIGHBOURS = 20
_ROWS_AT_ONCE = 512
FEWEST_POINTS = 3


def dimension_from(distances: Tensor) -> Tensor:
    """Estimate it from each row's ascending distances. It is 0 where they are all equal."""
    logs = (distances + 1e-12).log()
    mean = (logs - logs[:, -1:]).mean(dim=1)
    return torch.where(mean < -1e-9, -1 / mean, 0)


def mean_dimension(points: Tensor) -> float:
    points, neighbours = points.cpu().double(), min(_NEIGHBOURS, len(points) - 1)
    estimates = []
    for some in points.split(_ROWS_AT_ONCE):
        # The faster way through a matrix product loses the small distances.
        distances = torch.cdist(some, points, compute_mode="donot_use_mm_for_euclid_dist")
        estimates.append(
            dimension_from(distances.topk(neighbours + 1, largest=False).values[:, 1:])
        )
    return torch.cat(estimates).mean().item()
