"""Judge the model after each phase, and settle which model is the run's result."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fedltf_core.arrays import FEW_CLASSES
from fedltf_core.errors import DivergedError
from fedltf_core.metrics import ClassCounts, Interval, clearly_above
from fedltf_core.names import format_names
from fedltf_core.probe.site import Sums
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.model_file import Calibration, read_model
from fedltf_core.thresholds import BINS, Curves
from fedltf_core.unfamiliar import Axes, fit_axes
from server_app.evaluation.site_scores import SiteScores
from server_app.records.checkpoints import Agreements
from server_app.records.run_folder import Diagnostics
from server_app.records.summary import PhaseSummary, Regression, Summary
from server_app.strategies.base import PhaseStrategy
from server_app.transport.query import Query
from server_app.transport.reply_checks import fit_float32

# A method that resists noise fits its training labels less closely on purpose, so there only a
# fall to under this share of the earlier agreement counts.
_MOST_KEPT = {"held-out": 0.97, "training": 0.75}


@dataclass
class Assessment:
    """The scores after each phase, and the choice of the final model.

    `agreements` is the checkpoint's, so that phases still compare after a resume.
    """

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


def find_regression(agreements: Agreements, last: str) -> Regression | None:
    """Return the best earlier phase, if the phase `last` is clearly worse than it.

    The training labels count too, since a holdout may be small or have few images of a rare class.
    """
    for labels in ("held-out", "training"):
        by_phase = {
            name: ClassCounts(np.array(x)) for name, x in agreements.get(labels, {}).items()
        }
        if (final := by_phase.pop(last, None)) is None or not final.images:
            continue
        for name, earlier in sorted(by_phase.items(), key=lambda each: -(each[1].accuracy or 0)):
            if earlier.images and (fall := _fall(earlier, final, _MOST_KEPT[labels])):
                balanced, before, after = fall
                return Regression(
                    phase=last,
                    better_phase=name,
                    labels=labels,
                    agreement=after,
                    better_agreement=before,
                    balanced=balanced,
                )
    return None


def _fall(
    earlier: ClassCounts, final: ClassCounts, most: float
) -> tuple[bool, float, float] | None:
    """Return whether it is the balanced agreement that fell, and its two values."""
    # A model that gives up a little of the common classes for the rare ones has not become worse.
    gained = _score(final, balanced=True)[0] > _score(earlier, balanced=True)[0]
    traded = gained and (final.accuracy or 0) > _MOST_KEPT["training"] * (earlier.accuracy or 0)
    for balanced in (True,) if traded else (False, True):
        before, after = _score(earlier, balanced=balanced), _score(final, balanced=balanced)
        if after[0] < most * before[0] and clearly_above(*before, *after):
            return balanced, before[0], after[0]
    return None


def _score(counts: ClassCounts, *, balanced: bool) -> tuple[float, Interval]:
    if balanced:
        return counts.balanced_accuracy or 0, counts.balanced_interval or (0, 100)
    return counts.accuracy or 0, counts.interval or (0, 100)


def regression_warning(regression: Regression, settings: Settings) -> str:
    """Name the phase that did harm, the likely cause, and the better model."""
    phase, better = regression.phase, regression.better_phase
    measure = "balanced agreement" if regression.balanced else "agreement"
    lr = getattr(settings.phases[phase], "lr", None)
    cause = f" The usual cause is too high a learning rate ({phase}.lr={lr:g})" if lr else ""
    if cause and regression.labels == "held-out":
        cause += f", or so many {phase}.rounds that it learns the wrong labels"
    result = (
        f"So the result is the model of {better}."
        if regression.handed_over
        else f"The better model is checkpoints/{better}.safetensors in the run's folder."
    )
    harm = "diverged"
    if regression.labels:
        harm = (
            f"made the model worse: its {measure} with the {regression.labels} labels fell from "
            f"{regression.better_agreement:.1f}% to {regression.agreement:.1f}%"
        )
    return f"{phase} {harm}. {result}{cause}{'; lower that.' if cause else ''}"


def class_warnings(summary: Summary, counts: ClassCounts) -> list[str]:
    """Warn of classes that the model neglects, or that the score leaves out."""
    counts = counts.of_classes(summary.target.class_choices)
    never, unscored = (
        [summary.classes[number] for number in numbers]
        for numbers in (counts.never_predicted, counts.unscored)
    )
    weak = [
        f"{each.name} ({each.recall:.0f}%)"
        for each in summary.per_class or ()
        if each.name in summary.weak_classes and each.name not in never
    ]
    # After a phase that did harm, more images or more training would be the wrong advice.
    harmed = summary.regression is not None and not summary.regression.handed_over
    warnings = []
    if never:
        advice = "" if harmed else " Give it more images, or longer training."
        warnings.append(f"The model never predicts {format_names(never)}.{advice}")
    if weak:
        advice = "" if harmed else " Check those labels, and add images of that kind."
        warnings.append(
            f"The recall of {format_names(weak)} is far below the other classes'.{advice}"
        )
    if unscored and summary.test_accuracy is None and summary.scored_by == "folds":
        warnings.append(
            f"Not scored, and not checked for wrong labels: {format_names(unscored)}. Such a class "
            "has too few images, or all are in one group. Add images of other examples."
        )
    elif unscored:
        warnings.append(
            f"No scored image is of the class {format_names(unscored)}, so the score ignores it."
        )
    return warnings


def calibrate(scores: SiteScores) -> Calibration:
    """Measure the final model's curves and axes. Nothing here rests on the test set."""
    summary, settings = scores.recorder.summary, scores.queries.federation.settings
    if not settings.classifier_phases:
        return Calibration(summary.even_classes)
    curves, axes = _curves(scores), _axes(scores) if settings.sums_features else None
    summary.knows_unfamiliar = axes is not None
    if curves and summary.test_accuracy is None:
        summary.describe_curves(curves)
    return Calibration(summary.even_classes, curves, axes)


