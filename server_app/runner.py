"""The one round loop. It opens a method, runs its phases in order, and closes it."""

import time
import uuid
from collections.abc import Mapping

from pydantic import JsonValue
from torch import nn

from fedltf_core.errors import DivergedError, RunError
from fedltf_core.settings.gpu_memory import memory_overrides
from fedltf_core.storage.model_file import Calibration
from fedltf_core.wire.protocol import Models, TaskResult
from fedltf_core.wire.weights import digest, pack, unpack
from server_app.assessment import Assessment
from server_app.enrolment import add_up_counts, close_sites, enrol, prepare_sites
from server_app.evaluation.evaluator import Evaluator
from server_app.evaluation.site_scores import SiteScores
from server_app.planning.plan import AS_GIVEN, Plan
from server_app.planning.reuse import ReusedStage1
from server_app.records.checkpoints import Checkpoint, Position, Record
from server_app.records.narration import round_line
from server_app.records.recorder import Progress, RunRecorder
from server_app.records.summary import PhaseSummary
from server_app.rounds import Handover, Outcome
from server_app.strategies import strategy_for
from server_app.strategies.base import PhaseStrategy
from server_app.transport.exchange import Exchange, FrozenInputs
from server_app.transport.queries import Queries
from server_app.transport.query import Answers, Federation
from server_app.transport.reply_checks import by_cause
from server_app.transport.secure_sums import SecureSums
from server_app.transport.site_registry import Participant, SiteRegistry

_FROZEN = "frozen-"  # How a checkpoint keys a phase's frozen inputs.
_CALIBRATION = "calibration"


