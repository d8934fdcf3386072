"""Every setting, with its type and range. The defaults are in conf/."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Choice(Block):
    """One option of a Hydra group. `type` is its name in the table that builds it."""

    type: str


class DataSettings(Choice):
    path: Path | None = None
    train_images: Count | None = None
    test_images: Count | None = None


class PartitionSettings(Choice):
    sites: Count
    alpha: Positive | None = None


class NoiseSettings(Choice):
    rate: Fraction = 0.0
    blocks: bool = False


class FederationSettings(Block):
    fraction: Annotated[float, Field(gt=0, le=1)]


class AugmentSettings(Block):
    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    flip: Fraction
    jitter: Fraction
    jitter_strength: Fraction
    hue: Annotated[float, Field(ge=0, le=0.5)]
    greyscale: Fraction


class PhaseSettings(Choice):
    """What every phase has: its length, and how a site optimises."""

    rounds: Annotated[int, Field(ge=0)]
    local_epochs: Count
    max_batches: Count | None
    batch_size: Annotated[int, Field(ge=2)]  # BatchNorm cannot train on one image.
    optimizer: Literal["sgd", "adam"]
    lr: Positive
    schedule: Literal["constant", "cosine"]
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: NonNegative

    def lr_in_round(self, number: int) -> float:
        """Return the learning rate of a round, counting from 1."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (number - 1) / self.rounds)) / 2


class PretrainSettings(PhaseSettings):
    type: Literal["pretrain"]
    hidden_width: Count
    projection_width: Annotated[int, Field(ge=2)]
    target_momentum: Fraction
    reset_target: bool
    augment: AugmentSettings


class ProbeSettings(PhaseSettings):
    type: Literal["probe"]


class FinetuneSettings(PhaseSettings):
    type: Literal["finetune"]
    alpha: NonNegative
    beta: NonNegative
    temperature: Positive


class SupervisedSettings(PhaseSettings):
    type: Literal["supervised"]


AnyPhase = Annotated[
    PretrainSettings | ProbeSettings | FinetuneSettings | SupervisedSettings,
    Field(discriminator="type"),
]


class Settings(Block):
    """One run, resolved: paths are absolute, and `phases` is in running order."""

    preset: str
    method: str
    seed: Annotated[int, Field(ge=0)]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    precision: Literal["auto", "fp32", "bf16"]
    runtime: Literal["inprocess", "ray"]
    output_dir: Path
    data: DataSettings
    partition: PartitionSettings
    noise: NoiseSettings
    model: Choice
    ssl: Choice
    aggregator: Choice
    federation: FederationSettings
    phases: dict[str, AnyPhase]

    def as_written(self) -> dict[str, Any]:
        """Return the settings keyed as overrides name them, each phase a top-level block."""
        values = self.model_dump(mode="json", exclude_unset=True)
        phases = values.pop("phases")
        return {**values, "phases": list(phases), **phases}
