"""Forward loss correction (Patrini et al., 2017, arXiv:1609.03683)."""

from torch import Tensor


def forward_corrected_loss(logits: Tensor, labels: Tensor, transition_matrix: Tensor) -> Tensor:
    """Return -ln Σ_c p_c T[c, y]: the cross-entropy of the label that the noise would give.

    Args:
        logits: For the true class, shape (batch, classes).
        labels: The given labels, shape (batch,).
        transition_matrix: T[class, label], shape (classes, classes).

    Returns:
        One loss per image, shape (batch,).
    """
    joint = logits.log_softmax(dim=1) + transition_matrix.T[labels].log()
    return -joint.logsumexp(dim=1)
