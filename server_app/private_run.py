"""A run with `privacy.epsilon`: the usual runner, minus every question whose answer is exact."""

from collections.abc import Mapping

from fedltf_core.storage.model_file import Calibration
from fedltf_core.wire.protocol import TaskResult
from server_app.assessment import Assessment
from server_app.closing import close_sites
from server_app.enrolment import prepare_sites
from server_app.planning.preflight import refuse_too_few_sites, uncounted_sites
from server_app.planning.secure_sums import refuse_too_few_peers
from server_app.records.progress import Progress
from server_app.records.summary import PhaseSummary
from server_app.rounds.round import Outcome, Round
from server_app.runner import Runner
from server_app.strategies.base import PhaseStrategy
from server_app.strategies.private_probe import PrivateProbeStrategy
from server_app.transport.exchange import FrozenInputs
from server_app.transport.query import Answers


class _SkippedPhase(PhaseStrategy):
    """A phase that asks nothing, not even for stage 1's BatchNorm statistics."""

    def plan_rounds(self) -> list[Round]:
        return []


class _PrivateAssessment(Assessment):
    """An assessment by the test set alone. The sites keep their scores to themselves."""

    def _score_at_sites(self, strategy: PhaseStrategy, phase: PhaseSummary) -> None:
        return

    def _calibration(self) -> Calibration:
        return Calibration(self.sites.recorder.summary.even_classes)


class PrivateRunner(Runner):
    """The runner of a private run. Sites tell no count, and only the private probe trains."""

    _assessment_kind = _PrivateAssessment

    def _strategy(self, name: str) -> PhaseStrategy:
        phase = self._settings.phases[name]
        if phase.has_private_form:
            return PrivateProbeStrategy(name, self._federation)
        if phase.self_supervised:
            return _SkippedPhase(name, self._federation)
        return super()._strategy(name)

    def _prepare(self) -> dict[str, TaskResult]:
        return prepare_sites(self._plan, self._queries, counted=False)

    def _enrol(self, prepared: Mapping[str, TaskResult]) -> None:
        for site in self._summary.sites:
            site.reviewed = site.spot_checked = None
        self._federation.sites = sites = uncounted_sites(self._summary.sites)
        refuse_too_few_sites(self._settings, sites)
        if self._sums:
            refuse_too_few_peers(self._settings, sites, self._sums.min_peers)

    def _run_round(
        self, strategy: PhaseStrategy, frozen: FrozenInputs, progress: Progress
    ) -> Outcome:
        outcome = super()._run_round(strategy, frozen, progress)
        self._position.noisy_images = outcome.metrics.get("noisy_images", 0)
        return outcome

    def _close_sites(self, calibration: Calibration) -> Answers:
        trained_on = round(self._position.noisy_images)
        return close_sites(self._assessment.sites, calibration, trained_on, asks_noise=False)
