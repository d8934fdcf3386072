"""Forward loss correction (Patrini et al., 2017, arXiv:1609.03683)."""

from torch import Tensor


def forward_corrected_loss(logits: Tensor, labels: Tensor, confusion: Tensor) -> Tensor:
    """Return each image's -ln Σ_c p_c T[c, y]: the forward correction of Patrini et al. (2017)."""
    joint = logits.log_softmax(dim=1) + confusion.T[labels].log()
    return -joint.logsumexp(dim=1)
