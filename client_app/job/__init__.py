"""What a task is handed: its order, the site's data and models, and the means to train."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from client_app.job.models import FrozenModels, ReceivedModels
from client_app.job.training_set import TrainingSet
from client_app.site.data import SiteData, feature_cache, site_data
from client_app.site.folder import SiteStore
from client_app.site.node import Node, min_images
from fedltf_core.hardware import choose_hardware
from fedltf_core.probe.findings import FindingsSite
from fedltf_core.probe.labels import FOLDS, deal_folds, group_lots
from fedltf_core.probe.site import ProbeSite
from fedltf_core.seeds import derive_seed
from fedltf_core.settings.phases import Phase, PhaseSettings
from fedltf_core.settings.phases.base import AugmentedSettings
from fedltf_core.settings.policy import NO_POLICY
from fedltf_core.training.lanes import lane_number
from fedltf_core.training.learner import Draw, Inputs, Learner, Rows, augmentation_draws
from fedltf_core.training.loop import RowLearner, TrainingStep, train_locally
from fedltf_core.wire.protocol import Models, Order, TaskOptions, TaskResult
from fedltf_core.wire.weights import Bf16DeltaCodec, Weights, pack, unpack

PhaseT = TypeVar("PhaseT", bound=Phase)
OptionsT = TypeVar("OptionsT", bound=TaskOptions)
LearnerT = TypeVar("LearnerT", bound=Learner)


class KeptBuffers:
    """Holds a training step for each lane, and one round's global weights."""

    def __init__(self) -> None:
        self._phase: Hashable = None
        self._round: Hashable = None
        self._steps: dict[int, tuple[Hashable, TrainingStep]] = {}
        self._uploaded: dict[str, dict[str, Tensor]] = {}

    def serve(self, order: Order) -> None:
        """Free whatever this order cannot use."""
        if self._phase != (phase := (order.run_id, order.phase)):
            self.free()
        if self._round != (this_round := (order.task, order.round)):
            self._uploaded.clear()
        self._phase, self._round = phase, this_round

    def free(self) -> None:
        self._steps.clear()
        self._uploaded.clear()

    def drop_step(self) -> None:
        """Free the caller's step. Other lanes may be in the middle of theirs."""
        self._steps.pop(lane_number(), None)

    def step(self, key: Hashable, build: Callable[[], TrainingStep]) -> TrainingStep:
        """Return the kept step if it was built for this key, and otherwise replace it."""
        lane = lane_number()
        if lane not in self._steps or self._steps[lane][0] != key:
            self.drop_step()  # First, so that the device never holds both.
            self._steps[lane] = key, build()
        return self._steps[lane][1]

    def uploaded(self, name: str, weights: Weights, device: torch.device) -> dict[str, Tensor]:
        """Return the round's weights on the device. All of a round's sites are sent the same."""
        if name not in self._uploaded:  # The copy blocks, so any lane's stream may then read it.
            self._uploaded[name] = {d: torch.from_numpy(a).to(device) for d, a in weights.items()}
        return self._uploaded[name]


@dataclass(frozen=True)
class SiteState:
    """The order names the state to go on from, so a round whose reply was lost leaves no trace."""

    order: Order
    folder: SiteStore
    notes: list[str]

    def load(self) -> Weights | None:
        """Return the state of the site's last round that counted, if it has one."""
        if (last := self.order.last_state) is None:
            return None
        state = self.folder.state(*last)
        if state is None:
            self.notes.append(f"its state of round {last[1]} is gone; it starts afresh")
        return state

    def save(self, state: Weights) -> None:
        """Keep this round's state. Later orders name it only if this round's reply counts."""
        order = self.order
        self.folder.keep_state(order.phase, order.round, state, fallbacks=order.state_rounds)


