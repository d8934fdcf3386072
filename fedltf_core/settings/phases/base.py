"""What every kind of phase declares about itself, and what those that train by gradient share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, Protocol

from pydantic import Field

from fedltf_core.settings.blocks import Block, Choice, Count, Fraction, NonNegative, Positive
from fedltf_core.settings.groups import (
    AggregatorSettings,
    DataSettings,
    ModelSettings,
    NoiseSettings,
    SslSettings,
)

UNWEIGHTED_AGGREGATORS = ("median", "trimmed_mean", "krum")
STATEFUL_AGGREGATORS = ("momentum", "adam")


class Run(Protocol):
    """What a phase's rules may read of the whole run's `Settings`."""

    method: str
    data: DataSettings
    noise: NoiseSettings
    model: ModelSettings
    ssl: SslSettings
    aggregator: AggregatorSettings

    @property
    def phases(self) -> Mapping[str, Phase]: ...

    @property
    def sites_bring_data(self) -> bool: ...

    def phases_before(self, name: str) -> Sequence[Phase]: ...


class Workload(NamedTuple):
    """What a phase asks of all sites together. It only serves estimates of time.

    Attributes:
        trained: Images trained on, counted at the cost of one FedAvg step each.
        inferred: Images that pass through the backbone without gradients.
        messages: Round trips to a site.
    """

    trained: float
    inferred: float
    messages: float


class Phase(Choice):
    """One kind of phase: its keys, its traits and its rules. Server and sites both read them.

    In each method, `name` is the phase's name in the method's file, and `run` is the whole run.

    Attributes:
        views: Passes through a backbone, with gradients, for each image.
        teaches_backbone_labels: Whether the given labels change the backbone's weights.
        self_supervised: Whether it trains by the run's `ssl` objective, and so has no classifier.
        unfit_aggregators: Those that it cannot use, for the reason in `unfit_because`.
        must_follow: The type of the phase that has to come straight before it, if any.
        has_private_form: Whether it can run under `privacy.epsilon`.
        reads_each_site: What the server must see of each site, if a sum will not do.
        sends: What a site sends in it, in the words that its operator approves.
        can_be_replayed: Whether its training step can be a CUDA graph.
        continues: Whether it and its sites take on the state of the phase before.
        fits_probe: Whether it leaves the sites holding a frozen encoder's features.
        scores_out_of_fold: Whether it leaves each site logits that never saw their own labels.
    """

    views: ClassVar[int] = 1
    teaches_backbone_labels: ClassVar[bool] = True
    self_supervised: ClassVar[bool] = False
    unfit_aggregators: ClassVar[tuple[str, ...]] = ()
    unfit_because: ClassVar[str] = ""
    must_follow: ClassVar[str | None] = None
    has_private_form: ClassVar[bool] = False
    reads_each_site: ClassVar[str] = ""
    sends: ClassVar[str] = "the network's weights, and the mean loss"
    can_be_replayed: ClassVar[bool] = False
    continues: ClassVar[bool] = False
    fits_probe: ClassVar[bool] = False
    scores_out_of_fold: ClassVar[bool] = False

    if TYPE_CHECKING:  # A key of most kinds, and a constant of the others.

        @property
        def rounds(self) -> int: ...

    @property
    def code_name(self) -> str | None:
        """The stem of the plugin's Python file, if the phase runs one."""
        return None

    @property
    def total_epochs(self) -> int:
        """The local epochs of a site that is in every round."""
        return 0

    @property
    def is_cut_short(self) -> bool:
        """Whether an epoch may stop before it has seen every image."""
        return False

    @property
    def backbone_batch_size(self) -> int:
        """The images whose activations are kept at once; 0 if the backbone is not trained."""
        return 0

    def derived_values(self, name: str, run: Run) -> dict[str, object]:
        """Return the phase's values that follow from the rest of a new run, by key."""
        return {}

    def conflict(self, name: str, run: Run) -> str | None:
        """Say why the phase cannot be part of the run, and what to do; None if it can."""
        aggregator = run.aggregator.in_phase(name).type
        if aggregator in self.unfit_aggregators and self.rounds:
            fitting = [n for n, p in run.phases.items() if aggregator not in p.unfit_aggregators]
            limit = f"Set aggregator.phases={','.join(fitting)}, or use" if fitting else "Use"
            return (
                f"aggregator={aggregator} cannot serve the phase {name}: {self.unfit_because}. "
                f"{limit} the mean."
            )
        previous = [phase.type for phase in run.phases_before(name)[-1:]]
        if (first := self.must_follow) and previous != [first]:
            return f"The phase {name} must come straight after one of type {first}. Add that."
        return None

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        """Say what one of the phase's keys needs to have any effect; None if it has one."""
        return None

    def plan_cells(self) -> list[object]:
        """Return its row of the plan: rounds, local epochs, epochs in all, batch, optimiser."""
        raise NotImplementedError

    def oracle_notes(self, name: str, run: Run) -> list[str]:
        """Say what the phase is told that other methods are not, such as the noise rate."""
        return []

    def workload(self, site_images: Sequence[int], test_images: int, fraction: float) -> Workload:
        """Estimate the work, when `fraction` of the sites take part in each round."""
        raise NotImplementedError


