"""What travels while the noise is learnt: the ridge probe, and what is known of the noise."""

import torch
from torch import Tensor, nn


class NoiseAwareProbe(nn.Module):
    """`layer` scores given labels. Times `correction` and `sharpness`, those are class logits.

    Attributes:
        confusion: The federation's.
        label_counts: Of the images that the probe was fitted to.
        predicted: How many of those it takes for each class.
    """

    confusion: Tensor
    correction: Tensor
    sharpness: Tensor
    label_counts: Tensor
    predicted: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.layer = nn.Linear(features, classes)
        for name in ("confusion", "correction"):
            self.register_buffer(name, torch.eye(classes))
        for name in ("label_counts", "predicted"):
            self.register_buffer(name, torch.zeros(classes))
        self.register_buffer("sharpness", torch.ones(()))

    @torch.no_grad()
    def write_head(self, head: nn.Linear) -> None:
        transform = self.sharpness * self.correction.T
        head.weight.copy_(transform @ self.layer.weight)
        head.bias.copy_(transform @ self.layer.bias)
