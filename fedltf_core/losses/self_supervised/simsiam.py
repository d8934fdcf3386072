"""SimSiam's loss (Chen and He, 2021)."""

from torch import Tensor
from torch.nn.functional import cosine_similarity


def simsiam_loss(prediction: Tensor, projection: Tensor) -> Tensor:
    """Return half the negative cosine similarity: one direction's part of the loss.

    Args:
        prediction: The predictor's output for one view, shape (batch, width).
        projection: The projector's output for the other view. Receives no gradient.

    Returns:
        One loss per image, shape (batch,).
    """
    return -cosine_similarity(prediction, projection.detach(), dim=1) / 2