class PhaseSettings(Phase):
    """A phase that trains by gradient: its length, and how a site optimises."""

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

    @property
    def total_epochs(self) -> int:
        return self.rounds * self.local_epochs

    @property
    def is_cut_short(self) -> bool:
        return self.max_batches is not None

    @property
    def backbone_batch_size(self) -> int:
        return self.batch_size if self.rounds and self.views else 0

    def lr_in_round(self, number: int) -> float:
        """Return the learning rate of a round, counting from 1."""
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (number - 1) / self.rounds)) / 2

    def ramped(self, number: int, share: float) -> float:
        """Rise from 0 in round 1 to 1 when that share of the rounds is done."""
        return min((number - 1) / (share * self.rounds), 1) if share else 1

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if self.rounds == 0 and key != "rounds":
            return f"{name}.rounds above 0"
        if key == "schedule" and self.rounds == 1:
            return f"{name}.rounds above 1"
        if key == "momentum" and self.optimizer != "sgd":
            return f"{name}.optimizer=sgd"
        return None

    def plan_cells(self) -> list[object]:
        optimiser = f"{self.optimizer} {self.lr:g} {self.schedule}"
        return [self.rounds, self.local_epochs, self.total_epochs, self.batch_size, optimiser]

    def workload(self, site_images: Sequence[int], test_images: int, fraction: float) -> Workload:
        most = (self.max_batches or math.inf) * self.batch_size
        per_epoch = sum(min(images, most) for images in site_images)
        scored = test_images * (self.rounds if self.teaches_backbone_labels else 1)
        return Workload(
            trained=fraction * self.total_epochs * self.epoch_cost * per_epoch,
            inferred=scored + (0 if self.views else sum(site_images)),
            messages=fraction * self.rounds * len(site_images),
        )


class TwoLossSettings(PhaseSettings):
    """A phase whose loss is `alpha` times one term plus `beta` times another."""

    alpha: NonNegative
    beta: NonNegative

    def conflict(self, name: str, run: Run) -> str | None:
        if conflict := super().conflict(name, run):
            return conflict
        if self.alpha == self.beta == 0:
            return (
                f"{name}.alpha=0 and {name}.beta=0 leave no loss. "
                f"Raise one, or skip the phase with {name}.rounds=0."
            )
        return None


class AugmentSettings(Block):
    """The random views of an image. `flip`, `jitter` and `greyscale` are probabilities."""

    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    flip: Fraction
    jitter: Fraction
    jitter_strength: Fraction
    hue: Annotated[float, Field(ge=0, le=0.5)]
    greyscale: Fraction

    @property
    def is_on(self) -> bool:
        return self.min_crop_area < 1 or any((self.flip, self.jitter, self.greyscale))

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        """Do as `Phase.requirement`, for the phase that holds this block as `augment`."""
        if key in ("augment.hue", "augment.greyscale") and run.data.is_grey:
            return "colour images, such as data=cifar10"
        if key in ("augment.hue", "augment.jitter_strength") and self.jitter == 0:
            return f"{name}.augment.jitter above 0"
        return None


class AugmentedSettings(PhaseSettings):
    """A phase that may learn its labels from random views and from blends of two images.

    Attributes:
        mixup: Both parameters of the Beta distribution of the blends; 0 for no blending.
    """

    augment: AugmentSettings = AugmentSettings(
        min_crop_area=1, flip=0, jitter=0, jitter_strength=0, hue=0, greyscale=0
    )
    mixup: NonNegative = 0

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        return super().requirement(key, name, run) or self.augment.requirement(key, name, run)
