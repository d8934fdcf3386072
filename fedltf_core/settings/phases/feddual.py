"""The family of FedDual, whose methods train only on the images that a selector keeps."""

from typing import Literal

from fedltf_core.settings.blocks import Count, Fraction, NonNegative
from fedltf_core.settings.phases.base import (
    Phase,
    PhaseSettings,
    Run,
)


class FedDualSettings(PhaseSettings):
    """One phase for the whole family.

    Attributes:
        selector: How images are picked: by CORES² losses, by their neighbours' labels, or not.
        who: The model that picks: the global one, a site's personal one, or each for the other.
        features: Whose features the neighbours are found by: that model's, or a frozen encoder's.
        warmup: The share of the rounds that train on every image.
        ramp: The share of the later epochs over which `beta` rises.
    """

    views = 2
    sends = f"{Phase.sends}, and the share of images kept"

    type: Literal["feddual"]
    selector: Literal["none", "cores", "knn"]
    who: Literal["global", "personal", "mutual"]
    features: Literal["own", "pretrained"]
    warmup: Fraction
    beta: NonNegative
    ramp: Fraction
    neighbours: Count
    pull: NonNegative

    @property
    def epoch_cost(self) -> float:
        return (1 if self.who == "global" else 2) * (1.3 if self.selector == "knn" else 1)

    @property
    def warmup_rounds(self) -> int:
        """At least one if there is a warm-up at all, but never every round."""
        wanted = max(1, round(self.warmup * self.rounds)) if self.warmup else 0
        return max(0, min(wanted, self.rounds - 1))

    def beta_in_epoch(self, number: int) -> float:
        """Count a site's own epochs after the warm-up, from 1."""
        length = self.ramp * (self.rounds - self.warmup_rounds) * self.local_epochs
        return self.beta * (min(number / length, 1) if length else 1)

    def conflict(self, name: str, run: Run) -> str | None:
        if conflict := super().conflict(name, run):
            return conflict
        if self.selector == "none" and self.who != "global":
            return f"{name}.who={self.who} has nothing to do with {name}.selector=none. Choose one."
        if self.features == "own":
            return None
        if self.selector != "knn" or self.who == "personal":
            return (
                f"{name}.features=pretrained picks images by a frozen encoder's neighbours, so it "
                f"needs {name}.selector=knn, and {name}.who=global or mutual."
            )
        if not (run.model.starts_trained or any(each.rounds for each in run.phases_before(name))):
            return (
                f"{name}.features=pretrained has no encoder. Use model=pretrained, or "
                "method=fedknn_pretrain with pretrain.rounds above 0."
            )
        return None

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if missing := super().requirement(key, name, run):
            return missing
        if key in ("beta", "ramp") and self.selector == "knn":
            return f"{name}.selector=cores"
        if key == "neighbours" and self.selector != "knn":
            return f"{name}.selector=knn"
        if key == "pull" and self.who != "mutual":
            return f"{name}.who=mutual"
        return None