class Runner:
    """Runs a plan from its start, or from a checkpoint, and writes one after every exchange."""

    _assessment_kind = Assessment

    def __init__(
        self,
        plan: Plan,
        recorder: RunRecorder,
        evaluator: Evaluator,
        exchange: Exchange,
        registry: SiteRegistry,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._plan, self._recorder, self._evaluator = plan, recorder, evaluator
        self._settings, self._summary, self._exchange = plan.settings, recorder.summary, exchange
        self._restored = checkpoint.arrays if checkpoint else {}
        if checkpoint:
            record = checkpoint.record
            sites, run_id, self._position = record.sites, record.run_id, record.position
        else:
            sites = [Participant(site.name, site.trainable, site.labelled) for site in plan.sites]
            run_id = f"{recorder.folder.path.name}-{uuid.uuid4().hex[:6]}"
            self._position = Position()
        network = plan.hardware.place(plan.network)
        self._federation = Federation(
            plan.settings, plan.model, network, sites, registry, run_id, plan.partition != AS_GIVEN
        )
        self._federation.minimum_met = checkpoint.record.minimum_met if checkpoint else None
        self._sums = None
        if plan.settings.privacy.secure_aggregation:
            self._sums = SecureSums(self._federation, exchange, self._position.signing_keys)
        self._queries = Queries(
            self._federation, exchange, self._position.closed, recorder.warn, self._sums
        )
        site_scores = SiteScores(self._queries, recorder, evaluator)
        self._assessment = self._assessment_kind(site_scores, self._position.agreements)

    @property
    def _keeps_one_backbone(self) -> bool:
        return self._settings.backbone_is_frozen and self._plan.model.pretrained is not None

    @property
    def _phase_of_the_result(self) -> list[str]:
        """Name the phase whose model, a large one, need not be written beside the result."""
        is_last = self._keeps_one_backbone and not self._settings.keep_better_phase
        return self._settings.classifier_phases[-1:] * is_last

    def run(self) -> None:
        """Open the run at the sites, do the phases that are left, and close it."""
        try:
            self._open()
            self._run_phases()
            self._close()
        except RunError as error:
            error.overrides = self._overrides_that_save_memory()
            raise

    def _overrides_that_save_memory(self) -> list[str]:
        """Name the setting that lets the sites go on whose GPUs have just run out of memory."""
        full = [s for s in self._federation.sites if s.name in self._exchange.need_less_memory]
        if not full:
            return []
        name = [*self._settings.phases, ""][self._position.phase]
        labelled_only = bool(name) and not self._settings.phases[name].self_supervised
        images = min(site.images(labelled_only=labelled_only) for site in full)
        return memory_overrides(self._settings, name, images)

    def _strategy(self, name: str) -> PhaseStrategy:
        return strategy_for(name, self._federation)

    def _run_phases(self) -> None:
        position = self._position
        strategies = [self._strategy(name) for name in self._settings.phases]
        work = [[step.work for step in strategy.rounds] for strategy in strategies] + [[]]
        done = sum(map(sum, work[: position.phase])) + sum(work[position.phase][: position.steps])
        progress = Progress(sum(map(sum, work)), done)
        for strategy in strategies[position.phase :]:
            try:
                self._run_phase(strategy, progress)
            except DivergedError as error:
                self._assessment.after_divergence(strategy.name, error)
            position.phase, position.steps = position.phase + 1, 0
            wanted = any(later.settings.continues for later in strategies[position.phase :][:1])
            position.handed = strategy.state.handover() if wanted else Handover()
            if position.phase == len(strategies):
                self._restored = {_CALIBRATION: self._assessment.conclude().arrays()}
                self._save_checkpoint({}, self._restored)

    def _open(self) -> None:
        if self._sums:
            self._sums.open()
        prepared = self._prepare()
        if self._restored:
            return
        self._summary.sites = [site for site in self._summary.sites if site.name in prepared]
        self._enrol(prepared)
        if self._plan.reused:
            self._take_stage1(self._plan.reused)
        self._save_checkpoint({}, {}, first=True)

    def _prepare(self) -> dict[str, TaskResult]:
        return prepare_sites(self._plan, self._queries, counted=True)

    def _enrol(self, prepared: Mapping[str, TaskResult]) -> None:
        self._federation.sites = enrol(prepared, self._plan, self._recorder)
        add_up_counts(self._plan, self._queries, self._recorder)

    def _take_stage1(self, reused: ReusedStage1) -> None:
        recorder, network = self._recorder, self._federation.network
        unpack(reused.backbone, network.backbone)
        self._summary.phases.append(reused.phase)
        self._summary.count_images(reused.phase, 0, 0)
        for line in reused.lines:
            recorder.add_line(line)
        self._evaluator.score_features(network, reused.phase)
        recorder.save()  # Once the model is there, a further run may take the stage from this one.
        recorder.folder.save_phase(reused.phase.name, network, self._plan.model)
        self._position.phase, self._position.lines = 1, len(reused.lines)

    def _run_phase(self, strategy: PhaseStrategy, progress: Progress) -> None:
        network, position, exchange = self._federation.network, self._position, self._exchange
        frozen, phase = self._begin_phase(strategy), self._summary.phases[-1]
        began = time.monotonic() - phase.seconds
        exchange.bytes_up, exchange.bytes_down = phase.bytes_up, phase.bytes_down
        for step in strategy.rounds[position.steps :]:
            round_began = time.monotonic()
            position.steps += 1
            outcome = self._run_round(strategy, frozen, progress)
            if step.trains:
                phase.rounds, position.lines = phase.rounds + 1, position.lines + 1
                losses = {}
                if not strategy.settings.self_supervised:
                    self._evaluator.score(network, phase)
                    losses = self._evaluator.sample_losses(network)
                self._recorder.add_round(phase, outcome, time.monotonic() - round_began, losses)
            phase.bytes_up, phase.bytes_down = exchange.bytes_up, exchange.bytes_down
            phase.seconds = round(time.monotonic() - began, 2)
            self._recorder.save()
            if strategy.asked or step.trains:  # A step that asked no site is quick to repeat.
                self._checkpoint_round(strategy, frozen)
            if step.trains:
                progress.announce(round_line(step.title, outcome.metrics, phase.test_accuracy))
        if strategy.rounds and [strategy.name] != self._phase_of_the_result:
            self._recorder.folder.save_phase(strategy.name, network, self._federation.model)
        self._assessment.after_phase(strategy, phase)
        phase.seconds = round(time.monotonic() - began, 2)

    def _begin_phase(self, strategy: PhaseStrategy) -> FrozenInputs:
        """Start a phase, or take it up where the checkpoint left it. Return its frozen inputs."""
        position, arrays, self._restored = self._position, self._restored, {}
        strategy.state.take_over(position.handed)
        frozen = {name: pack(module) for name, module in strategy.frozen().items()}
        if position.steps:
            strategy.state.restore(position.strategy, arrays, self._extra_modules(strategy))
            frozen |= {
                n.removeprefix(_FROZEN): w for n, w in arrays.items() if n.startswith(_FROZEN)
            }
        else:
            self._summary.phases.append(PhaseSummary(name=strategy.name))
            strategy.begin()
        return FrozenInputs(frozen)

    def _run_round(
        self, strategy: PhaseStrategy, frozen: FrozenInputs, progress: Progress
    ) -> Outcome:
        number = self._position.steps
        step = strategy.rounds[number - 1]

        def advance(share: float) -> None:
            progress.advance(share * step.work, step.title)

        advance(0)
        strategy.run_round(number, self._queries, frozen, advance)
        outcome = strategy.outcome
        if outcome.left_out:
            self._recorder.warn(f"Left out of {step.title}: {by_cause(outcome.left_out)}")
        for warning in outcome.warnings:
            self._recorder.warn(warning)
        for site in self._summary.sites:
            site.judged_noisy = outcome.judged_noisy.get(site.name, site.judged_noisy)
            site.as_new_site = outcome.as_new_site.get(site.name, site.as_new_site)
        if step.trains and strategy.even_classes is not None:
            self._summary.even_classes = strategy.even_classes
        if outcome.site_effect:
            self._summary.site_effect, self._summary.cell_agreement = outcome.site_effect
        return outcome

    def _extra_modules(self, strategy: PhaseStrategy) -> dict[str, nn.Module]:
        """Name the modules that a phase sends and that are not simply part of the network."""
        parts = set(self._federation.network.modules())
        return {n: m for step in strategy.rounds for n, m in step.models.items() if m not in parts}

    def _checkpoint_round(self, strategy: PhaseStrategy, frozen: FrozenInputs) -> None:
        # A frozen input is stored only if the network no longer holds it.
        moved_on = {
            _FROZEN + name: frozen.weights[name]
            for name, module in strategy.frozen().items()
            if digest(pack(module)) != frozen.digests[name]
        }
        state, arrays = strategy.state.snapshot(self._extra_modules(strategy))
        self._save_checkpoint(state, arrays | moved_on)

    def _save_checkpoint(
        self, state: dict[str, JsonValue], arrays: Models, *, first: bool = False
    ) -> None:
        federation = self._federation
        self._position.number += not first
        self._position.strategy = state
        backbone = pack(federation.network.backbone) if self._keeps_one_backbone else None
        record = Record(
            run_id=federation.run_id,
            model=federation.model,
            sites=federation.sites,
            summary=self._summary,
            position=self._position,
            minimum_met=federation.minimum_met,
            backbone=digest(backbone) if backbone else None,
        )
        changing = pack(federation.network.head if backbone else federation.network)
        self._recorder.folder.checkpoints.save(
            Checkpoint(record, {**arrays, "network": changing}, backbone)
        )

    def _close(self) -> None:
        federation, measured = self._federation, self._restored.get(_CALIBRATION, {})
        calibration = Calibration.of(measured)
        self._recorder.folder.save_result(federation.network, federation.model, calibration)
        for phase in self._phase_of_the_result:
            self._recorder.folder.link_phase_to_result(phase)
        answers = self._close_sites(calibration)
        try:
            self._queries.require_quorum(answers)
        except RunError:
            # The others may now correct their labels, which must not stand in a resume's way.
            self._position.closed.extend(answers.counted)
            self._save_checkpoint({}, {_CALIBRATION: measured})
            raise

    def _close_sites(self, calibration: Calibration) -> Answers:
        images = sum(site.labelled for site in self._federation.sites)
        return close_sites(self._assessment.sites, calibration, images, asks_noise=not self._sums)
