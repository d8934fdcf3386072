"""Cross-entropy that gives way where student and teacher disagree."""

from torch import Tensor
from torch.nn.functional import nll_loss


def rectified_cross_entropy(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    """Return exp(-D) * CE + D, where D = KL(student || teacher) (Zhan et al., ACML 2024).

    Gradient flows through both uses of D: the student may discount a label by
    leaving the teacher, but pays D for it.

    Args:
        student: Logits, shape (batch, classes).
        teacher: Logits, shape (batch, classes). Receives no gradient.
        labels: The given labels, shape (batch,).

    Returns:
        One loss per image, shape (batch,).
    """
    log_student = student.log_softmax(dim=1)
    log_teacher = teacher.detach().log_softmax(dim=1)
    divergence = (log_student.exp() * (log_student - log_teacher)).sum(dim=1)
    return (-divergence).exp() * nll_loss(log_student, labels, reduction="none") + divergence
