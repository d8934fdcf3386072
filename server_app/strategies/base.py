"""The Flower Strategy that every phase derives from, stating only how it differs."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from logging import INFO

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from fedltf_core.errors import DivergedError
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.wire.protocol import Order, Report, models_record, order_content
from server_app.rounds.reducers import Average
from server_app.rounds.replies import accepted_reports
from server_app.rounds.round import Outcome, Outputs, Reports, Round
from server_app.rounds.secure import as_report, layout_of
from server_app.rounds.state import PhaseState
from server_app.transport.exchange import FrozenInputs
from server_app.transport.federation import Federation
from server_app.transport.queries import Queries
from server_app.transport.quorum import by_cause, quorum, require_quorum, sites_per_round
from server_app.transport.reply_checks import ArraySpec
from server_app.transport.secure_sums import SecureSums, SumRequest
from server_app.transport.site_registry import Site


class PhaseStrategy(Strategy):
    """Plans a phase's rounds, and says which sites take part in each.

    A subclass gives `plan_rounds`, and may replace `frozen`, `begin`, `eligible_sites`,
    `choose_sites` and `sites_needed`.

    Flower's `server_round` is a place in `rounds`, from 1, and so counts steps that do not train.
    `aggregate_train` needs one reply per message, in the order of the messages, as `run_round`
    gives them. A reply's own word on who sent it is never used. `run_round` calls those two, or
    does the round as one secure sum.

    Attributes:
        state: Whatever is kept here survives a resume.
        average: The reducer of a plain round of federated averaging.
        asked: The sites of the latest round.
        outcome: How that round went.
    """

    classifies = True  # Whether the network's predictions mean anything during this phase.
    needs_labels = True
    continues = False  # Whether it and its sites take on the state of the phase before.
    fits_probe = False  # Whether it leaves the sites holding a frozen encoder's features.
    keeps_held_out_logits = False  # Whether it leaves each site its estimate.

    def __init__(self, name: str, federation: Federation) -> None:
        self.name, self.federation = name, federation
        self.settings = federation.settings.phases[name]
        self.state = PhaseState(name)
        aggregator = federation.settings.aggregator.in_phase(name)
        self.average = Average(aggregator, self.state, federation.folder)
        self.asked: list[Site] = []
        self.outcome = Outcome()
        self._sent: dict[str, ArraySpec] = {}

    @abstractmethod
    def plan_rounds(self) -> list[Round]:
        """List the phase's rounds. The list must be the same after a resume."""

    def frozen(self) -> dict[str, nn.Module]:
        """Name the modules that the task needs as they are when the phase starts."""
        return {}

    def begin(self) -> None:
        """Act once before the first round, when the frozen inputs have been copied."""

    def eligible_sites(self) -> list[Site]:
        """Return the sites that have enough images for this phase."""
        sites = self.federation.sites
        return [site for site in sites if site.can_train(labelled_only=self.needs_labels)]

    def choose_sites(self, step: Round) -> list[Site]:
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
        step, exchange = self.rounds[number - 1], queries.exchange
        heard = itertools.count()  # A secure sum may take several attempts, which count as one.

        def with_progress(replies: Iterable[Message]) -> Iterator[Message]:
            for reply in replies:
                if next(heard) < len(self.asked):
                    advance(1 / len(self.asked))
                yield reply

        if queries.sums:
            arrays, _ = self._train_securely(number, queries.sums, frozen, with_progress)
        else:
            messages = self.configure_train(
                number, step.pack_models(), ConfigRecord(), exchange.grid
            )
            addressed = zip((site.name for site in self.asked), messages, strict=True)
            replies = exchange.replies(addressed, frozen, self.federation.settings.round_timeout)
            arrays, _ = self.aggregate_train(number, with_progress(replies))
        step.load_models(arrays)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Choose the sites, wait until enough are connected, and make an order for each."""
        step, registry = self.rounds[server_round - 1], self.federation.registry
        self.asked = self.choose_sites(step)
        registry.await_sites([site.name for site in self.asked], self.sites_needed(step))
        self._sent = {name: (tuple(array.shape), array.dtype) for name, array in arrays.items()}
        return [
            Message(
                order_content(self._order(step, site, site), arrays),
                registry.node_of(site.name),
                "train",
                group_id=f"{self.name}-{server_round}",
            )
            for site in self.asked
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Check the replies and reduce them as they come. Below quorum, raise RunError."""
        step = self.rounds[server_round - 1]
        self.outcome = outcome = Outcome()

        def reports() -> Iterator[tuple[Site, Report]]:
            yield from accepted_reports(
                step,
                zip(self.asked, replies, strict=True),
                outcome,
                sent=self._sent,
                labelled_only=self.needs_labels,
                half_precision=self.federation.settings.federation.half_precision,
            )
            # Here, so that no reducer draws a result from too few.
            counted, needed = len(outcome.counted), self.sites_needed(step)
            if counted < needed and outcome.diverged and outcome.diverged == list(outcome.left_out):
                who = "Too many sites" if counted else "Every site"
                raise DivergedError(f"{who} failed in {step.title}. {by_cause(outcome.left_out)}")
            require_quorum(counted, needed, outcome.left_out, step.title)

        return self._reduce(step, reports())

    def _train_securely(
        self,
        server_round: int,
        sums: SecureSums,
        frozen: FrozenInputs,
        watch: Callable[[Iterable[Message]], Iterable[Message]],
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Do a round as one secure sum. Sites with too few images for it add zeros."""
        step = self.rounds[server_round - 1]
        self.asked, self.outcome = self.choose_sites(step), Outcome()
        if not self.asked:
            return self._reduce(step, [])
        images = sum(site.images(labelled_only=self.needs_labels) for site in self.asked)
        request = SumRequest(
            layout=layout_of(step, images),
            order=lambda site: self._order(step, site, self.asked[0]),
            models=step.pack_models(),
            frozen=frozen,
            doing=step.title,
            timeout=self.federation.settings.round_timeout,
            images=lambda site: site.images(labelled_only=self.needs_labels),
            message_type="train",
            group=f"{self.name}-{server_round}",
            watch=watch,
        )
        total = as_report(step, sums.add_up(request), self.asked, images, self.outcome)
        return self._reduce(step, [total])

    def _reduce(self, step: Round, reports: Reports) -> tuple[ArrayRecord, MetricRecord]:
        outcome = self.outcome
        models, outcome.statistics = step.reducer(step, reports)
        if step.trains or step.changes_state:
            self.state.add_round(step.number, outcome.counted)
        if step.conclude:
            step.conclude(step, outcome)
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

    def _order(self, step: Round, site: Site, options_of: Site) -> Order:
        """In a secure sum all sites get one site's options, and refuse to unmask otherwise."""
        return self.federation.order(
            step.task,
            site,
            phase=self.name,
            round=step.number,
            state_rounds=self.state.site_rounds.get(site.name, []),
            inherited_state=self.state.inherited.get(site.name),
            place_in_schedule=step.place_in_schedule,
            labelled_only=self.needs_labels,
            options=step.options(options_of) if step.options else None,
        )
