"""Measure the true accuracy, from a person's answers for unseen images drawn at random."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedltf.review.order import without_copies
from fedltf_core.metrics import Interval, wilson_interval
from fedltf_core.names import ClassKeys
from fedltf_core.seeds import derive_seed
from fedltf_core.storage.page import interval_text, percent
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import Review


@dataclass(frozen=True)
class Proportion:
    """`count` of `images`. Its figures are percentages, and None without images."""

    count: int
    images: int

    @property
    def percent(self) -> float | None:
        return 100 * self.count / self.images if self.images else None

    @property
    def interval(self) -> Interval | None:
        """The 95% interval."""
        return wilson_interval(self.count, self.images) if self.images else None


@dataclass(frozen=True)
class SpotCheck:
    """What the answers say.

    Attributes:
        accuracy: The answers that the model predicted.
        wrong_labels: The answers that differ from the label in the data, before any review.
        excluded: The images that got no class, and count in neither.
    """

    accuracy: Proportion
    wrong_labels: Proportion
    excluded: int


def draw_spot_check(predictions: Predictions, count: int, seed: int = 0) -> list[int]:
    """Return the rows of up to `count` unseen images, each from another group.

    The draw depends on the images' content alone. So it is the same after a restart, a larger one
    begins with the smaller, and neither scores nor earlier reviews can bias it.
    """

    def name(row: int) -> str:
        return predictions.digests[row] or predictions.paths[row]

    # One image stands for its group, so that a large group is no likelier to be drawn.
    first: dict[int, int] = {}
    for row in sorted(np.flatnonzero(predictions.unseen).tolist(), key=name):
        first.setdefault(int(predictions.groups[row]), row)
    rows = sorted(first.values(), key=lambda row: derive_seed(seed, "spot check", name(row)))
    return without_copies(predictions, rows)[:count]


def score_spot_check(predictions: Predictions, reviews: Mapping[int, Review]) -> SpotCheck:
    """Count the reviews, by row, that are spot checks of images which this run had not seen."""
    key = ClassKeys(predictions.classes)
    numbers = {key(name): number for number, name in enumerate(predictions.classes)}
    checked = without_copies(
        predictions,
        (r for r in sorted(reviews) if reviews[r].kind == "spot_check" and predictions.unseen[r]),
    )
    rows = [row for row in checked if not reviews[row].excluded]
    # A class that the model lacks gets a number that nothing has.
    answers = np.array([numbers.get(key(reviews[row].label), len(numbers)) for row in rows])
    given = predictions.given[rows]
    return SpotCheck(
        accuracy=Proportion(int((predictions.predicted[rows] == answers).sum()), len(rows)),
        wrong_labels=Proportion(int((given != answers)[given >= 0].sum()), int((given >= 0).sum())),
        excluded=len(checked) - len(rows),
    )


def spot_check_text(check: SpotCheck) -> list[str]:
    """Say what a spot check found, a sentence to a line."""

    def figure(share: Proportion) -> str:
        return (
            f"{percent(share.percent, 1)} ({share.count:,} of {share.images:,} images; "
            f"95% interval {interval_text(share.interval)})"
        )

    if not check.accuracy.images:
        return ["Every image of the spot check was excluded, so it says nothing of the model."]
    lines = [f"The model's accuracy is {figure(check.accuracy)}."]
    if check.wrong_labels.images:
        lines.append(
            f"The share of wrong labels, before any review, is {figure(check.wrong_labels)}."
        )
    if check.excluded:
        lines.append(f"Excluded images, which count in neither figure: {check.excluded:,}.")
    return lines
