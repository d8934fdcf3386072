"""Judge the model after each phase, and settle which model is the run's result."""

from dataclasses import dataclass

from fedltf_core.errors import DivergedError
from fedltf_core.metrics import ClassCounts
from fedltf_core.storage.model_file import Calibration, read_model
from server_app.evaluation.regression import find_regression
from server_app.evaluation.release import calibrate
from server_app.evaluation.site_scores import SiteScores
from server_app.evaluation.warnings import class_warnings, regression_warning
from server_app.records.checkpoints import Agreements
from server_app.records.summary import PhaseSummary, Regression
from server_app.strategies.base import PhaseStrategy


@dataclass
class Assessment:
    """`agreements` is the checkpoint's, so that phases still compare after a resume."""

    sites: SiteScores
    agreements: Agreements
    _held_out: ClassCounts | None = None
    _diverged: Regression | None = None

    def after_phase(self, strategy: PhaseStrategy, phase: PhaseSummary) -> None:
        """Score the model that a phase has left."""
        evaluator, federation = self.sites.evaluator, strategy.federation
        if strategy.settings.self_supervised:
            evaluator.score_features(federation.network, phase)
            return
        evaluator.score(federation.network, phase)
        self._score_at_sites(strategy, phase)

    def _score_at_sites(self, strategy: PhaseStrategy, phase: PhaseSummary) -> None:
        federation = strategy.federation
        self._held_out = held_out = self.sites.holdout()
        phase.holdout_agreement = held_out.accuracy if held_out else None
        if strategy.settings.fits_probe and phase.rounds and federation.model.target.exclusive:
            self.sites.fit_alone()
        compared = federation.settings.classifier_phases
        if phase.name not in compared or len(compared) < 2:
            return
        if held_out:
            self.agreements.setdefault("held-out", {})[phase.name] = held_out.counts.tolist()
        if sample := self.sites.training_sample(out_of_fold=strategy.settings.scores_out_of_fold):
            self.agreements.setdefault("training", {})[phase.name] = sample.counts.tolist()

    def after_divergence(self, phase: str, error: DivergedError) -> None:
        """Let the run end with the phase before, if the settings allow. Otherwise raise."""
        settings = self.sites.queries.federation.settings
        phases = settings.classifier_phases
        if phase not in phases[1:]:
            raise error
        before = phases[phases.index(phase) - 1]
        if not (settings.keep_better_phase and phase == phases[-1]):
            raise DivergedError(
                f"{error} The model of {before} is checkpoints/{before}.safetensors in the run's "
                "folder."
            ) from error
        self._diverged = Regression(phase=phase, better_phase=before)

    def conclude(self) -> Calibration:
        """Go back to a clearly better phase if the settings allow, and warn of what is poor."""
        recorder, federation = self.sites.recorder, self.sites.queries.federation
        settings, summary = federation.settings, recorder.summary
        last = "".join(settings.classifier_phases[-1:])
        if regression := self._diverged or find_regression(self.agreements, last):
            if settings.keep_better_phase:
                better, _ = read_model(recorder.folder.phase_model(regression.better_phase))
                federation.network.load_state_dict(better.state_dict())
                regression.handed_over, self._held_out = True, self.sites.holdout()
            summary.regression = regression
            recorder.warn(regression_warning(regression, settings))
        counts = self.sites.evaluator.score_result(federation.network) or self._held_out
        self.sites.spot_check()
        self.sites.note_federated()
        for warning in class_warnings(summary, counts) if counts else ():
            recorder.warn(warning)
        return self._calibration()

    def _calibration(self) -> Calibration:
        return calibrate(self.sites)
