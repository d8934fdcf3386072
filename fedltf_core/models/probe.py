"""What travels while the noise is learnt: the ridge probe, and what is known of the noise."""

import torch
from torch import Tensor, nn


class NoiseAwareProbe(nn.Module):
    """A linear layer that scores given labels, and the means to turn its scores into class logits.

    The logits are `logit_scale * layer(features) @ correction`. Checkpoints hold the buffers by
    position, so their order must stay.

    Attributes:
        transition_matrix: The federation's T[class, label], shape (classes, classes).
        correction: T's damped inverse, shape (classes, classes). A balanced probe has no T, and
            this centres its scores.
        label_counts: Of the images that the probe was fitted to, shape (classes,).
        predicted_counts: How many of those it takes for each class, shape (classes,).
        logit_scale: An inverse temperature, shape ().
    """

    transition_matrix: Tensor
    correction: Tensor
    label_counts: Tensor
    predicted_counts: Tensor
    logit_scale: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.layer = nn.Linear(features, classes)
        for name in ("transition_matrix", "correction"):
            self.register_buffer(name, torch.eye(classes))
        for name in ("label_counts", "predicted_counts"):
            self.register_buffer(name, torch.zeros(classes))
        self.register_buffer("logit_scale", torch.ones(()))

    @torch.no_grad()
    def write_head(self, head: nn.Linear) -> None:
        """Fold it all into a network's last layer, which then gives the class logits."""
        transform = self.logit_scale * self.correction.T
        head.weight.copy_(transform @ self.layer.weight)
        head.bias.copy_(transform @ self.layer.bias)
