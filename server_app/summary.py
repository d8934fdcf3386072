"""The content of summary.json. Accuracies are percentages, and rates are fractions."""

from typing import Literal

from pydantic import BaseModel

from fedltf_core import __version__


class SiteSummary(BaseModel):
    name: str
    images: int
    noise_rate: float | None = None
    estimated_noise_rate: float | None = None


class PhaseSummary(BaseModel):
    name: str
    rounds: int = 0
    test_accuracy: float | None = None
    best_test_accuracy: float | None = None
    best_round: int | None = None
    neighbour_accuracy: float | None = None
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0

    def add_accuracy(self, accuracy: float) -> None:
        self.test_accuracy = accuracy
        if self.best_test_accuracy is None or accuracy > self.best_test_accuracy:
            self.best_test_accuracy, self.best_round = accuracy, self.rounds


class Summary(BaseModel):
    status: Literal["running", "completed", "failed", "interrupted"] = "running"
    method: str
    classes: list[str]
    test_accuracy: float | None = None
    seconds: float = 0.0
    phases: list[PhaseSummary] = []
    sites: list[SiteSummary]
    warnings: list[str] = []
    error: str | None = None
    hardware: str
    fedltf_version: str = __version__