def _curves(scores: SiteScores) -> Curves | None:
    federation, folder = scores.queries.federation, scores.recorder.folder
    if not (sites := scores.scoring_sites):
        return None
    classes = len(federation.model.classes)
    table = {"confusion": (classes, classes)} if classes <= FEW_CLASSES else {}
    table = table if federation.model.target.exclusive else {"label_errors": (classes, 5)}
    query = Query(
        "curves",
        "counting its scores",
        federation.settings.round_timeout,
        {"curves": (classes, 2, BINS), **table},
        is_possible=lambda sites, said: all(
            -1e-6 <= x.min() <= x.max() <= scores.scorable(sites) + 1 for x in said.values()
        ),
        **scores.model_inputs(),
    )
    if not (said := scores.queries.add_up(query, sites).statistics):
        return None
    if "label_errors" in said:
        scores.recorder.summary.describe_findings(
            said["label_errors"], federation.model.thresholds or ()
        )
    diagnostics = Diagnostics.of(folder)
    diagnostics.label_confusion = said.get("confusion", np.zeros(0)).round().astype(int).tolist()
    diagnostics.write(folder.diagnostics)
    return Curves(said["curves"].clip(min=0))


def _axes(scores: SiteScores) -> Axes | None:
    federation, frozen = scores.queries.federation, scores.model_inputs()["frozen"]

    def ask(task: str, sent: Sums, shapes: Mapping[str, tuple[int, ...]]) -> Sums:
        query = Query(
            task,
            "measuring what is familiar",
            federation.settings.round_timeout,
            shapes,
            models={"axes": {key: x.contiguous().numpy() for key, x in sent.items()}},
            frozen=frozen,
            is_possible=lambda _, said: fit_float32(said),
        )
        total = scores.queries.add_up(query, scores.training_sites).statistics
        return {key: torch.from_numpy(np.asarray(x)) for key, x in total.items()}

    model, features = federation.model, federation.network.features
    return fit_axes(ask, features, len(model.classes), unit_length=bool(model.pretrained))
