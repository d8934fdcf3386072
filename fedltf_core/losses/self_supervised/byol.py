"""BYOL's regression loss (Grill et al., 2020)."""

from torch import Tensor
from torch.nn.functional import cosine_similarity


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Measure the squared distance between two directions, from 0 to 4.

    Args:
        prediction: The online network's output for one view, shape (batch, width).
        target: The target network's output for the other view. Receives no gradient.

    Returns:
        One loss per image, shape (batch,).
    """
    return 2 - 2 * cosine_similarity(prediction, target.detach(), dim=1)
