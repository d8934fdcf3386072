"""Work out what a file of reviews says of a data set's training images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Problem
from fedltf_core.errors import DataError
from fedltf_core.names import format_names, naming_files
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.reviews import (
    REVIEWS_FILE,
    Matches,
    Review,
    match_by_path,
    match_reviews,
    read_reviews,
)

# In a run's folder: the reviews that it began with. The file that it was given may grow.
APPLIED_REVIEWS = Path("checkpoints", REVIEWS_FILE)

_match_once = lru_cache(maxsize=1)(match_reviews)  # Every simulated site asks the same.


def reviews_for(settings: Settings) -> list[Review]:
    """Return the reviews that a run began with or, until it has begun, those of `data.reviews`."""
    if (file := settings.data.reviews) is None:
        return []
    if (applied := settings.output_dir / APPLIED_REVIEWS).is_file():
        return read_reviews(applied)
    return read_named_reviews(file)


def read_named_reviews(file: Path) -> list[Review]:
    """Read the file that `data.reviews` names."""
    if not file.is_file():
        raise DataError(
            f"data.reviews={file} is not a file. Name a run's {REVIEWS_FILE}, or a table with the "
            "columns path and label."
        )
    return read_reviews(file)


@dataclass(frozen=True)
class ReviewedImages:
    """What the reviews decide for each training image. Every array has shape (images,).

    Attributes:
        labels: The reviewed label; NO_LABEL where there is none.
        typed: The rows that have no time, and so were not made on the page.
        moved_from: For a file that has since been moved to its reviewed class's folder, the class
            of the folder that its review names; otherwise NO_LABEL.
        overwritten: The other corrections that the data now has too. Their old labels are lost.
    """

    labels: Labels
    excluded: NDArray[np.bool_]
    spot_checked: NDArray[np.bool_]
    typed: NDArray[np.bool_]
    moved_from: Labels
    overwritten: NDArray[np.bool_]
    matches: Matches

    @classmethod
    def of(cls, dataset: Dataset, reviews: Sequence[Review]) -> Self:
        """Raise DataError if a review gives an image a label that is none of the classes."""
        train = dataset.train
        paths, digests = (
            tuple(each) if reviews and each is not None else ()
            for each in (train.paths, train.digests)
        )
        if dataset.file_by_file:
            matches = match_by_path(reviews, paths)
        else:
            matches = _match_once(tuple(reviews), paths, digests)
        (labels, moved_from), unknown = np.full((2, len(train)), NO_LABEL), set()
        excluded, spot_checked, typed, overwritten = np.zeros((4, len(train)), bool)
        number_of = cache(dataset.target.number)
        for row, review in matches.by_row.items():
            if review.excluded:
                excluded[row] = True
            elif (number := number_of(review.label)) is None:
                unknown.add(review.label)
            else:
                labels[row], spot_checked[row] = number, review.kind == "spot_check"
                typed[row] = not review.time.strip()
        agrees = (labels != NO_LABEL) & (
            dataset.target.merged(labels, train.labels) == train.labels
        )
        for row in np.flatnonzero(agrees).tolist():
            if (review := matches.by_row[row]).decision == "relabel":
                left = map(number_of, _folders(review.path) - _folders(paths[row]))
                if len(earlier := [each for each in left if each is not None]) == 1:
                    moved_from[row] = earlier[0]
                else:
                    overwritten[row] = True
        if unknown and dataset.file_by_file:  # A refusal would tell that the image is here.
            lost = {row: r for row, r in matches.by_row.items() if r.label in unknown}
            kept = {row: r for row, r in matches.by_row.items() if row not in lost}
            matches = Matches(kept, [*matches.unmatched, *lost.values()], [])
        elif unknown:
            error = DataError(
                f"The reviews have labels that are no class: {format_names(sorted(unknown))}. The "
                f"classes are {format_names(dataset.classes, 20)}. Correct those rows or, for a "
                "new class, list all the classes in data.classes."
            )
            error.without_names = "its reviews have labels that are no class of this run"
            raise error
        return cls(labels, excluded, spot_checked, typed, moved_from, overwritten, matches)

    def notes(self) -> list[str]:
        """Say how many reviews apply."""
        if not self.matches.by_row:
            return []
        return [
            f"Reviews give {(self.labels != NO_LABEL).sum():,} images a trusted label, "
            f"{self.spot_checked.sum():,} of them in a spot check, and exclude "
            f"{self.excluded.sum():,}."
        ]

    def problems(self) -> list[Problem]:
        """List what `warnings` sums up, for a deployed site's problems.csv."""
        return [
            *(
                Problem(r.path, "its review names no training image")
                for r in self.matches.unmatched
            ),
            *(Problem(r.path, "changed since its review") for r in self.matches.changed),
        ]

    def warnings(self) -> list[str]:
        """Name the reviews that were left out, or that may no longer be right."""
        lost, changed = (
            [review.path for review in reviews]
            for reviews in (self.matches.unmatched, self.matches.changed)
        )
        warnings = []
        if lost:
            warnings.append(
                naming_files(
                    f"Reviews that name no training image are left out ({len(lost):,}). Write each "
                    "path as suspects.csv does. Reviews never change a test set.",
                    format_names(lost, 5),
                )
            )
        if changed:
            warnings.append(
                naming_files(
                    f"Files have changed since their review, which still applies "
                    f"({len(changed):,}). Review them again if they show something else.",
                    format_names(changed, 5),
                )
            )
        if count := sum(r.kind == "unfinished_check" for r in self.matches.by_row.values()):
            warnings.append(
                f"A spot check is unfinished, so its answers ({count:,}) count as reviews and give "
                "no accuracy. Finish it with `fedltf review --spot-check`."
            )
        if count := self.overwritten.sum():
            warnings.append(
                f"The data now has {count:,} of the reviews' corrections too, which hides "
                "how often its labels were wrong. The estimates of wrong labels may be too low. "
                "For better ones, train on the data as it was, with the same reviews."
            )
        return warnings


def _folders(path: str) -> set[str]:
    return set(re.split(r"[/\\]", path)[:-1])
