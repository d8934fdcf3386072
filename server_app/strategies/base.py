"""What every phase's strategy derives from, stating only how it differs."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial

from torch import nn

from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.wire.weights import pack, unpack
from server_app.rounds import Average, Outcome, Outputs, PhaseState, Round
from server_app.transport.exchange import FrozenInputs
from server_app.transport.queries import Queries, summed
from server_app.transport.query import Federation, Query
from server_app.transport.reply_checks import quorum, sites_per_round
from server_app.transport.site_registry import Participant


class PhaseStrategy(ABC):
    """Plans a phase's rounds, and says which sites take part in each.

    A subclass gives `plan_rounds`, and may replace `frozen`, `begin`, `eligible_sites`,
    `choose_sites`, `sites_needed` and, for a round of many sums, `run_round`.

    Attributes:
        state: Whatever is kept here survives a resume.
        average: The reducer of a plain round of federated averaging.
        asked: The sites of the latest round.
        outcome: How that round went.
    """

    even_classes: bool | None = False  # Whether its model assumes those; None for "as before".

    def __init__(self, name: str, federation: Federation) -> None:
        self.name, self.federation = name, federation
        self.settings = federation.settings.phases[name]
        self.state = PhaseState(name)
        aggregator = federation.settings.aggregator.in_phase(name)
        self.average = Average(aggregator, self.state, federation.folder)
        self.asked: list[Participant] = []
        self.outcome = Outcome()

    @abstractmethod
    def plan_rounds(self) -> list[Round]:
        """List the phase's rounds. The list must be the same after a resume."""

    def frozen(self) -> dict[str, nn.Module]:
        """Name the modules that the task needs as they are when the phase starts."""
        return {}

    def begin(self) -> None:  # noqa: B027
        """Act once before the first round, when the frozen inputs have been copied."""

    def eligible_sites(self) -> list[Participant]:
        """Return the sites that have enough images for this phase."""
        sites = self.federation.sites
        return [
            site
            for site in sites
            if site.can_train(labelled_only=not self.settings.self_supervised)
        ]

    def choose_sites(self, step: Round) -> list[Participant]:
        """Sample `federation.fraction` of the eligible sites, by the seed and the round."""
        settings, sites = self.federation.settings, self.eligible_sites()
        draws = numpy_generator(settings.seed, "sampling", self.name, step.number)
        chosen = draws.permutation(len(sites))[: sites_per_round(settings, len(sites))]
        return [sites[index] for index in sorted(chosen)]

    def sites_needed(self, step: Round) -> int:
        """Return how many of the sites that were asked must count."""
        if not self.asked:
            return 0
        return quorum(
            self.federation.settings, len(self.asked), "" if step.read_only else self.name
        )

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
        """Make the phase's `rounds` rounds of federated averaging, each reporting `metrics`."""
        settings = self.settings
        assert isinstance(settings, PhaseSettings)
        return [
            Round(
                number=number,
                task=task,
                title=f"{self.name} round {number}/{settings.rounds}",
                models=models,
                outputs=Outputs(dict.fromkeys(metrics, ()), models=self.average.use_of_models),
                reducer=self.average,
                work=(epoch_cost or settings.epoch_cost) * settings.local_epochs,
            )
            for number in range(1, settings.rounds + 1)
        ]

    def run_round(
        self, number: int, queries: Queries, frozen: FrozenInputs, advance: Callable[[float], None]
    ) -> None:
        """Do a round, and leave its `outcome`. `advance` takes each share of it that is done."""
        step = self.rounds[number - 1]
        self.asked = asked = self.choose_sites(step)
        heard = itertools.count()  # A secure sum may take several attempts, which count as one.
        query = Query(
            step.task,
            step.title,
            self.federation.settings.round_timeout,
            step.outputs.statistics,
            by_site=step.outputs.per_site,
            phase=self.name,
            round=step.number,
            labelled_only=not self.settings.self_supervised,
            models={name: pack(module) for name, module in step.models.items()},
            frozen=frozen,
            returned={} if step.read_only else step.models,
            averaged=isinstance(step.reducer, Average),
            options=step.options,
            details=lambda site: {
                "state_rounds": self.state.site_rounds.get(site.name, []),
                "inherited_state": self.state.inherited.get(site.name),
                "place_in_schedule": step.place_in_schedule,
            },
            on_reply=lambda: advance(1 / len(asked)) if next(heard) < len(asked) else None,
        )
        reduce = partial(step.reducer, step) if step.reducer else summed
        answers = queries.add_up(query, asked, needed=self.sites_needed(step), reduce=reduce)
        self.outcome = Outcome(
            counted=answers.counted,
            left_out=answers.failures,
            statistics={k: x for k, x in answers.statistics.items() if k in step.outputs.summed},
            by_site=answers.by_site,
            images_asked=query.images(*asked),
            images_counted=query.images(*(site for site in asked if site.name in answers.counted)),
        )
        if step.trains or step.changes_state:
            self.state.add_round(step.number, answers.counted)
        if step.conclude:
            step.conclude(step, self.outcome)
        for name, weights in answers.models.items():
            if weights:  # A round may go on with no site at all.
                unpack(weights, step.models[name])


class SupervisedStrategy(PhaseStrategy):
    """Federated averaging (McMahan et al., 2017).

    The whole network travels, and the task has the name of the phase's type.
    """

    def metrics(self) -> tuple[str, ...]:
        """Name the numbers that each site reports."""
        return ("loss",)

    def plan_rounds(self) -> list[Round]:
        return self.training_rounds(
            self.settings.type,
            {"network": self.federation.network},
            metrics=self.metrics(),
        )
