"""How a label that a person has confirmed or corrected counts beside the others."""

import torch
from torch import Tensor

REVIEWED_WEIGHT = 3.0  # A given label has 1.


def review_weights(reviewed: Tensor) -> Tensor:
    """Return each image's weight, from the mask of the reviewed ones; both have shape (images,)."""
    return torch.where(reviewed, REVIEWED_WEIGHT, 1.0)
