"""What the server and the sites say to each other, and how it sits in Flower's records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from fedltf_core.hardware import DeviceKind
from fedltf_core.images.preprocessing import ImageStats
from fedltf_core.models import ModelSpec
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.weights import Weights

Models = dict[str, Weights]
Statistics = dict[str, NDArray[Any]]  # Each is float64.
Shapes = Mapping[str, tuple[int, ...]]  # Of statistics, by name.
HELLO, PROPOSAL = "query.hello", "query.proposal"
# The codes of a site's error replies. The first is Flower's, for an exception in a ClientApp.
TASK_FAILED, DATA_CHANGED, CUDA_FAILED, NEEDS_LESS_MEMORY = 2, 101, 103, 104
REFUSED, AWAITING_APPROVAL, UNKNOWN_REQUEST = 110, 111, 112
KEPT_ROUNDS = 3  # How far back the server can fall, and so how many states a site keeps.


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
    """Options of `prepare`. `server_device` is a kind of device, such as cuda."""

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
    """Options of `holdout`.

    With `by_cell`, the site also reports counts in which each of its classes weighs the same.
    """

    kind: Literal["holdout"] = "holdout"
    by_cell: bool


class AloneOptions(TaskOptions):
    """Options of `alone`.

    With `send_layer`, the fitted layer is reported. Only a simulated site does that.
    """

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
    """What FedCorr tells one site.

    `noise_estimate` is the site's share of wrong labels, as the last pass estimated it.
    """

    kind: Literal["fedcorr"] = "fedcorr"
    noise_estimate: float


class FedNoRoOptions(TaskOptions):
    """What FedNoRo tells one site.

    `noisy` says whether the server took the site for one with wrong labels.
    """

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


class DataSurvey(BaseModel):
    """What a deployed site says of its images.

    `labels` counts each spelling, and has 0 for one with fewer than the site's minimum.
    With `findings`, an image may have several of them.
    """

    images: NonNegativeInt = 0
    labels: dict[str, NonNegativeInt] = {}
    findings: bool = False
    traits: ImageStats = ImageStats(0, False, 0)
    usual_white: NonNegativeInt = 0


class Hello(BaseModel):
    """The first exchange, which says nothing of any images. A deployed site fills in the rest.

    Attributes:
        settings: The run's, as JSON, for the site's policy. Only the same code reads them.
        installed: The site runs its own FedLTF, and not the bundle's.
        key: Its public signing key, in hexadecimal.
    """

    code: str
    version: str = ""
    settings: str = ""
    installed: bool = False
    site: str = ""
    key: Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")] = ""
    problem: str | None = None


class Proposal(BaseModel):
    """A new run as it stands before the sites' data is known, for them to say yes to.

    Attributes:
        keys: Those of the sites' hellos, by site.
        backbones: Those among which the sites' sizes will decide, if they will.
        may_ask: False in a dry run, which troubles no operator.
    """

    code: str
    settings: Settings
    keys: dict[str, Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]]
    backbones: list[str] = []
    may_ask: bool = True


class Consent(BaseModel):
    """A deployed site's answer to a proposal, once its policy or its operator has said yes.

    Attributes:
        holdings: None in a private run, and in one on public data.
        names_groups: Whether its images have groups; told only in a private run.
    """

    memory: NonNegativeInt
    device: DeviceKind
    holdings: DataSurvey | None = None
    names_groups: bool = False


class MinimumMet(BaseModel):
    """Where the sites have enough images between them. It serves only under secure sums.

    Attributes:
        label_folds: For each choice, how many of the probe's folds its images can fill.
        held_out: For each choice, whether enough of it is held out for a score.
        spot_check: Whether enough images are spot-checked, and whether enough of those had a label.
    """

    label_folds: list[NonNegativeInt]
    held_out: list[bool]
    spot_check: tuple[bool, bool]


class Order(BaseModel):
    """One task for one site.

    Attributes:
        round: Counts from 1 within the phase.
        data_digest: The hash of the site's data when the run began.
        state_rounds: The site's latest rounds that counted. It goes on from the last.
        inherited_state: The phase and round of its last state before this phase, if that counts.
        place_in_schedule: The round whose learning rate applies, if that is not `round`.
        labelled_only: The task trains on, and counts, only the images that have a label.
        minimum_met: Without it, each site keeps its minimum of images by itself.
        options: What the strategy has to say to this site alone.
    """

    task: str
    site: str
    settings: Settings
    model: ModelSpec
    run_id: str
    code: str
    data_digest: str | None = None
    phase: str = ""
    round: int = 0
    state_rounds: list[int] = []
    inherited_state: tuple[str, int] | None = None
    place_in_schedule: int | None = None
    labelled_only: bool = False
    minimum_met: MinimumMet | None = None
    options: AnyOptions | None = None

    @property
    def last_state(self) -> tuple[str, int] | None:
        """The phase and round of the state that the site goes on from."""
        return (self.phase, self.state_rounds[-1]) if self.state_rounds else self.inherited_state


@dataclass
class TaskResult:
    """A site's answer: only weights, counts and aggregates.

    Attributes:
        images: How many the task used.
        notes: What the server should warn of. They name no file.
        data_digest: The hash of the site's data; only in the answer to `prepare`.
    """

    images: int
    models: Models = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    data_digest: str = ""


def models_record(models: Mapping[str, Weights]) -> ArrayRecord:
    """Key each flat array as `model/dtype`."""
    return ArrayRecord(
        {
            f"{name}/{dtype}": Array(array)
            for name, weights in models.items()
            for dtype, array in weights.items()
        }
    )


def read_models(record: ArrayRecord) -> Models:
    models: Models = {}
    for key, array in record.items():
        name, _, dtype = key.rpartition("/")
        models.setdefault(name, {})[dtype] = array.numpy()
    return models


def hello_content(hello: Hello) -> RecordDict:
    """Sent both ways. `code` must keep its place, so that any two versions can tell they differ."""
    more = json.dumps(hello.model_dump(exclude={"code"}, exclude_defaults=True))
    return RecordDict({"hello": ConfigRecord({"code": hello.code, "more": more})})


def read_hello(content: RecordDict) -> Hello:
    record = content.config_records["hello"]
    return Hello.model_validate(
        {**json.loads(str(record.get("more", "{}"))), "code": record["code"]}
    )


def order_content(order: Order, models: ArrayRecord | None = None) -> RecordDict:
    header = ConfigRecord({"json": order.model_dump_json()})
    return RecordDict({"order": header, "models": models or ArrayRecord()})


def read_order(content: RecordDict) -> tuple[Order, Models]:
    order = Order.model_validate_json(str(content.config_records["order"]["json"]))
    return order, read_models(content.array_records["models"])


def with_frozen(
    content: RecordDict, digests: Mapping[str, str], attached: ArrayRecord
) -> RecordDict:
    """Name an order's frozen inputs by digest, and attach the weights of those given."""
    return RecordDict(
        {**content, "frozen_digests": ConfigRecord(dict(digests)), "frozen": attached}
    )