class Job:
    """One order at one site.

    Attributes:
        node: A deployed site's own config; None in a simulation.
        models: The weights that came with the order.
        kept: The training step and the weights that simulated sites share.
        state: What the site keeps between rounds.
        min_images: The fewest images that a statistic may rest on.
        minimum_met: Where the sites have that many between them, if only their total is read.
        notes: What the server should warn of. They must name no file.
        peers: The number of sites in the run's set, once it is checked; None without secure sums.
        one_at_a_time: Whether no image's features may depend on another image.
    """

    def __init__(
        self,
        order: Order,
        weights: Models,
        frozen_digests: Mapping[str, str],
        node: Node | None,
        folder: SiteStore,
        kept: KeptBuffers,
    ) -> None:
        self.order, self.node, self.folder, self.target = order, node, folder, order.model.target
        device = (node and node.device) or order.settings.device
        self.hardware = choose_hardware(device, order.settings.precision)
        self.notes: list[str] = []
        self.models = ReceivedModels(order.model, weights, self.hardware)
        self.state = SiteState(order, folder, self.notes)
        self.policy = node.policy if node else NO_POLICY
        self.min_images = min_images(order.settings, node)
        self.minimum_met = order.minimum_met if order.settings.privacy.secure_aggregation else None
        self.peers: int | None = None
        self.one_at_a_time = False
        self._frozen_digests = frozen_digests
        self.kept = kept
        self._step: TrainingStep | None = None

    @cached_property
    def data(self) -> SiteData:
        """All the site's images, those held out included."""
        return site_data(self.order, self.node, self.folder)

    @cached_property
    def train_set(self) -> TrainingSet:
        size = self.data.labelled if self.order.labelled_only else self.data.trainable
        return TrainingSet(self.data, size, len(self.order.model.classes), self.hardware)

    @cached_property
    def frozen(self) -> FrozenModels:
        cache = feature_cache(self.order, self.node)
        return FrozenModels(
            self._frozen_digests, self.models, self.folder, self.data, cache, self.one_at_a_time
        )

    @property
    def has_too_few_images(self) -> bool:
        """Whether the site must send nothing that it has trained."""
        return len(self.train_set) < (1 if self.minimum_met else self.min_images)

    def probe_site(self, features: Tensor, *, is_sent: bool = False) -> ProbeSite:
        """Return the site as the probe sees it. A fit whose sums stay here needs no minimum."""
        data, labels = self.data, self.data.probe_labels
        lots, classes = group_lots(labels.groups, data.unit_names), len(self.order.model.classes)
        least, met = (self.min_images, self.minimum_met) if is_sent else (1, None)
        label_folds = torch.tensor(met.label_folds).clamp_max(FOLDS) if met else None
        folds = deal_folds(
            labels,
            lots,
            trained=data.trainable,
            min_images=least,
            label_folds=label_folds,
            shared=data.spanning,
        )
        return ProbeSite(features, labels, folds, data.trainable, classes, least, label_folds)

    def summing_site(self, features: Tensor) -> ProbeSite | FindingsSite:
        """Return what answers the server's probe."""
        data, labels = self.data, self.data.probe_labels
        if self.target.exclusive:
            return self.probe_site(features, is_sent=True)
        by_finding = data.labels_by_question(self.target)
        lots = group_lots(labels.groups, data.unit_names)
        return FindingsSite(
            features, labels, by_finding, lots, data.trainable, self.min_images, data.spanning
        )

    def phase(self, kind: type[PhaseT]) -> PhaseT:
        """Return the settings of the order's phase, which must be of this kind."""
        settings = self.order.settings.phases[self.order.phase]
        assert isinstance(settings, kind)
        return settings

    def options(self, kind: type[OptionsT]) -> OptionsT:
        """Return the order's options, which must be of this kind."""
        if not isinstance(self.order.options, kind):
            raise TypeError(f"the order for {self.order.task} lacks its {kind.__name__}")
        return self.order.options

    def seed(self, purpose: str) -> int:
        """Derive a seed for this purpose, site and round."""
        order = self.order
        return derive_seed(order.settings.seed, purpose, order.site, order.phase, order.round)

    def generator(self, purpose: str) -> torch.Generator:
        """Return a CPU generator, so that draws are the same whichever device trains."""
        return torch.Generator().manual_seed(self.seed(purpose))

    def learner(self, build: Callable[[], LearnerT], sent: str, variant: Hashable = ()) -> LearnerT:
        """Return the phase's learner, with the weights sent under that name in its module.

        `build` is called only if no learner is kept for this task and `variant`. What it builds
        serves other sites too, so it must hold neither the job nor anything of this site's.
        """
        settings, device = self.phase(PhaseSettings), self.hardware.device
        self._step = self.kept.step(
            (self.order.task, self.hardware, variant),
            lambda: TrainingStep(build(), settings, device, self.order.settings.execution.graphs),
        )
        learner = self._step.learner
        unpack(self.kept.uploaded(sent, self.models.weights[sent], device), learner.module)
        return cast(LearnerT, learner)

    def images(self) -> Rows:
        """Return the training set's uint8 images, as one of the `rows` of `fit`."""
        return self.train_set.images(all_needed=not self.phase(PhaseSettings).max_batches)

    def augmentation(self) -> Draw:
        """Return the `draw` of `fit` for the phase's `augment` and `mixup`."""
        settings, channels = self.phase(AugmentedSettings), self.order.model.channels
        return augmentation_draws(settings, channels, self.seed("augmentation"))

    def fit(
        self,
        rows: Mapping[str, Rows],
        constants: Mapping[str, Tensor] | None = None,
        draw: Draw | None = None,
    ) -> dict[str, float]:
        """Train what `learner` returned on these `Inputs`; return its mean `loss` and measures."""
        assert self._step
        # One graph serves all sites only if all have weights. A plain step is faster without.
        has_graphs = bool(self.order.settings.execution.graphs)
        if self.order.labelled_only and (has_graphs or self.train_set.has_reviews):
            rows = {"weights": self.train_set.weights(), **rows}
        number = self.order.place_in_schedule or self.order.round
        means = self._step.train(
            Inputs(len(self.train_set), rows, constants or {}, draw),
            lr=self.phase(PhaseSettings).lr_in_round(number),
            generator=self.generator("batches"),
        )
        self.notes += self._step.notes
        return means

    def train(self, learner: RowLearner, *, cpu_rows: bool = False) -> float:
        """Train a learner that is this site's own, in the loop of `fit`; return the mean loss.

        With `cpu_rows`, it gets its row numbers on the CPU whatever the device.
        """
        settings = self.phase(PhaseSettings)
        if settings.views:  # Images pass through the backbone.
            on_device = not settings.max_batches and self.train_set.keep_on_device()
        else:
            on_device = True  # It trains on features, which are there already.
        if self.order.labelled_only and self.train_set.has_reviews:
            learner.weights = self.train_set.weights()
        return train_locally(
            learner,
            images=len(self.train_set),
            settings=settings,
            round_number=self.order.place_in_schedule or self.order.round,
            generator=self.generator("batches"),
            rows_on=self.hardware.device if on_device and not cpu_rows else None,
        )

    def result(self, modules: Mapping[str, nn.Module], /, **statistics: ArrayLike) -> TaskResult:
        """Make the reply. The names and shapes must be those that the server's Round declares."""
        return TaskResult(
            images=len(self.train_set),
            models={name: self._encode(name, module) for name, module in modules.items()},
            statistics={name: np.asarray(value, np.float64) for name, value in statistics.items()},
            notes=self.notes,
        )

    def _encode(self, name: str, module: nn.Module) -> Weights:
        if self.order.settings.federation.half_precision:
            return Bf16DeltaCodec.of(module, self.models.weights[name]).encode(pack(module))
        return pack(module)
