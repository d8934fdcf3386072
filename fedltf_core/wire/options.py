"""What a strategy says to one site alone: a type for each task that takes options."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class TaskOptions(BaseModel):
    """Base of the options. `kind` tells them apart on the wire."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Comparison(BaseModel):
    """The accuracies of a site's own fit and of the shared model, in percent of `images`."""

    images: int
    groups: float  # How many independent images those are worth.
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
        comparison: The site's two scores, if the server had test images of that site.
    """

    kind: Literal["close"] = "close"
    trained_on: int
    comparison: Comparison | None = None


class HoldoutOptions(TaskOptions):
    """With `by_cell`, the site also reports counts in which each of its classes weighs the same."""

    kind: Literal["holdout"] = "holdout"
    by_cell: bool


class AloneOptions(TaskOptions):
    """With `send_layer`, the fitted layer is reported. Only a simulated site does that."""

    kind: Literal["alone"] = "alone"
    send_layer: bool


class AgreementOptions(TaskOptions):
    """How to score the model against the labels that it was trained on.

    Attributes:
        share: Of the site's labelled images, to be sampled.
        out_of_fold: Take the probe's predictions from out of fold, and not the fitted ones.
    """

    kind: Literal["agreement"] = "agreement"
    share: Annotated[float, Field(gt=0, le=1)]
    out_of_fold: bool


class ProbeOptions(TaskOptions):
    """The probe trains on (features - centre) / scale; without a centre, on the features."""

    kind: Literal["probe"] = "probe"
    centre: list[float] | None = None
    scale: float = 1.0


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
    | HoldoutOptions
    | AloneOptions
    | AgreementOptions
    | ProbeOptions
    | FedCorrOptions
    | FedNoRoOptions,
    Field(discriminator="kind"),
]
