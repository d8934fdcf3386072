"""The loss of FedNoRo's noisy sites (Wu et al., 2023)."""

from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div


def fednoro_loss(
    student: Tensor, teacher: Tensor, labels: Tensor, *, weight: float, temperature: float
) -> Tensor:
    """Return weight * KL(teacher || student) + (1 - weight) * CE.

    Args:
        student: Logits after logit adjustment, shape (batch, classes).
        teacher: The global model's plain logits, of the same shape. Receives no gradient.
        labels: The given labels, shape (batch,).
        weight: From 0 to 1.
        temperature: Divides the teacher's logits only.

    Returns:
        One loss per image, shape (batch,).
    """
    target = (teacher.detach() / temperature).log_softmax(dim=1)
    terms = kl_div(student.log_softmax(dim=1), target, reduction="none", log_target=True)
    fit = cross_entropy(student, labels, reduction="none")
    return weight * terms.sum(dim=1) + (1 - weight) * fit
