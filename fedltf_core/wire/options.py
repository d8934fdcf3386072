"""What a strategy says to one site alone: a type for each task that takes options."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class TaskOptions(BaseModel):
    """Base of the options. `kind` tells them apart on the wire."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class PrepareOptions(TaskOptions):
    """`server_device` is a kind of device, such as cuda."""

    kind: Literal["prepare"] = "prepare"
    server_device: str


class CloseOptions(TaskOptions):
    """`trained_on` counts the labelled images of the whole federation."""

    kind: Literal["close"] = "close"
    trained_on: int


class ProbeOptions(TaskOptions):
    """The probe trains on (features - centre) / scale; without a centre, on the features."""

    kind: Literal["probe"] = "probe"
    centre: list[float] | None = None
    scale: float = 1.0


class CrossValidationOptions(TaskOptions):
    """The ridge strengths to try, and the weight of the site's sums in the fit (0 if none)."""

    kind: Literal["cross_validation"] = "cross_validation"
    strengths: list[float]
    weight: float


class LeaveOneOutOptions(TaskOptions):
    """Where a site finds the leverages that turn the probe's scores into held-out ones.

    Attributes:
        validated_in: The round that last cross-validated the strengths.
        strength_index: Which of them it chose.
        mean_leverage: For a site that missed that round.
    """

    kind: Literal["leave_one_out"] = "leave_one_out"
    validated_in: int
    strength_index: int
    mean_leverage: float


class FedCorrOptions(TaskOptions):
    """`noise_estimate` is the site's share of wrong labels, as the last pass estimated it."""

    kind: Literal["fedcorr"] = "fedcorr"
    noise_estimate: float


class FedNoRoOptions(TaskOptions):
    """`noisy` says whether the server took the site for one with wrong labels."""

    kind: Literal["fednoro"] = "fednoro"
    noisy: bool


AnyOptions = Annotated[
    PrepareOptions
    | CloseOptions
    | ProbeOptions
    | CrossValidationOptions
    | LeaveOneOutOptions
    | FedCorrOptions
    | FedNoRoOptions,
    Field(discriminator="kind"),
]
