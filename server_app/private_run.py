"""A run with `privacy.epsilon`: its probe, and the usual runner without any exact question."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from torch import nn

from fedltf_core.names import format_names
from fedltf_core.privacy.bounded_sums import shapes
from fedltf_core.privacy.probe import PrivateProbe
from fedltf_core.privacy.releases import (
    CENTRE,
    SUMS,
    VOTES,
    noise_length,
    noise_warnings,
    summed_sigmas,
)
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.settings.privacy import Unit
from fedltf_core.storage.model_file import Calibration
from fedltf_core.wire.protocol import ProbeOptions, TaskResult
from server_app.assessment import Assessment
from server_app.enrolment import close_sites, prepare_sites
from server_app.planning.preflight import refuse_too_few_sites, uncounted_sites
from server_app.planning.privacy import refuse_too_few_peers
from server_app.records.recorder import Progress
from server_app.records.summary import PhaseSummary
from server_app.rounds import Outcome, Outputs, Round
from server_app.runner import Runner
from server_app.strategies.base import PhaseStrategy
from server_app.transport.exchange import FrozenInputs
from server_app.transport.query import Answers, Federation

_LIGHT_WORK = 0.02


class PrivateProbeStrategy(PhaseStrategy):
    """The probe under differential privacy: a fixed list of noisy sums.

    Every site is asked for each release, and only the last step counts as a round.
    """

    settings: RidgeSettings

    def __init__(self, name: str, federation: Federation) -> None:
        super().__init__(name, federation)
        self._features, self._classes = federation.network.features, len(federation.model.classes)
        self._privacy = federation.settings.privacy
        self.even_classes = bool(self.settings.balance)
        self._probe = PrivateProbe(self._features, self._classes)

    def plan_rounds(self) -> list[Round]:
        def step(number: int, task: str, conclude: Callable[[Round, Outcome], None]) -> Round:
            return Round(
                number=number,
                task=task,
                title=f"{self.name} ({task})",
                models={},
                outputs=Outputs(summed=shapes(task, self._features, self._classes)),
                work=_LIGHT_WORK,
                conclude=conclude,
                trains=False,
            )

        steps = [
            replace(step(1, CENTRE, self._place_centre), work=1.0),
            replace(
                step(2, SUMS, self._solve),
                options=lambda _: ProbeOptions(centre=self._probe.centre.tolist()),
            ),
        ]
        # The sites need only the head. The probe is among the models so that checkpoints keep it.
        models = {"head": self.federation.network.head, "probe": self._probe}
        if self.settings.learn_noise:
            steps.append(step(3, VOTES, self._learn_noise))
        return [
            *steps[:-1],
            replace(steps[-1], title=f"{self.name} round 1/1", models=models, trains=True),
        ]

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}

    def _place_centre(self, step: Round, outcome: Outcome) -> None:
        self._probe.place_centre(outcome.statistics, self._sigmas(step, outcome))

    def _solve(self, step: Round, outcome: Outcome) -> None:
        sigmas = self._sigmas(step, outcome)
        self.state.values["ridge"] = self._probe.solve(
            outcome.statistics, sigmas, self.settings.ridge
        )
        outcome.warnings += self._warnings(len(outcome.counted))
        self._write_head(outcome)

    def _learn_noise(self, step: Round, outcome: Outcome) -> None:
        self._probe.learn_noise(outcome.statistics, self._sigmas(step, outcome))
        self._write_head(outcome)

    def _write_head(self, outcome: Outcome) -> None:
        probe = self._probe
        probe.write_head(self.federation.network.head, balanced=bool(self.settings.balance))
        outcome.statistics["ridge"] = np.asarray(self.state.values["ridge"])
        outcome.statistics["noisy_images"] = probe.label_counts.sum().numpy()

    def _sigmas(self, step: Round, outcome: Outcome) -> dict[str, float]:
        return summed_sigmas(step.task, self._privacy, len(outcome.counted))

    def _warnings(self, sites: int) -> list[str]:
        """Judge by the released counts, which are all that a deployed run knows."""
        counts, size = self._probe.label_counts, {"sites": sites, "features": self._features}
        unit: Unit = "group" if self.federation.settings.data.names_groups else "image"
        if too_few := noise_warnings(
            self._privacy, count=float(counts.sum()), unit=unit, classes=self._classes, **size
        ):
            unwarned = too_few if self.federation.settings.sites_bring_data else []  # By the plan.
            return [f"By the sites' noisy counts, {each}" for each in unwarned]
        noise, classes = noise_length(self._privacy, **size), self.federation.model.classes
        lost = [name for name, count in zip(classes, counts, strict=True) if count < noise]
        text = (
            f"By the sites' noisy counts, the noise outweighs the images of {format_names(lost)}. "
            "Add images, raise privacy.epsilon, or check that the sites spell the class alike."
        )
        return [text] if lost else []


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
