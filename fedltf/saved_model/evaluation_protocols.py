"""The three ways in which Zhan et al. judge an encoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Protocol:
    """It has the optimiser and the length of FedLTF's `phase`, and sees a `share` of the images."""

    phase: str
    share: float = 1.0


PROTOCOLS = {
    "linear": Protocol("probe"),
    "semi": Protocol("finetune", share=0.1),
    "finetune": Protocol("finetune"),
}
TEACHER_KEYS = ("alpha", "beta", "temperature", "rectify", "relabel_above")  # No protocol has one.
