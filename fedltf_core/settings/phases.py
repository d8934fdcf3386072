"""The settings of each kind of phase. A `ramp` is a share of the phase, so it scales with it."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field, StrictBool, StrictInt

from fedltf_core.settings.blocks import Block, Choice, Count, Fraction, NonNegative, Positive

Name = Annotated[str, Field(pattern=r"^\w[\w-]*$")]


class AugmentSettings(Block):
    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    flip: Fraction
    jitter: Fraction
    jitter_strength: Fraction
    hue: Annotated[float, Field(ge=0, le=0.5)]
    greyscale: Fraction


class PhaseSettings(Choice):
    """What every phase that trains by gradient has: its length, and how a site optimises."""

    views: ClassVar[int] = 1  # Passes through a backbone, with gradients, for each image.
    teaches_backbone_labels: ClassVar[bool] = True

    rounds: Annotated[int, Field(ge=0)]
    local_epochs: Count
    max_batches: Count | None
    batch_size: Annotated[int, Field(ge=2)]  # BatchNorm cannot train on one image.
    optimizer: Literal["sgd", "adam"]
    lr: Positive
    schedule: Literal["constant", "cosine"]
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: NonNegative

    @property
    def epoch_cost(self) -> float:
        """Roughly, in epochs of FedAvg. It only serves estimates of time."""
        return self.views or 0.02

    def lr_in_round(self, number: int) -> float:
        """Return the learning rate of a round, counting from 1."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (number - 1) / self.rounds)) / 2

    def ramped(self, number: int, share: float) -> float:
        """Rise from 0 in round 1 to 1 when that share of the rounds is done."""
        return min((number - 1) / (share * self.rounds), 1) if share else 1


class PretrainSettings(PhaseSettings):
    views = 2
    teaches_backbone_labels = False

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


class ProbeSettings(PhaseSettings):
    views = 0
    teaches_backbone_labels = False

    type: Literal["probe"]
    standardise: bool = False


class FinetuneSettings(PhaseSettings):
    type: Literal["finetune"]
    alpha: NonNegative
    beta: NonNegative
    temperature: Positive
    rectify: bool = True
    relabel_above: Fraction | None = None

    @property
    def has_teacher(self) -> bool:
        return self.rectify or self.beta > 0 or self.relabel_above is not None


class RidgeSettings(Choice):
    """The closed-form probe. It has no length and no optimiser."""

    views: ClassVar[int] = 0
    teaches_backbone_labels: ClassVar[bool] = False
    rounds: ClassVar[int] = 1

    type: Literal["ridge"]
    ridge: Annotated[float, Field(ge=1e-3)] | None
    learn_noise: bool
    weigh_sites: bool


class CorrectedSettings(PhaseSettings):
    type: Literal["corrected"]
    alpha: NonNegative
    beta: NonNegative
    dropout: Annotated[float, Field(ge=0, lt=1)]
    freeze_batch_norm: bool


class SupervisedSettings(PhaseSettings):
    type: Literal["supervised"]


class FedProxSettings(PhaseSettings):
    type: Literal["fedprox"]
    mu: NonNegative


class SymmetricSettings(PhaseSettings):
    type: Literal["symmetric_ce"]
    alpha: NonNegative
    beta: NonNegative
    log_zero: Annotated[float, Field(lt=0)]


class CoteachingSettings(PhaseSettings):
    views = 2

    type: Literal["coteaching"]
    forget_rate: Fraction | None
    ramp: Fraction


class FedLsrSettings(PhaseSettings):
    views = 2

    type: Literal["fedlsr"]
    form: Literal["code", "paper"]
    gamma: NonNegative
    entropy_weight: NonNegative
    ramp: Fraction


class MixupSettings(PhaseSettings):
    """FedCorr's last stage, and what the two before it share with it."""

    mixup: NonNegative


class FedCorrPreprocessSettings(MixupSettings):
    type: Literal["fedcorr_preprocess"]
    proximal: NonNegative
    relabel_share: Fraction
    relabel_above: Fraction


class FedCorrFinetuneSettings(MixupSettings):
    type: Literal["fedcorr_finetune"]
    clean_up_to: Fraction
    relabel_above: Fraction


class FedCorrTrainSettings(MixupSettings):
    type: Literal["fedcorr_train"]


class FedNoRoWarmupSettings(PhaseSettings):
    type: Literal["fednoro_warmup"]


class FedNoRoSettings(PhaseSettings):
    type: Literal["fednoro_train"]
    distillation: Fraction
    temperature: Positive
    ramp: Fraction

    def distillation_in_round(self, number: int) -> float:
        return self.distillation * math.exp(-5 * (1 - self.ramped(number, self.ramp)) ** 2)


class FedDualSettings(PhaseSettings):
    views = 2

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


class PluginSettings(PhaseSettings):
    """A phase whose task is a user's file. `digest` pins the file's content for the run."""

    type: Literal["own"]
    code: Name
    digest: str = ""
    reports: tuple[Name, ...] = ()
    options: dict[Name, StrictBool | StrictInt | float | str] = Field(default_factory=dict)


Phase = PhaseSettings | RidgeSettings
AnyPhase = Annotated[
    PretrainSettings
    | ProbeSettings
    | FinetuneSettings
    | RidgeSettings
    | CorrectedSettings
    | SupervisedSettings
    | FedProxSettings
    | SymmetricSettings
    | CoteachingSettings
    | FedLsrSettings
    | FedCorrPreprocessSettings
    | FedCorrFinetuneSettings
    | FedCorrTrainSettings
    | FedNoRoWarmupSettings
    | FedNoRoSettings
    | FedDualSettings
    | PluginSettings,
    Field(discriminator="type"),
]

PHASE_KEYS = {
    get_args(kind.model_fields["type"].annotation)[0]: [
        field.alias or name for name, field in kind.model_fields.items()
    ]
    for kind in get_args(get_args(AnyPhase)[0])
}
