"""A data set, ready to be partitioned among sites."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedltf_core.arrays import Pixels
from fedltf_core.errors import SettingsError
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.seeds import numpy_generator
from fedltf_core.targets import Predicts, Target, target_of

Images = NDArray[np.uint8]
Labels = NDArray[np.int64]
Rows = NDArray[np.int64]
Texts = NDArray[np.object_]
NO_LABEL = -1


@dataclass(frozen=True)
class Selection:
    """Some rows of an array, read only when they are asked for."""

    source: Pixels
    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def __getitem__(self, rows: Rows, /) -> Images:
        return np.asarray(self.source[self.rows[rows]])


@dataclass(frozen=True)
class Split:
    """Images, and a value for each of them in every other array.

    Attributes:
        images: uint8, shape (images, channels, side, side).
        labels: As the source gives them; NO_LABEL where it gives none.
        true_labels: Where they are known apart from `labels`; NO_LABEL where they are not.
        paths: What to call each image in a list of suspects.
        files, digests: Where an image that was decoded came from, and that file's hash.
        sites: The owner, if the source names it.
        groups: Images with the same value stay on one side of every split.
        votes: How several raters voted, in words; empty where there was one.
        ballots: The same as class numbers, the commonest first and then NO_LABEL; shape
            (images, raters).
        clusters: Near-duplicates have the same number, and stay on one side of the holdout.
        look_alikes: The same for the images that show one thing, by their features.
        leaked: In a test set, the images that have a near-duplicate among the training images.
            None if there are none, or if none were looked for.
    """

    images: Pixels
    labels: Labels
    true_labels: Labels | None = None
    paths: Texts | None = None
    files: Texts | None = None
    digests: Texts | None = None
    sites: Texts | None = None
    groups: Texts | None = None
    votes: Texts | None = None
    ballots: Labels | None = None
    clusters: Rows | None = None
    look_alikes: Rows | None = None
    leaked: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> Self:
        """Return those rows. Images on disk stay there."""
        columns: dict[str, Any] = {
            each.name: column[rows]
            for each in fields(self)
            if each.name != "images" and (column := getattr(self, each.name)) is not None
        }
        images = self.images
        in_memory = isinstance(images, np.ndarray)
        return replace(
            self, images=images[rows] if in_memory else Selection(images, rows), **columns
        )


@dataclass(frozen=True)
class Problem:
    """Something wrong with a path. An `unreadable` one is skipped, and counts to the limit."""

    path: str
    problem: str
    unreadable: bool = False


@dataclass(frozen=True)
class Remarks:
    """What reading user data turned up. `files` is how many it tried."""

    files: int = 0
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """A training set and a test set, with their classes.

    `test` is empty when there is no test set.

    With `file_by_file`, no image may decide another's label, or whether it is held out.
    """

    classes: tuple[str, ...]
    train: Split
    test: Split
    decoded_with: Preprocessing | None = None
    remarks: Remarks = field(default_factory=Remarks)
    file_by_file: bool = False
    predicts: Predicts = "class"

    @property
    def target(self) -> Target:
        return target_of(self.predicts, self.classes)

    @property
    def preprocessing(self) -> Preprocessing:
        _, channels, side, _ = self.train.images.shape
        return self.decoded_with or Preprocessing(channels, side)


def texts(values: list[str]) -> Texts:
    """Make an array of strings, which unlike a list can be indexed by rows."""
    return np.array(values, dtype=object)


def subset_rows(total: int, count: int | None, key: str) -> Rows:
    """Take the same `count` random rows for every seed, so that runs stay comparable.

    `key` is the setting that gave the count.
    """
    if count is None:
        return np.arange(total)
    if count > total:
        raise SettingsError(
            f"data.{key}={count} is more than the {total} that there are. "
            "Lower it, or drop it to use them all."
        )
    return np.sort(numpy_generator(0, key).permutation(total)[:count])
