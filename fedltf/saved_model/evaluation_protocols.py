"""The three protocols by which Zhan et al. (ACML 2024) evaluate an encoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Protocol:
    """One way to train on an encoder, centrally and on clean labels.

    Attributes:
        phase: The phase of FedLTF whose optimiser and length it takes.
        share: The fraction of the training images that it sees.
    """

    phase: str
    share: float = 1.0


PROTOCOLS = {
    "linear": Protocol("probe"),
    "semi": Protocol("finetune", share=0.1),
    "finetune": Protocol("finetune"),
}
TEACHER_KEYS = ("alpha", "beta", "temperature", "rectify", "relabel_above")  # No protocol has one.
