"""Forward loss correction (Patrini et al., 2017, arXiv:1609.03683)."""

from torch import Tensor
from torch.nn.functional import nll_loss


def forward_corrected_loss(
    logits: Tensor, labels: Tensor, transition_matrix: Tensor, reviewed: Tensor | None = None
) -> Tensor:
    """Return -ln Σ_c p_c T[c, y]: the cross-entropy of the label that the noise would give.

    Args:
        logits: For the true class, shape (batch, classes).
        labels: The given labels, shape (batch,).
        transition_matrix: T[class, label], shape (classes, classes).
        reviewed: Marks the labels that are known to be right, shape (batch,). They get plain CE.

    Returns:
        One loss per image, shape (batch,).
    """
    log_probs = logits.log_softmax(dim=1)
    corrected = -(log_probs + transition_matrix.T[labels].log()).logsumexp(dim=1)
    if reviewed is None:
        return corrected
    return nll_loss(log_probs, labels, reduction="none").where(reviewed, corrected)
