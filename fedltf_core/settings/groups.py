"""The blocks of a run's settings other than its phases, with their types and ranges."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedltf_core.settings.blocks import (
    Block,
    Choice,
    Count,
    Fraction,
    Names,
    NonNegative,
    Positive,
)

SMALLEST_IMAGE = 8
_GREY_DATA = ("sample", "mnist", "fashion_mnist")
_CLEAN_DATA = (*_GREY_DATA, "cifar10", "cifar100")
# Our names for CIFAR-N's label sets, and the keys in its files.
LABEL_SETS = {
    "cifar10n": {
        "worst": "worse_label",
        "aggregate": "aggre_label",
        **{f"random{number}": f"random_label{number}" for number in (1, 2, 3)},
        "clean": "clean_label",
    },
    "cifar100n": {"noisy": "noisy_label", "clean": "clean_label"},
}
_STREAMS = 32  # PyTorch has no more for one GPU, and hands them out in turn.


def _as_number(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _as_pair(value: object) -> object:
    if isinstance(value, str) and len(value := value.strip("[]() ").split(",")) != 2:
        raise ValueError("Give two numbers with a comma between them")
    return value


def _has_width(window: tuple[float, float]) -> tuple[float, float]:
    if window[1] < 1:
        raise ValueError("Give a centre and a width of at least 1, as in 40,400")
    return window


def _rises(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("Give the value that is black, then the higher one that is white")
    return ends


_Pair = Annotated[tuple[float, float], BeforeValidator(_as_pair)]


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("Give a name that Python knows, such as cp1250 or shift_jis") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def _has_a_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"Give a regular expression ({error})") from None
    if not groups:
        raise ValueError("Put brackets around the part to take, as in (cat|dog)")
    return pattern


def _group_pattern(pattern: str) -> str:
    return pattern if pattern in ("auto", "none") else _has_a_group(pattern)


def _names_splits(pairs: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if not all(re.fullmatch(r".+:(train|val|test)", pair) for pair in pairs or ()):
        raise ValueError("Give each value with train, val or test, as in 1:train,0:test")
    return pairs


def _names_absence(marks: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if not set(marks or ()) <= {"blank", "-1"}:
        raise ValueError("Give blank, -1 or blank,-1")
    return marks


class ColumnSettings(Block):
    """A table's own names for its columns. `label` and `annotator` may list several."""

    path: str | None = None
    label: str | None = None
    site: str | None = None
    group: str | None = None
    split: str | None = None
    verdict: str | None = None
    annotator: str | None = None
    true_label: str | None = None


class ReadingSettings(Block):
    """How files become labelled images. A deployed site has its own, under `data` in site.toml.

    Attributes:
        blank_label: The label that a blank cell stands for.
        separator: What stands between the findings in one cell, beside `|`.
        absent: What means absent in a finding's column, beside 0: `blank`, `-1` or both.
        splits: Pairs such as `1:train`, for a split column with values of its own.
        accepted: The values of the verdict column with which a row keeps its label.
        group_pattern: `auto` looks for groups in the columns and the paths, and `none` does not.
    """

    columns: ColumnSettings = ColumnSettings()
    encoding: Encoding | None = None
    unlabelled: Names = None
    blank_label: str | None = None
    separator: Literal["semicolon", "comma", "plus", "space"] | None = None
    absent: Annotated[Names, AfterValidator(_names_absence)] = None
    splits: Annotated[Names, AfterValidator(_names_splits)] = None
    accepted: Names = None
    exclude: Names = None
    label_pattern: Annotated[str, AfterValidator(_has_a_group)] | None = None
    group_pattern: Annotated[str, AfterValidator(_group_pattern)] = "auto"


class DataSettings(ReadingSettings, Choice):
    """Which images a run reads, and their preprocessing. None is decided from the images."""

    path: Path | None = None
    labels: Path | None = None
    test: Path | None = None
    label_set: str | None = None
    reviews: Path | None = None
    classes: Names = None
    findings: bool | Literal["auto"] = False
    ordered: bool = False
    image_size: Annotated[int, Field(ge=SMALLEST_IMAGE, le=4096)] | None = None
    channels: Annotated[Literal[1, 3] | None, BeforeValidator(_as_number)] = None
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    white_level: Count | None = None
    window: Annotated[_Pair, AfterValidator(_has_width)] | None = None
    float_range: Annotated[_Pair, AfterValidator(_rises)] | None = None
    # Copied from `model.interpolation`; no user sets it.
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    near_duplicates: bool = False
    look_alikes: bool = False
    # No file decides whether or how another is read. No user sets it: a private run does.
    file_by_file: bool = False
    # Every site's images have groups, so ε is for a group. No user sets it: a private run does.
    names_groups: bool = False
    # What the reading leaves unexplained no longer stops it. No user sets it: a stored run does.
    settled: bool = False
    # The images do not decide `float_range`. No user sets it: a saved model does.
    range_is_fixed: bool = False
    train_images: Count | None = None
    test_images: Count | None = None

    @property
    def images_of(self) -> str:
        """Name the data set whose images these are: CIFAR-N only adds labels."""
        return self.type.removesuffix("n") if self.type in LABEL_SETS else self.type

    @property
    def is_grey(self) -> bool:
        """Whether the images are known to be grey before any is read."""
        return self.type in _GREY_DATA

    @property
    def has_clean_labels(self) -> bool:
        """Whether any wrong label is one that `noise` added."""
        return self.type in _CLEAN_DATA

    @property
    def is_user_data(self) -> bool:
        """Whether the images are files on the user's disk, not a data set that we fetch."""
        return self.images_of not in _CLEAN_DATA


