"""The three stages of FedLTF (Zhan et al., 2024)."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedltf_core.settings.blocks import Count, Fraction, Positive
from fedltf_core.settings.phases.base import (
    AugmentSettings,
    PhaseSettings,
    Run,
    TwoLossSettings,
)


class PretrainSettings(PhaseSettings):
    """Stage 1: self-supervised training of the backbone. `from` names a run to take it from."""

    views = 2
    teaches_backbone_labels = False
    self_supervised = True
    sends = "an encoder's weights and BatchNorm statistics, learnt without labels"
    can_be_replayed = True

    type: Literal["pretrain"]
    hidden_width: Count
    projection_width: Annotated[int, Field(ge=2)]
    target_momentum: Fraction
    reset_target: bool
    augment: AugmentSettings
    source: Path | None = Field(None, alias="from")

    @property
    def epoch_cost(self) -> float:
        return 2.9  # Two views, each through the online network and, mostly, a target.

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        missing = super().requirement(key, name, run) or self.augment.requirement(key, name, run)
        if missing:
            return missing
        objective = run.ssl.type
        if key == "from" and run.sites_bring_data:
            return "images that the server can check, which those of deployed sites are not"
        if key == "reset_target" and objective != "byol":
            return "ssl=byol"
        if key == "target_momentum" and objective in ("simclr", "simsiam"):
            return "an objective with a slow copy of the encoder, such as ssl=byol"
        if key in ("hidden_width", "projection_width") and objective.startswith("moco"):
            return "an objective other than MoCo, whose head has the keys ssl.*"
        return None


class ProbeSettings(PhaseSettings):
    """Stage 2: a linear probe on the frozen backbone's features."""

    views = 0
    teaches_backbone_labels = False
    sends = "the last layer's weights, and the features' mean"
    can_be_replayed = True
    fits_probe = True

    type: Literal["probe"]
    standardise: bool = False


class FinetuneSettings(TwoLossSettings):
    """Stage 3: the whole network learns, with the probe as its teacher.

    `alpha` weighs the loss on the labels, and `beta` the distillation loss.
    """

    can_be_replayed = True

    type: Literal["finetune"]
    temperature: Positive
    rectify: bool = True
    relabel_above: Fraction | None = None

    @property
    def has_teacher(self) -> bool:
        return self.rectify or self.beta > 0 or self.relabel_above is not None

    def conflict(self, name: str, run: Run) -> str | None:
        if conflict := super().conflict(name, run):
            return conflict
        if self.has_teacher and all(phase.self_supervised for phase in run.phases_before(name)):
            return (
                f"{name}.rectify, {name}.beta and {name}.relabel_above need a teacher, and "
                f"{run.method} trains none. Leave them off, or use method=fedltf."
            )
        return None

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if missing := super().requirement(key, name, run):
            return missing
        return f"{name}.beta above 0" if key == "temperature" and self.beta == 0 else None