def read_frozen_digests(content: RecordDict) -> dict[str, str]:
    digests = content.config_records.get("frozen_digests", ConfigRecord())
    return {name: str(value) for name, value in digests.items()}


def read_frozen(content: RecordDict) -> tuple[dict[str, str], Models]:
    """Return the digests of an order's frozen inputs, and the weights of those attached."""
    attached = content.array_records.get("frozen", ArrayRecord())
    return read_frozen_digests(content), read_models(attached)


def lacking_content(names: list[str]) -> RecordDict:
    """A site's answer when it does not hold a frozen input that the order names."""
    return RecordDict({"lacking": ConfigRecord(dict.fromkeys(names, True))})


def read_lacking(content: RecordDict) -> list[str]:
    return list(content.config_records.get("lacking", ConfigRecord()))


def result_content(result: TaskResult) -> RecordDict:
    statistics = {name: Array(np.asarray(value)) for name, value in result.statistics.items()}
    return RecordDict(
        {
            "report": ConfigRecord(
                {"images": result.images, "notes": result.notes, "data": result.data_digest}
            ),
            "models": models_record(result.models),
            "statistics": ArrayRecord(statistics),
        }
    )


def read_result(content: RecordDict) -> TaskResult:
    """Decode a task's result. Whether it can be trusted is for the server's checks to say."""
    header = content.config_records["report"]
    images, notes = header["images"], header["notes"]
    if not isinstance(images, int) or not isinstance(notes, list):
        raise TypeError("the report's header has the wrong types")
    return TaskResult(
        images=images,
        models=read_models(content.array_records["models"]),
        statistics={name: a.numpy() for name, a in content.array_records["statistics"].items()},
        notes=[str(note) for note in notes],
        data_digest=str(header["data"]),
    )


def array_bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.array_records.values())