class ModelSettings(Choice):
    """The architecture, and the weights that it starts with.

    Attributes:
        source: A model file or a run to go on from.
        name: A pretrained backbone's name on the hub, or its folder.
        input_size: The side in pixels that it resizes images to. None is `data.image_size` if
            that is named, and otherwise the size that it was trained at, up to 224.
        interpolation: The filter that images are resized with. `auto` is that of its processor.
    """

    source: Path | None = Field(None, alias="from")
    name: str | None = None
    input_size: Annotated[int, Field(ge=SMALLEST_IMAGE, le=4096)] | None = None
    interpolation: Literal["auto", "bilinear", "bicubic", "nearest"] = "bilinear"

    @property
    def starts_trained(self) -> bool:
        return bool(self.source or self.name)


class PartitionSettings(Choice):
    """How pooled images are split among sites. `alpha` is the Dirichlet concentration."""

    sites: Count
    alpha: Positive | None = None
    classes_per_site: Count | None = None
    names: tuple[str, ...] | None = None  # Those of the deployed sites; no user sets it.


class NoiseSettings(Choice):
    """Synthetic label noise. With `per_site`, `rate` is the share of sites that are noisy."""

    rate: Fraction = 0.0
    blocks: bool = False
    map: Names = None
    kind: Literal["symmetric", "pairflip"] = "symmetric"
    least: Fraction = 0.5
    most: Fraction = 1.0
    exact: bool = False

    @property
    def nominal_rate(self) -> float:
        """The share of all labels that the rule is applied to. Fewer may end up wrong."""
        return self.rate * (self.least + self.most) / 2 if self.type == "per_site" else self.rate


class SslSettings(Choice):
    """The self-supervised objective of stage 1."""

    temperature: Positive = 1.0
    queue: Count = 4096
    hidden_width: Count | None = None
    key_width: Annotated[int, Field(ge=2)] = 128
    local_share: Fraction = 0.7


class FederationSettings(Block):
    """Which sites take part in a round, and how long they are awaited, in seconds."""

    fraction: Annotated[float, Field(gt=0, le=1)]
    min_sites: Count | None = None
    min_images: Count = 1
    half_precision: bool = False
    round_timeout: Positive | None = None
    join_timeout: Positive = 600
    prepare_timeout: Positive = 21600
    patience: NonNegative | None = None


class PrivacySettings(Block):
    """What a run protects. `epsilon` and `delta` are for each group or image, over the run."""

    secure_aggregation: bool = False
    epsilon: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    delta: Annotated[float, Field(ge=1e-15, le=0.01)] = 1e-5


class ReportSettings(Block):
    draw: bool = True
    tsne_images: Annotated[int, Field(ge=0)] = 2000


class RaySettings(Block):
    """Ray's workers. `cpus` and `gpus` are for each worker; None is decided from the machine."""

    address: str | None = None
    workers: Count | None = None
    cpus: Count | None = None
    gpus: Fraction | None = None


class AggregatorSettings(Choice):
    """How the server combines the sites' weights, in `phases` or else in every phase."""

    phases: Names = None
    lr: Positive = 1.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    faulty: Annotated[int, Field(ge=0)] = 0

    @property
    def fewest_sites(self) -> int:
        return {"median": 3, "trimmed_mean": 3, "krum": 2 * self.faulty + 3}.get(self.type, 1)

    def in_phase(self, phase: str) -> "AggregatorSettings":
        """Return the aggregator of the named phase: this one, or else the mean."""
        return self if phase in (self.phases or [phase]) else AggregatorSettings(type="mean")


class ExecutionSettings(Block):
    """How a GPU is kept busy. These keys change a run's speed, not its method.

    Attributes:
        graphs: Replay the training step as a CUDA graph. `auto` checks it first, and falls back.
        lanes: How many simulated sites train at once.
    """

    graphs: bool | Literal["auto"] = False
    lanes: Annotated[int, Field(ge=1, le=_STREAMS)] = 1

    def warnings_on(self, device_type: str) -> list[str]:
        """Say which of the keys are on, and gain nothing on this kind of device."""
        on = {"graphs": self.graphs, "lanes": self.lanes > 1}
        return [
            f"execution.{key} gains nothing without a CUDA GPU, and this run is on {device_type}."
            for key, is_on in on.items()
            if is_on and device_type != "cuda"
        ]
