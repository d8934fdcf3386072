"""Knowledge distillation (Hinton et al., 2015, arXiv:1503.02531)."""

from torch import Tensor
from torch.nn.functional import kl_div


def distillation_loss(student: Tensor, teacher: Tensor, *, temperature: float) -> Tensor:
    """Return T² * KL(teacher || student), both softened by the temperature T.

    Args:
        student: Logits, shape (batch, classes).
        teacher: Logits, shape (batch, classes). Receives no gradient.
        temperature: Positive. The factor T² keeps the gradient's size as T changes.

    Returns:
        One loss per image, shape (batch,).
    """
    softened = [(logits / temperature).log_softmax(dim=1) for logits in (student, teacher.detach())]
    terms = kl_div(softened[0], softened[1], reduction="none", log_target=True)
    return temperature**2 * terms.sum(dim=1)
