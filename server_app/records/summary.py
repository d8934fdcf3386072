"""The content of summary.json. Accuracies are percentages, and rates are fractions."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedltf_core import __version__
from fedltf_core.metrics import ClassCounts, Interval, stratified_share
from fedltf_core.probe.fit import SiteEffect
from fedltf_core.settings.privacy import UNPROTECTED, PrivacyStatement
from fedltf_core.targets import Predicts, Target, target_of
from fedltf_core.thresholds import Curves

_NEARLY_ALL = 0.95  # A draw from all the sites may miss a small one.


class SiteSummary(BaseModel):
    """One site's entry in summary.json.

    `images` includes those `held_out`, and the `unlabelled` ones among the rest.

    All three are None for a deployed site in a private run, which tells no count.
    """

    name: str
    images: int | None
    unlabelled: int | None = 0
    held_out: int | None = 0
    reviewed: int | None = 0  # With secure sums, only the run's totals are known.
    spot_checked: int | None = 0
    noise_rate: float | None = None
    estimated_noise_rate: float | None = None
    estimated_noise_range: Interval | None = None
    judged_noisy: bool | None = None
    holdout_agreement: float | None = None
    test_accuracy: float | None = None
    test_images: int = 0
    as_new_site: float | None = None
    alone: float | None = None
    federated: float | None = None
    compared_images: int = 0
    compared_groups: float | None = None
    rounds_missed: int = 0

    @property
    def trainable(self) -> int:
        return (self.images or 0) - (self.held_out or 0)

    @property
    def labelled(self) -> int:
        return self.trainable - (self.unlabelled or 0)


class PhaseSummary(BaseModel):
    """One phase so far. docs/interface.md explains the fields of these classes."""

    name: str
    rounds: int = 0
    test_accuracy: float | None = None
    best_test_accuracy: float | None = None
    best_round: int | None = None
    holdout_agreement: float | None = None
    neighbour_accuracy: float | None = None
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    images_asked: int = 0
    images_counted: int = 0
    reused_from: str | None = None

    def add_accuracy(self, accuracy: float) -> None:
        """Note the latest round's test accuracy, and whether it is the best so far."""
        self.test_accuracy = accuracy
        if self.best_test_accuracy is None or accuracy > self.best_test_accuracy:
            self.best_test_accuracy, self.best_round = accuracy, self.rounds


class ClassSummary(BaseModel):
    """One class among the images that the headline figure was measured on."""

    name: str
    images: int
    recall: float | None
    interval: Interval | None
    auroc: float | None = None
    average_precision: float | None = None
    # These are a finding's.
    images_without: int | None = None
    threshold: float | None = None
    missed_labels: Interval | None = None
    false_labels: Interval | None = None


class LeakSummary(BaseModel):
    """How many test images have a near-duplicate in training, and the score on the others."""

    images: int
    test_accuracy_without: float | None
    interval_without: Interval | None


class LookAlikeSummary(BaseModel):
    """How many images the sites joined to others by their looks, and into how many groups."""

    images: int
    groups: int


class SpotCheckSummary(BaseModel):
    """The final model, and the labels before any review, against the spot checks of `sites`."""

    sites: list[str]
    images: int
    accuracy: float
    interval: Interval
    noise_rate: float | None
    noise_interval: Interval | None

    @classmethod
    def of(
        cls, sites: list[str], model: NDArray[np.float64], labels: NDArray[np.float64]
    ) -> Self | None:
        """Take the sums of `stratum` for the right predictions, and for the wrong labels."""
        if not (images := round(model[0])):
            return None
        accuracy, interval = stratified_share(model)
        wrong, (low, high) = stratified_share(labels) if round(labels[0]) else (None, (0, 0))
        return cls(
            sites=sites,
            images=images,
            accuracy=accuracy,
            interval=interval,
            noise_rate=None if wrong is None else round(wrong / 100, 4),
            noise_interval=None if wrong is None else (round(low / 100, 4), round(high / 100, 4)),
        )


class Regression(BaseModel):
    """The last phase made the model clearly worse than the earlier `better_phase` had left it.

    Attributes:
        labels: Which given labels show it; None if the phase diverged, and so has no score.
        agreement, better_agreement: The two models' scores on those.
        balanced: Whether those scores count each class alike.
        handed_over: Whether the run's result is the better phase's model.
    """

    phase: str
    better_phase: str
    labels: Literal["held-out", "training"] | None = None
    agreement: float | None = None
    better_agreement: float | None = None
    balanced: bool = False
    handed_over: bool = False


