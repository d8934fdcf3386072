"""The review that stands for each image, kept in step with reviews.csv."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from fedltf_core.names import ClassKeys
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import (
    Decision,
    ImageFinder,
    Kind,
    Review,
    append_reviews,
    now,
    read_reviews,
    reviews_lock,
)

EXCLUDED, UNDECIDED = -1, -2


class Decisions:
    """The file is the truth: nothing changes here before it has changed there.

    Other processes may write the file too. One thread at a time may use this object.

    Attributes:
        by_row: The standing reviews, oldest first.
        labels: Each image's reviewed class, EXCLUDED or UNDECIDED; shape (images,). A label that
            is none of the classes counts as UNDECIDED.
        blind: Marks the answers of a spot check, finished or not; shape (images,).
        ages: Counts up as images get their first review, shape (images,); 0 before that.
        unmatched: The reviews that name none of these images.
    """

    def __init__(self, predictions: Predictions, file: Path) -> None:
        self.file, self._predictions = file, predictions
        self._finder = ImageFinder(predictions.paths, predictions.digests)
        self._key = ClassKeys(predictions.classes)
        self._numbers = {self._key(name): n for n, name in enumerate(predictions.classes)}
        # For each call of `decide`: each row, what was written for it, and what stood before.
        self._steps: dict[str, list[tuple[int, Review, Review | None]]] = {}
        self.ages, self._clock = np.zeros(len(predictions), np.int64), count(1)
        self._load()

    def refresh(self) -> None:
        """Take up what another process or a spreadsheet has written."""
        if self._stamp != self._file_stamp():
            self._load()

    def decide(self, labels: Mapping[int, int], kind: Kind) -> str:
        """Record a class or EXCLUDED for each row, and return the step's name for `undo`."""
        with self._writing():
            step = [
                (row, self._review(row, label, kind), self.by_row.get(row))
                for row, label in labels.items()
            ]
            self._append([review for _, review, _ in step])
        self._steps[name := secrets.token_hex(8)] = step
        return name

    def undo(self, step: str) -> list[int]:
        """Put back what stood before a step, and return those rows. A later decision stays."""
        with self._writing():
            undone = {
                row: replace(written, label="", decision="", time=now())
                if before is None
                else replace(before, path=written.path, digest=written.digest)
                for row, written, before in self._steps.get(step, [])
                if _same_decision(self.by_row.get(row), written)
            }
            if undone:
                self._append(list(undone.values()))
        self._steps.pop(step, None)
        return list(undone)

    def unknown_labels(self) -> list[str]:
        return sorted({r.label for row, r in self.by_row.items() if self.labels[row] == UNDECIDED})

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with reviews_lock(self.file):
            self.refresh()
            yield

    def _review(self, row: int, label: int, kind: Kind) -> Review:
        images = self._predictions
        decision: Decision = "keep" if label == images.given[row] else "relabel"
        name, decision = ("", "exclude") if label == EXCLUDED else (images.classes[label], decision)
        return Review(images.paths[row], name, decision, kind, images.digests[row], now())

    def _append(self, reviews: Sequence[Review]) -> None:
        append_reviews(self.file, reviews)
        self._stamp = self._file_stamp()
        for review in reviews:
            for row in self._finder.rows(review):
                self._set(row, review)

    def _load(self) -> None:
        stamp = self._file_stamp()
        matches = self._finder.match(read_reviews(self.file) if stamp else [])
        self.by_row: dict[int, Review] = {}
        self.labels = np.full(len(self._predictions), UNDECIDED)
        self.blind = np.zeros(len(self._predictions), bool)
        for row, review in matches.by_row.items():
            self._set(row, review)
        self.unmatched, self._stamp = matches.unmatched, stamp

    def _set(self, row: int, review: Review) -> None:
        self.by_row.pop(row, None)
        if not review.withdrawn:
            self.by_row[row] = review
        number = self._numbers.get(self._key(review.label), UNDECIDED)
        self.labels[row] = EXCLUDED if review.excluded else number
        self.blind[row] = review.kind != "suspect" and self.labels[row] != UNDECIDED
        self.ages[row] = self.ages[row] or next(self._clock)

    def _file_stamp(self) -> tuple[int, int, int] | None:
        if not self.file.exists():
            return None
        status = self.file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def _same_decision(standing: Review | None, written: Review) -> bool:
    """The path may be spelt another way once it has been read back."""
    return standing is not None and replace(standing, path=written.path) == written
