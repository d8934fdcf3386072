"""SimSiam's loss (Chen and He, 2021)."""

from torch import Tensor
from torch.nn.functional import cosine_similarity


def simsiam_loss(prediction: Tensor, projection: Tensor) -> Tensor:
    """Return one direction's half of the loss per image. The projection receives no gradient."""
    return -cosine_similarity(prediction, projection.detach(), dim=1) / 2
