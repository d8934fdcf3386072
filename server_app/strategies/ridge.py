"""Stage 2 of fedltf_plus: solve the probe from sums, and learn the noise from its scores."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
from pydantic import BaseModel, JsonValue
from torch import nn

from fedltf_core.label_noise import transition_matrix as confusion
from fedltf_core.label_noise.transition_matrix import SHARPNESSES, Tally
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.names import format_names
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.training.ridge import STRENGTHS, RidgeFit, Sums
from fedltf_core.wire.protocol import Models, Report, Statistics
from server_app.rounds.round import Round
from server_app.strategies.base import PhaseStrategy
from server_app.transport.federation import Federation
from server_app.transport.site_registry import Site

_SUMS, _TRIAL, _TALLY, _OPINION = "ridge_sums", "ridge_trial", "confusion", "opinion"
_WORK = {_SUMS: 1.0, _TRIAL: 0.5}
_WITHHELD_WORTH_A_WARNING = 0.1


class _Known(BaseModel):
    """The strategy's state.

    Attributes:
        weights: By site, for a second fit; empty while all count alike.
        fitted: The sites whose sums are in the fit.
        trial: The round that last tried the strengths, and `strength` the one that it chose.
        leverage: The mean one, for each unit of weight.
    """

    weights: dict[str, float] = {}
    fitted: list[str] = []
    trial: int = 0
    strength: int = 0
    leverage: float = 0


class RidgeStrategy(PhaseStrategy):
    """Every site is asked in every step, and only the last step counts as a round."""

    settings: RidgeSettings
    keeps_statistics_by_site = False

    def __init__(self, name: str, federation: Federation) -> None:
        super().__init__(name, federation)
        self._sizes = federation.network.features, len(federation.model.classes)
        self._strengths = STRENGTHS if self.settings.ridge is None else (self.settings.ridge,)
        with seeded_initialisation(federation.settings.seed, "probe"):
            self._fit, self._probe = RidgeFit(*self._sizes), NoiseAwareProbe(*self._sizes)
        tallies = [_TALLY, _TALLY] if self.settings.learn_noise else []
        self._first_fit = [_SUMS, _TRIAL, *tallies]
        self._second_fit = [_SUMS, _TRIAL] if tallies and self.settings.weigh_sites else []

    def plan_rounds(self) -> list[Round]:
        statistics: dict[str, dict[str, tuple[int, ...]]] = {
            _SUMS: Sums.shapes(*self._sizes),
            _TRIAL: {"agreement": (len(self._strengths),)},
            _TALLY: Tally.shapes(self._sizes[1]) | {"surprises": (len(SHARPNESSES),)},
            _OPINION: {"loss": ()},
        }
        models: dict[str, dict[str, nn.Module]] = {_SUMS: {}, _TRIAL: {"fit": self._fit}}
        tasks = [*self._first_fit, *self._second_fit, _TALLY, _OPINION]
        return [
            Round(
                number,
                task,
                models.get(task, {"probe": self._probe}),
                statistics[task],
                work=_WORK.get(task, 0.02) if number <= len(self._first_fit) else 0.02,
                trains=task == _OPINION,
                query=True,
                changes_state=task == _TRIAL,
            )
            for number, task in enumerate(tasks, start=1)
        ]

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}

    def title(self, step: Round) -> str:
        return f"{self.name} round 1/1" if step.trains else super().title(step)

    def choose_sites(self, step: Round) -> list[Site]:
        needless = self._in_second_fit(step) and not self._known.weights
        return [] if needless else self.eligible_sites()

    def options(self, step: Round, site: Site) -> dict[str, JsonValue]:
        known = self._known
        weight = self._weight_of(site) * (site.name in known.fitted)
        if step.task == _TRIAL:
            return {"weight": weight, "strengths": list(self._strengths)}
        leverage = weight * known.leverage
        return {"trial": known.trial, "strength": known.strength, "leverage": leverage}

    def combine(
        self, step: Round, reports: Iterable[tuple[Site, Report]]
    ) -> tuple[Models, Statistics]:
        if step.task == _OPINION:
            return super().combine(step, reports)
        if step.task == _TALLY:
            self._learn_noise(step, reports)
            return {}, {}
        totals: Statistics = {}
        for site, report in reports:
            for name, values in report.statistics.items():
                totals[name] = totals.get(name, 0) + self._weight_of(site) * values
        if totals and step.task == _SUMS:
            self._solve(step, Sums(**totals))
        elif totals:
            self._choose_strength(step, totals)
        return {}, {}

    def _solve(self, step: Round, sums: Sums) -> None:
        self._fit.solve(sums)
        self._probe.label_counts.copy_(torch.from_numpy(sums.labels).clamp_min(0))
        self._note(fitted=self.outcome.counted)
        if not self._in_second_fit(step):
            self.outcome.warnings += self._withheld(sums)

    def _choose_strength(self, step: Round, totals: Statistics) -> None:
        # Of equals, the strongest.
        best = len(self._strengths) - 1 - int(np.argmax(totals["agreement"][::-1]))
        fit, strength = self._fit, self._strengths[best]
        fit.write_layer(self._probe.layer, strength)
        freedom = 1 + (fit.spectrum / (fit.spectrum + strength)).sum()
        self._note(trial=step.number, strength=best, leverage=float(freedom / fit.images))

    def _learn_noise(self, step: Round, reports: Iterable[tuple[Site, Report]]) -> None:
        probe, total, surprises = self._probe, None, np.zeros(len(SHARPNESSES))
        right_and_all = {}
        for site, report in reports:
            counts = Tally.from_statistics(report.statistics).counts
            right_and_all[site.name] = float(counts.trace()), float(counts.sum())
            tally = Tally.from_statistics(report.statistics, self._weight_of(site))
            total = total + tally if total else tally
            surprises += report.statistics["surprises"]
        assert total is not None
        probe.predicted.copy_(total.predicted)
        probe.sharpness.fill_(SHARPNESSES[int(surprises.argmin())])
        if self.settings.learn_noise:
            labels = probe.label_counts.double()
            learnt = confusion.cap_rare_class_noise(
                confusion.shrink_to_prior(
                    total.counts, confusion.uniform_transition_matrix(labels)
                ),
                confusion.rare_classes(total.predicted, labels),
                shares=labels / labels.sum().clamp_min(1),
            )
            probe.confusion.copy_(learnt)
            probe.correction.copy_(confusion.correction(learnt))
        probe.write_head(self.federation.network.head)
        if self._second_fit and step.number == len(self._first_fit):
            self._note(weights=confusion.site_weights(right_and_all, self._sizes[1]))

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        if step.trains:
            statistics["ridge"] = np.asarray(self._strengths[self._known.strength])
            self._leave_out_unfitted()
        return []

    def _leave_out_unfitted(self) -> None:
        outcome, fitted = self.outcome, self._known.fitted
        for site in self.asked:
            if site.name in outcome.counted and site.name not in fitted:
                outcome.counted.remove(site.name)
                outcome.left_out[site.name] = "its sums are not in the probe"
                outcome.images_counted -= site.labelled

    def _withheld(self, sums: Sums) -> list[str]:
        share = 1 - sums.labels.sum() / self.outcome.images_counted
        classes = self.federation.model.classes
        unseen = format_names([classes[number] for number in np.flatnonzero(sums.labels <= 0)])
        if share < _WITHHELD_WORTH_A_WARNING and not (unseen and share > 0):
            return []
        return [
            f"The sites withheld {share:.1%} of the images from the probe, since each has too few "
            f"of their class{f'; it saw none of {unseen}' if unseen else ''}. "
            "Lower federation.min_images, or use fewer sites."
        ]

    def _in_second_fit(self, step: Round) -> bool:
        return 0 < step.number - len(self._first_fit) <= len(self._second_fit)

    def _weight_of(self, site: Site) -> float:
        """A site that was not there to be weighed counts as much as the others on average."""
        weights = self._known.weights
        return weights.get(site.name, float(np.mean(list(weights.values())))) if weights else 1.0

    @property
    def _known(self) -> _Known:
        return _Known.model_validate(self.state)

    def _note(self, **facts: object) -> None:
        self.state |= cast(dict[str, JsonValue], facts)
