"""The one round loop. It opens a method, runs its phases in order, and closes it."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import ConfigRecord, Message
from pydantic import JsonValue

from fedltf_core.data.checks import class_warnings, per_class
from fedltf_core.errors import ChangedDataError, RunError
from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from fedltf_core.wire.protocol import Models, Report
from fedltf_core.wire.weights import digest, pack, unpack
from server_app.planning.plan import Plan
from server_app.planning.preflight import refuse_too_few_sites
from server_app.records.checkpoints import Checkpoint, Position, Record
from server_app.records.narration import round_line
from server_app.records.progress import Progress
from server_app.records.recorder import RunRecorder
from server_app.records.summary import PhaseSummary
from server_app.rounds.round import Handover, Outcome
from server_app.strategies import STRATEGIES
from server_app.strategies.base import PhaseStrategy
from server_app.transport.exchange import Exchange, FrozenInputs
from server_app.transport.federation import Federation
from server_app.transport.queries import Answers, Query, ask
from server_app.transport.quorum import by_cause, quorum, require_quorum
from server_app.transport.site_registry import Site, SiteRegistry

_FROZEN = "frozen-"


class Runner:
    def __init__(
        self,
        plan: Plan,
        recorder: RunRecorder,
        exchange: Exchange,
        registry: SiteRegistry,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._plan, self._recorder, self._exchange = plan, recorder, exchange
        self._settings, self._summary = plan.settings, recorder.summary
        self._restored = checkpoint.arrays if checkpoint else {}
        if checkpoint:
            record = checkpoint.record
            sites, run_id, self._position = record.sites, record.run_id, record.position
        else:
            sites = [Site(site.name, site.trainable, site.labelled) for site in plan.sites]
            run_id, self._position = (
                f"{recorder.folder.path.name}-{uuid.uuid4().hex[:6]}",
                Position(),
            )
        network = plan.hardware.place(plan.network)
        self._federation = Federation(plan.settings, plan.model, network, sites, registry, run_id)

    def run(self) -> None:
        self._open()
        phases = self._settings.phases.items()
        strategies = [STRATEGIES[phase.type](name, self._federation) for name, phase in phases]
        work = [[step.work for step in strategy.rounds] for strategy in strategies]
        position = self._position
        done = sum(map(sum, work[: position.phase])) + sum(
            [*work, []][position.phase][: position.steps]
        )
        progress = Progress(sum(map(sum, work)), done)
        for strategy in strategies[position.phase :]:
            self._run_phase(strategy, progress)
            position.phase, position.steps = position.phase + 1, 0
            wanted = any(later.continues for later in strategies[position.phase :][:1])
            position.handed = strategy.handover() if wanted else Handover()
            if position.phase == len(strategies):
                self._recorder.warn_of_neglected_classes()
                self._save_checkpoint({}, {})
        self._close()

    def _open(self) -> None:
        """Have every site decode its images, before any round's deadline runs."""
        federation, classes = self._federation, self._plan.model.classes
        query = Query(
            "prepare",
            self._settings.federation.prepare_timeout,
            statistics={"holdings": (3,), "per_class": (len(classes),), "min_images": ()},
            options={"server_device": self._plan.hardware.device.type},
        )
        answers = self._ask(query, federation.sites)
        if changed := {
            n: why for n, why in answers.failures.items() if ChangedDataError.without_names in why
        }:
            raise ChangedDataError(
                f"{by_cause(changed)} Put it back as it was, or start a new run."
            )
        self._require_enough(answers, "preparing its data")
        if not self._restored:
            self._enrol(answers.reports)
            if reused := self._plan.reused:
                unpack(reused.backbone, federation.network.backbone)
                self._recorder.add_reused(reused, federation.network)
                self._position.phase, self._position.lines = 1, len(reused.lines)
            self._save_checkpoint({}, {}, first=True)

    def _enrol(self, reports: dict[str, Report]) -> None:
        """Fix who takes part, and with how many images, for the rest of the run."""
        self._summary.sites = [site for site in self._summary.sites if site.name in reports]
        if self._settings.sites_bring_data:
            for site in self._summary.sites:
                counts = reports[site.name].statistics["holdings"].astype(int).tolist()
                if min(counts) < 0 or sum(counts[1:]) > counts[0]:
                    raise RunError(
                        f"{site.name} reports {counts[0]} images, {counts[1]} unlabelled and "
                        f"{counts[2]} held out, which cannot be. Check its installation."
                    )
                site.images, site.unlabelled, site.held_out = counts
            classes = self._plan.model.classes
            by_site = {
                name: dict(zip(classes, report.statistics["per_class"].tolist(), strict=True))
                for name, report in reports.items()
            }
            for warning in class_warnings(
                by_site, per_class(self._plan.test.labels, classes), real_sites=True
            ):
                self._recorder.warn(warning)
        self._recorder.add_holdings(reports)
        self._federation.sites = sites = [
            Site(
                site.name,
                site.trainable,
                site.labelled,
                reports[site.name].data_digest,
                max(1, int(reports[site.name].statistics["min_images"])),
            )
            for site in self._summary.sites
        ]
        refuse_too_few_sites(self._settings, sites)
        if small := [site.name for site in sites if 0 < site.labelled < site.min_images]:
            self._recorder.warn(
                f"No label of {format_names(small)} is trained on: there are fewer than "
                "federation.min_images, or than the site's own min-images."
            )

    def _run_phase(self, strategy: PhaseStrategy, progress: Progress) -> None:
        recorder, network, position = self._recorder, self._federation.network, self._position
        kept: Models = {}
        strategy.take_over(position.handed)
        if position.steps:
            strategy.restore(position.strategy, self._restored)
            kept = {
                n.removeprefix(_FROZEN): w
                for n, w in self._restored.items()
                if n.startswith(_FROZEN)
            }
        else:
            self._summary.phases.append(PhaseSummary(name=strategy.name))
        self._restored, phase = {}, self._summary.phases[-1]
        frozen = FrozenInputs(
            {name: pack(module) for name, module in strategy.frozen().items()} | kept
        )
        if not position.steps:
            strategy.begin()
        began = time.monotonic() - phase.seconds
        self._exchange.bytes_up, self._exchange.bytes_down = phase.bytes_up, phase.bytes_down

        for step in strategy.rounds[position.steps :]:
            round_began = time.monotonic()
            position.steps += 1
            outcome = self._run_round(strategy, frozen, progress)
            if step.trains:
                phase.rounds, position.lines = phase.rounds + 1, position.lines + 1
                classifier = network if strategy.classifies else None
                recorder.add_round(phase, outcome, round_began, classifier)
            phase.bytes_up, phase.bytes_down = self._exchange.bytes_up, self._exchange.bytes_down
            phase.seconds = round(time.monotonic() - began, 2)
            recorder.save()
            self._checkpoint_round(strategy, frozen)
            if step.trains:
                progress.announce(
                    round_line(strategy.title(step), outcome.metrics, phase.test_accuracy)
                )

        recorder.folder.save_phase(strategy.name, network, self._plan.model)
        if strategy.classifies:
            recorder.score(network, phase)
            self._score_holdout(phase)
        else:
            recorder.score_features(network, phase)
        phase.seconds = round(time.monotonic() - began, 2)

    def _run_round(
        self, strategy: PhaseStrategy, frozen: FrozenInputs, progress: Progress
    ) -> Outcome:
        number = self._position.steps
        step, exchange = strategy.rounds[number - 1], self._exchange
        title = strategy.title(step)
        messages = strategy.configure_train(
            number, strategy.arrays(number), ConfigRecord(), exchange.grid
        )

        def counting(replies: Iterable[Message]) -> Iterator[Message]:
            progress.advance(0, title)
            for reply in replies:
                progress.advance(step.work / len(messages), title)
                yield reply

        addressed = zip((site.name for site in strategy.asked), messages, strict=True)
        replies = exchange.replies(addressed, frozen, self._settings.round_timeout)
        arrays, _ = strategy.aggregate_train(number, counting(replies))
        outcome = strategy.outcome
        if outcome.left_out:
            self._recorder.warn(f"Left out of {title}: {by_cause(outcome.left_out)}")
        for warning in outcome.warnings:
            self._recorder.warn(warning)
        self._recorder.add_judgements(outcome.judged_noisy)
        strategy.adopt(number, arrays)
        return outcome

    def _checkpoint_round(self, strategy: PhaseStrategy, frozen: FrozenInputs) -> None:
        # A frozen input is stored only if the network no longer holds it.
        moved_on = {
            _FROZEN + name: frozen.weights[name]
            for name, module in strategy.frozen().items()
            if digest(pack(module)) != frozen.digests[name]
        }
        state, arrays = strategy.snapshot()
        self._save_checkpoint(state, arrays | moved_on)

    def _save_checkpoint(
        self, state: dict[str, JsonValue], arrays: Models, *, first: bool = False
    ) -> None:
        federation = self._federation
        self._position.number += not first
        self._position.strategy = state
        record = Record(
            run_id=federation.run_id,
            model=federation.model,
            sites=federation.sites,
            summary=self._summary,
            position=self._position,
        )
        self._recorder.folder.checkpoints.save(
            Checkpoint(record, {**arrays, "network": pack(federation.network)})
        )

    def _score_holdout(self, phase: PhaseSummary) -> None:
        holding = {site.name for site in self._summary.sites if site.held_out}
        if sites := [site for site in self._federation.sites if site.name in holding]:
            counts = {"agreement": (3, len(self._plan.model.classes))}
            answers = self._ask(Query("holdout", self._settings.round_timeout, True, counts), sites)
            self._require_enough(answers, "scoring its held-out images")
            self._recorder.add_holdout(answers.reports, phase)

    def _close(self) -> None:
        federation = self._federation
        self._recorder.folder.save_result(federation.network, federation.model)
        emit(Event("tick", "Listing suspect labels", 1.0))
        trained_on = sum(site.labelled for site in federation.sites)
        timeout = self._settings.federation.prepare_timeout
        query = Query("close", timeout, True, {"noise_rate": ()}, {"trained_on": trained_on})
        # This is a site's last chance of the model, so even one that is not needed is awaited.
        remaining = [
            site.name for site in federation.sites if site.name not in self._position.closed
        ]
        federation.registry.await_sites(remaining, len(remaining))
        answers = self._ask(query, federation.sites)
        self._recorder.add_noise_rates(answers.reports)
        try:
            self._require_enough(answers, "taking the model and listing its suspects")
        except RunError:
            # The others may now correct their labels, which must not stand in a resume's way.
            self._position.closed += answers.reports
            self._save_checkpoint({}, {})
            raise

    def _ask(self, query: Query, sites: Sequence[Site]) -> Answers:
        closed = self._position.closed
        needed = quorum(self._settings, len(sites)) - len(closed)
        sites = [site for site in sites if site.name not in closed]
        self._federation.registry.await_sites([site.name for site in sites], needed)
        answers = ask(query, sites, self._federation, self._exchange)
        if notes := {name: "; ".join(r.notes) for name, r in answers.reports.items() if r.notes}:
            self._recorder.warn(by_cause(notes))
        return answers

    def _require_enough(self, answers: Answers, doing: str) -> None:
        counted = len(answers.reports) + len(self._position.closed)
        needed = quorum(self._settings, counted + len(answers.failures))
        require_quorum(counted, needed, answers.failures, doing)
        if answers.failures:
            self._recorder.warn(f"Failed in {doing}: {by_cause(answers.failures)}")
