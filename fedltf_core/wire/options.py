"""What a strategy says to one site alone: a type for each task that takes options."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class TaskOptions(BaseModel):
    """Base of the options. `kind` tells them apart on the wire."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Comparison(BaseModel):
    """The accuracies of a site's own fit and of the shared model, in percent of `images`."""

    images: int
    alone: float
    federated: float


class PrepareOptions(TaskOptions):
    """`server_device` is a kind of device, such as cuda."""

    kind: Literal["prepare"] = "prepare"
    server_device: str


class CloseOptions(TaskOptions):
    """What a site needs for its suspects and its report.

    Attributes:
        trained_on: The labelled images of the whole federation.
        comparison: The site's two scores, if the server had a test set to measure them on.
    """

    kind: Literal["close"] = "close"
    trained_on: int
    comparison: Comparison | None = None


class AloneOptions(TaskOptions):
    """With `send_layer`, the fitted layer is reported. Only a simulated site does that."""

    kind: Literal["alone"] = "alone"
    send_layer: bool


class AgreementOptions(TaskOptions):
    """How to score the model against the labels that it was trained on.

    Attributes:
        share: Of the site's labelled images, to be sampled.
        leave_one_out: Take the ridge probe's held-out predictions, and not the fitted ones.
    """

    kind: Literal["agreement"] = "agreement"
    share: Annotated[float, Field(gt=0, le=1)]
    leave_one_out: bool


class ProbeOptions(TaskOptions):
    """The probe trains on (features - centre) / scale; without a centre, on the features."""

    kind: Literal["probe"] = "probe"
    centre: list[float] | None = None
    scale: float = 1.0


class Balance(BaseModel):
    """How a balanced probe weighs a site's images.

    Attributes:
        class_weights: For an image of each label.
        trusted_in: The round in which the sites kept their trust in each label, which is a further
            factor; 0 in the first fit.
    """

    class_weights: list[float]
    trusted_in: int = 0


class RidgeOptions(TaskOptions):
    """How a site weighs its images in the ridge probe.

    Attributes:
        balance: Without it, every label that was not reviewed counts once.
        site_weight: The factor that the server puts on the site's sums.
    """

    balance: Balance | None = None
    site_weight: Annotated[float, Field(gt=0)] = 1.0


class RidgeSumsOptions(RidgeOptions):
    kind: Literal["ridge_sums"] = "ridge_sums"


class CrossValidationOptions(RidgeOptions):
    """The ridge strengths to try, and the weight of the site's sums in the fit (0 if none)."""

    kind: Literal["cross_validation"] = "cross_validation"
    strengths: list[float]
    weight: float


class LeaveOneOutOptions(RidgeOptions):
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
    | AloneOptions
    | AgreementOptions
    | ProbeOptions
    | RidgeSumsOptions
    | CrossValidationOptions
    | LeaveOneOutOptions
    | FedCorrOptions
    | FedNoRoOptions,
    Field(discriminator="kind"),
]
