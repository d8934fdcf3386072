"""The loss of FedNoRo's noisy sites (Wu et al., 2023)."""

from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div


def guided_loss(
    adjusted: Tensor, teacher: Tensor, labels: Tensor, *, weight: float, temperature: float
) -> Tensor:
    """Return weight * KL(teacher || student) + (1 - weight) * CE, one value per image.

    Only the teacher's logits are divided by the temperature. They receive no gradient.
    """
    target = (teacher.detach() / temperature).log_softmax(dim=1)
    terms = kl_div(adjusted.log_softmax(dim=1), target, reduction="none", log_target=True)
    fit = cross_entropy(adjusted, labels, reduction="none")
    return weight * terms.sum(dim=1) + (1 - weight) * fit
