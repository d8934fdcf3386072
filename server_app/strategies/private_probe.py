"""The closed-form probe under differential privacy: a fixed list of noisy sums."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import nn

from fedltf_core.names import format_names
from fedltf_core.privacy.bounded_sums import shapes
from fedltf_core.privacy.probe import PrivateProbe
from fedltf_core.privacy.releases import CENTRE, SUMS, VOTES, summed_sigmas
from fedltf_core.privacy.signal import noise_length, noise_warnings
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.settings.privacy_statement import Unit
from fedltf_core.wire.options import ProbeOptions
from server_app.rounds.round import Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy
from server_app.transport.federation import Federation

_LIGHT_WORK = 0.02


class PrivateProbeStrategy(PhaseStrategy):
    """Every site is asked for each release, and only the last step counts as a round."""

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
