"""The Flower Strategy that every phase derives from, stating only how it differs."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from logging import INFO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from pydantic import JsonValue
from torch import nn

from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.wire.codecs import Bf16DeltaCodec
from fedltf_core.wire.protocol import (
    KEPT_ROUNDS,
    Models,
    Order,
    Report,
    Statistics,
    models_record,
    order_content,
    read_models,
)
from fedltf_core.wire.weights import pack, parameter_masks, unpack
from server_app.aggregators import AGGREGATORS
from server_app.aggregators.base import AggregationContext, Aggregator, WeightedMean
from server_app.rounds.round import Handover, Outcome, Round
from server_app.transport.exchange import SPOOL_PREFIX
from server_app.transport.federation import Federation
from server_app.transport.quorum import quorum, require_quorum, sites_per_round
from server_app.transport.reply_checks import Expected, Form, RefusedReply, checked_report
from server_app.transport.site_registry import Site


class PhaseStrategy(Strategy):
    """Samples sites by seed, checks their replies, and combines them as they come.

    `aggregate_train` needs one reply per message, in the order of the messages, as the phase
    runner gives them. A reply's own word on who sent it is never used.
    """

    classifies = True  # Whether the network's predictions mean anything during this phase.
    needs_labels = True
    continues = False  # Whether it and its sites take on the state of the phase before.
    keeps_statistics_by_site = True  # False where they are too large to hold for every site.

    def __init__(self, name: str, federation: Federation) -> None:
        self.name = name
        self.federation = federation
        self.settings = federation.settings.phases[name]
        self.outcome = Outcome()
        self.state: dict[str, JsonValue] = {}  # Whatever is kept here survives a resume.
        self.asked: list[Site] = []
        self._counted_rounds: dict[str, list[int]] = {}
        self._inherited_states: dict[str, tuple[str, int]] = {}
        self._aggregator_memory: Models = {}
        self._sent: dict[str, Form] = {}

    @abstractmethod
    def plan_rounds(self) -> list[Round]:
        """List the phase's rounds."""

    def frozen(self) -> dict[str, nn.Module]:
        """Name the modules that the task needs as they are when the phase starts."""
        return {}

    def images_at(self, site: Site) -> int:
        return site.labelled if self.needs_labels else site.trainable

    def begin(self) -> None:
        """Act once before the first round, when the frozen inputs have been copied."""

    def eligible_sites(self) -> list[Site]:
        return [site for site in self.federation.sites if self.images_at(site) >= site.min_images]

    def choose_sites(self, step: Round) -> list[Site]:
        settings, sites = self.federation.settings, self.eligible_sites()
        count = sites_per_round(settings, len(sites))
        order = numpy_generator(settings.seed, "sampling", self.name, step.number).permutation(
            len(sites)
        )
        return [sites[index] for index in sorted(order[:count])]

    def options(self, step: Round, site: Site) -> dict[str, JsonValue]:
        """Say something to one site alone."""
        return {}

    def weight(self, site: Site, report: Report) -> float:
        return report.images

    def sites_needed(self, step: Round) -> int:
        """Return how many of the sites that were asked must count."""
        if not self.asked:
            return 0
        return quorum(self.federation.settings, len(self.asked), "" if step.query else self.name)

    def combine(
        self, step: Round, reports: Iterable[tuple[Site, Report]]
    ) -> tuple[Models, Statistics]:
        """Combine checked reports. Statistics are always weighted by the sites' images."""
        with self.scratch() as scratch:
            returned = () if step.query else step.models
            models = {name: self._aggregator(step, name, Path(scratch)) for name in returned}
            statistics = WeightedMean()
            for site, report in reports:
                for name, weights in report.models.items():
                    models[name].add(weights, self.weight(site, report))
                statistics.add(report.statistics, report.images)
            return {name: model.result() for name, model in models.items()}, statistics.result()

    def scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix=SPOOL_PREFIX, dir=self.federation.folder)

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        """Take in a round's combined statistics, and return what a person should be warned of."""
        return []

    @cached_property
    def rounds(self) -> list[Round]:
        return self.plan_rounds()

    def training_rounds(
        self,
        task: str,
        models: Mapping[str, nn.Module],
        *,
        epoch_cost: float | None = None,
        metrics: Iterable[str] = ("loss",),
    ) -> list[Round]:
        """Make the phase's `rounds` rounds of one task."""
        assert isinstance(self.settings, PhaseSettings)
        statistics = dict.fromkeys(metrics, ())
        work = (epoch_cost or self.settings.epoch_cost) * self.settings.local_epochs
        return [Round(n + 1, task, models, statistics, work) for n in range(self.settings.rounds)]

    def title(self, step: Round) -> str:
        if not step.trains:
            return f"{self.name} ({step.task})"
        return f"{self.name} round {step.number}/{self.settings.rounds}"

    def take_over(self, handed: Handover) -> None:
        self.state, self._inherited_states = copy.deepcopy(handed.state), handed.site_states

    def handover(self) -> Handover:
        latest = {site: (self.name, rounds[-1]) for site, rounds in self._counted_rounds.items()}
        return Handover(state=self.state, site_states=self._inherited_states | latest)

    def snapshot(self) -> tuple[dict[str, JsonValue], Models]:
        """Return all that the phase needs to go on, apart from the network."""
        arrays = {f"model-{name}": pack(module) for name, module in self._own_modules().items()}
        arrays |= {f"aggregator-{name}": kept for name, kept in self._aggregator_memory.items()}
        return {"own": self.state, "counted": cast(JsonValue, self._counted_rounds)}, arrays

    def restore(self, state: dict[str, Any], arrays: Models) -> None:
        self.state, self._counted_rounds = state["own"], state["counted"]
        for name, module in self._own_modules().items():
            unpack(arrays[f"model-{name}"], module)
        self._aggregator_memory = {
            name.removeprefix("aggregator-"): kept
            for name, kept in arrays.items()
            if name.startswith("aggregator-")
        }

    def arrays(self, server_round: int) -> ArrayRecord:
        modules = self.rounds[server_round - 1].models
        return models_record({name: pack(module) for name, module in modules.items()})

    def adopt(self, server_round: int, arrays: ArrayRecord) -> None:
        for name, weights in read_models(arrays).items():
            unpack(weights, self.rounds[server_round - 1].models[name])

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        step = self.rounds[server_round - 1]
        self.asked = self.choose_sites(step)
        registry = self.federation.registry
        registry.await_sites([site.name for site in self.asked], self.sites_needed(step))
        self._sent = {name: (tuple(array.shape), array.dtype) for name, array in arrays.items()}
        return [
            Message(
                order_content(self._order(step, site), arrays),
                registry.node_of(site.name),
                "train",
                group_id=f"{self.name}-{server_round}",
            )
            for site in self.asked
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        step = self.rounds[server_round - 1]
        self.outcome = outcome = Outcome()
        models, outcome.statistics = self.combine(step, self._accepted(step, replies))
        outcome.warnings += self.review(step, outcome.statistics)
        return models_record(models), MetricRecord(dict(outcome.metrics))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask nothing of the sites: the runner scores the global model."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        log(INFO, "%s: %s", self.name, self.settings)

    def _own_modules(self) -> dict[str, nn.Module]:
        """Name the modules that travel and are not simply part of the network."""
        parts = set(self.federation.network.modules())
        return {n: m for step in self.rounds for n, m in step.models.items() if m not in parts}

    def _aggregator(self, step: Round, model: str, scratch: Path) -> Aggregator:
        settings = self.federation.settings.aggregator.in_phase(self.name)
        if settings.type == "mean":  # It needs no copy of the model.
            return WeightedMean()
        module, memory = step.models[model], self._aggregator_memory.setdefault(model, {})
        (scratch / model).mkdir()
        previous, masks = pack(module), parameter_masks(module)
        return AGGREGATORS[settings.type](
            AggregationContext(settings, previous, masks, step.trains, memory, scratch / model)
        )

    def _order(self, step: Round, site: Site) -> Order:
        return self.federation.order(
            step.task,
            site,
            phase=self.name,
            round=step.number,
            state_rounds=self._counted_rounds.get(site.name, []),
            inherited_state=self._inherited_states.get(site.name),
            place_in_schedule=step.place_in_schedule,
            labelled_only=self.needs_labels,
            options=self.options(step, site),
        )

    def _accepted(self, step: Round, replies: Iterable[Message]) -> Iterator[tuple[Site, Report]]:
        forms = {} if step.query else self._sent
        halved = self.federation.settings.federation.half_precision and not step.query
        halvings = (
            {name: Bf16DeltaCodec.of(each) for name, each in step.models.items()} if halved else {}
        )
        for site, reply in zip(self.asked, replies, strict=True):
            self.outcome.images_asked += self.images_at(site)
            try:
                report = checked_report(
                    reply, Expected(self.images_at(site), forms, step.statistics, halvings)
                )
            except RefusedReply as refusal:
                self.outcome.left_out[site.name] = str(refusal)
                continue
            self.outcome.counted.append(site.name)
            self.outcome.warnings += [f"{site.name}: {note}." for note in report.notes]
            self.outcome.images_counted += report.images
            if self.keeps_statistics_by_site:
                self.outcome.by_site[site.name] = report.statistics
            if step.trains or step.changes_state:
                counted = [*self._counted_rounds.get(site.name, []), step.number]
                self._counted_rounds[site.name] = counted[-KEPT_ROUNDS:]
            yield site, report
        require_quorum(
            len(self.outcome.counted),
            self.sites_needed(step),
            self.outcome.left_out,
            self.title(step),
        )
