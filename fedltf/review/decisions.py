"""The review that stands for each image, kept in step with reviews.csv."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import torch

from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import (
    ImageFinder,
    Kind,
    Review,
    append_reviews,
    now,
    read_reviews,
    reviews_lock,
)

EXCLUDED, UNDECIDED = -1, -2

Labels = Mapping[int, int | list[int]]


class Decisions:
    """The review that stands for each image.

    The file is the truth: nothing changes here before it has changed there.

    Other processes may write the file too. One thread at a time may use this object.

    Its rows are those of `Predictions.by_question`, so an image with findings has one for each.

    Attributes:
        by_image: The standing reviews, oldest first.
        labels: Each row's reviewed choice, EXCLUDED or UNDECIDED; shape (rows,). A label that is
            none of the classes counts as UNDECIDED.
        blind: Marks the answers of a spot check, finished or not; shape (rows,).
        ages: Counts up as rows get their first review, shape (rows,); 0 before that.
    """

    def __init__(self, predictions: Predictions, file: Path) -> None:
        self.file, self._images, self._target = file, predictions, predictions.target
        self._finder = ImageFinder(predictions.paths, predictions.digests)
        self._choices = cache(self._choices_in)
        # For each call of `decide`: each image, what was written for it, and what stood before.
        self._steps: dict[str, list[tuple[int, Review, Review | None]]] = {}
        self.ages = np.zeros(len(predictions) * self._target.questions, np.int64)
        self._clock = count(1)
        self._load()

    def rows_of(self, image: int) -> slice:
        return slice(image * self._target.questions, (image + 1) * self._target.questions)

    def refresh(self) -> None:
        """Take up what another process or a spreadsheet has written."""
        if self._stamp != self._file_stamp():
            self._load()

    def decide(self, labels: Labels, kind: Kind) -> str:
        """Record choices or EXCLUDED for each row's image. Return the step's name for `undo`."""
        by_image = defaultdict[int, list[int]](list)
        for row, choices in labels.items():
            by_image[row // self._target.questions] += np.atleast_1d(choices).tolist()
        with self._writing():
            step = [
                (image, self._review(image, choices, kind), self.by_image.get(image))
                for image, choices in by_image.items()
            ]
            self._append([review for _, review, _ in step])
        self._steps[name := secrets.token_hex(8)] = step
        return name

    def undo(self, step: str) -> list[int]:
        """Put back what stood before a step, and return those images. A later decision stays."""
        with self._writing():
            undone = {
                row: replace(written, label="", decision="", time=now())
                if before is None
                else replace(before, path=written.path, digest=written.digest)
                for row, written, before in self._steps.get(step, [])
                if _same_decision(self.by_image.get(row), written)
            }
            if undone:
                self._append(list(undone.values()))
        self._steps.pop(step, None)
        return list(undone)

    def unknown_labels(self) -> list[str]:
        labels = {review.label for review in self.by_image.values() if not review.excluded}
        return sorted(label for label in labels if self._target.number(label) is None)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with reviews_lock(self.file):
            self.refresh()
            yield

    def _review(self, image: int, choices: list[int], kind: Kind) -> Review:
        """A row holds all that was decided of its image, so it repeats the other findings."""
        images, target = self._images, self._target
        path, digest = images.paths[image], images.digests[image]
        if EXCLUDED in choices:
            return Review(path, "", "exclude", kind, digest, now())
        chosen = self.labels[self.rows_of(image)].copy()
        chosen[np.array(choices) // target.width] = choices
        label = target.labels_of(
            torch.tensor(np.where(chosen >= 0, chosen % target.width, -1))[None]
        )
        is_kept = (chosen == images.given[image])[chosen >= 0].all()
        return Review(
            path, target.text(int(label)), "keep" if is_kept else "relabel", kind, digest, now()
        )

    def _append(self, reviews: Sequence[Review]) -> None:
        append_reviews(self.file, reviews)
        self._stamp = self._file_stamp()
        for review in reviews:
            for row in self._finder.rows(review):
                self._set(row, review)

    def _load(self) -> None:
        stamp = self._file_stamp()
        matches = self._finder.match(read_reviews(self.file) if stamp else [])
        self.by_image: dict[int, Review] = {}
        self.labels, self.blind = np.full(len(self.ages), UNDECIDED), np.zeros(len(self.ages), bool)
        for image, review in matches.by_row.items():
            self._set(image, review)
        self._stamp = stamp

    def _set(self, image: int, review: Review) -> None:
        self.by_image.pop(image, None)
        if not review.withdrawn:
            self.by_image[image] = review
        self.labels[rows := self.rows_of(image)] = (
            EXCLUDED if review.excluded else self._choices(review.label)
        )
        is_decided = self.labels[rows] != UNDECIDED
        self.blind[rows] = review.kind != "suspect" and is_decided.any()
        for row in rows.start + np.flatnonzero(is_decided & (self.ages[rows] == 0)):
            self.ages[row] = next(self._clock)

    def _choices_in(self, text: str) -> list[int]:
        label = self._target.number(text)
        chosen = self._target.chosen([-1 if label is None else label])[0]
        return chosen.where(chosen >= 0, UNDECIDED).tolist()

    def _file_stamp(self) -> tuple[int, int, int] | None:
        if not self.file.exists():
            return None
        status = self.file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def _same_decision(standing: Review | None, written: Review) -> bool:
    """The path may be spelt another way once it has been read back."""
    return standing is not None and replace(standing, path=written.path) == written