class Summary(BaseModel):
    status: Literal["running", "completed", "failed", "interrupted"] = "running"
    method: str
    classes: list[str]
    predicts: Predicts = "class"
    test_accuracy: float | None = None
    balanced_accuracy: float | None = None
    holdout_agreement: float | None = None
    balanced_holdout_agreement: float | None = None
    kappa: float | None = None
    mean_error: float | None = None
    mean_auroc: float | None = None
    agreement_before_reviews: float | None = None
    scored_by: Literal["folds", "holdout"] | None = None
    scored_groups: float | None = None
    look_alikes: LookAlikeSummary | None = None
    site_effect: SiteEffect | None = None
    cell_agreement: float | None = None
    interval: Interval | None = None
    balanced_interval: Interval | None = None
    per_class: list[ClassSummary] | None = None
    even_classes: bool | None = None
    knows_unfamiliar: bool = False
    weak_classes: list[str] = []
    leaks: LeakSummary | None = None
    reviewed: int | None = None
    spot_checked: int | None = None
    spot_check: SpotCheckSummary | None = None
    regression: Regression | None = None
    privacy: PrivacyStatement = UNPROTECTED
    seconds: float = 0.0
    phases: list[PhaseSummary] = []
    sites: list[SiteSummary]
    counted_share: float | None = None
    resumes: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    report_error: str | None = None
    hardware: str
    date: str | None = None
    fedltf_version: str = __version__

    @property
    def target(self) -> Target:
        return target_of(self.predicts, self.classes)

    @property
    def headline(self) -> float | None:
        """The test accuracy or, without a test set, the agreement with the held-out labels."""
        return self.holdout_agreement if self.test_accuracy is None else self.test_accuracy

    @property
    def balanced_headline(self) -> float | None:
        tested = self.test_accuracy is not None
        return self.balanced_accuracy if tested else self.balanced_holdout_agreement

    @property
    def whole_spot_check(self) -> SpotCheckSummary | None:
        """The spot check, if it stands in for a test set: its sites hold nearly all the images."""
        if not (check := self.spot_check) or self.test_accuracy is not None:
            return None
        checked = sum(site.images or 0 for site in self.sites if site.name in check.sites)
        everywhere = sum(site.images or 0 for site in self.sites)
        return check if checked >= _NEARLY_ALL * everywhere else None

    @property
    def scored_images(self) -> int:
        return sum(each.images + (each.images_without or 0) for each in self.per_class or ())

    def describe_headline(self, counts: ClassCounts, unweighted: ClassCounts | None = None) -> None:
        """Note the intervals and each class's recall, from the counts behind the headline."""
        whole, own = unweighted or counts, self.target.class_choices
        self.scored_groups, self.kappa, self.mean_error = (
            round(counts.groups, 1),
            whole.kappa,
            whole.mean_error,
        )
        self.interval, self.balanced_interval = counts.interval, counts.balanced_interval
        counts, sizes = counts.of_classes(own), whole.counts[0]
        self.weak_classes = [self.classes[number] for number in counts.weak_classes]
        self.per_class = [
            ClassSummary(
                name=name,
                images=int(sizes[own[number]]),
                images_without=None if self.target.exclusive else int(sizes[own[number] - 1]),
                recall=round(100 * correct / images, 2) if images else None,
                interval=counts.recall_interval(number),
            )
            for number, (name, (images, _, correct)) in enumerate(
                zip(self.classes, counts.counts.T.tolist(), strict=True)
            )
        ]

    def describe_curves(self, curves: Curves) -> None:
        for number, each in enumerate(self.per_class or ()):
            each.auroc, each.average_precision = (
                curves.auroc(number),
                curves.average_precision(number),
            )
        areas = [each.auroc for each in self.per_class or () if each.auroc is not None]
        self.mean_auroc = round(fmean(areas), 4) if areas else None

    def describe_findings(self, errors: NDArray[np.float64], thresholds: Sequence[float]) -> None:
        """`errors` has the sites' summed `label_errors` for each finding."""
        for each, row, threshold in zip(self.per_class or (), errors, thresholds, strict=False):
            each.threshold, (labelled, missed, false) = threshold, np.split(row.clip(min=0), [1, 3])
            if labelled.round():
                present = np.maximum(labelled - false + missed, 1e-9)
                each.missed_labels, each.false_labels = (
                    (round(low, 4), round(high, 4))
                    for low, high in np.clip([missed / present, false / labelled], 0, 1).tolist()
                )

    def count_images(self, phase: PhaseSummary, counted: int, asked: int) -> None:
        """Add a round's images to the phase, and update the run's `counted_share`."""
        phase.images_counted += counted
        phase.images_asked += asked
        total = sum(each.images_asked for each in self.phases)
        self.counted_share = sum(each.images_counted for each in self.phases) / total
