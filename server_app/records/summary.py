"""The content of summary.json. Accuracies are percentages, and rates are fractions."""

from typing import Literal

from pydantic import BaseModel

from fedltf_core import __version__


class SiteSummary(BaseModel):
    """`images` includes those `held_out`, and the `unlabelled` ones among the rest."""

    name: str
    images: int
    unlabelled: int = 0
    held_out: int = 0
    noise_rate: float | None = None
    estimated_noise_rate: float | None = None
    judged_noisy: bool | None = None
    holdout_agreement: float | None = None
    rounds_missed: int = 0

    @property
    def trainable(self) -> int:
        return self.images - self.held_out

    @property
    def labelled(self) -> int:
        return self.trainable - self.unlabelled


class PhaseSummary(BaseModel):
    """One phase so far. docs/interface.md explains the fields of all three classes."""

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


class Summary(BaseModel):
    status: Literal["running", "completed", "failed", "interrupted"] = "running"
    method: str
    classes: list[str]
    test_accuracy: float | None = None
    balanced_accuracy: float | None = None
    holdout_agreement: float | None = None
    balanced_holdout_agreement: float | None = None
    seconds: float = 0.0
    phases: list[PhaseSummary] = []
    sites: list[SiteSummary]
    counted_share: float | None = None
    resumes: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    report_error: str | None = None
    hardware: str
    fedltf_version: str = __version__

    def count_images(self, phase: PhaseSummary, counted: int, asked: int) -> None:
        """Add a round's images to the phase, and update the run's `counted_share`."""
        phase.images_counted += counted
        phase.images_asked += asked
        total = sum(each.images_asked for each in self.phases)
        self.counted_share = sum(each.images_counted for each in self.phases) / total
