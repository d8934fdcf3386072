"""What a finished run made of each of a site's images. It stays at the site, for the review."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fedltf_core.errors import DataError
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.storage.migrations import migrated_data, migrated_predictions
from fedltf_core.targets import Predicts, Target, target_of

PREDICTIONS_FILE = "predictions.safetensors"

_TEXTS = ("sites", "paths", "files", "digests")
_ARRAYS = (
    "given",
    "suggested",
    "predicted",
    "runner_up",
    "scores",
    "gaps",
    "held_out",
    "unseen",
    "groups",
)
_VERSION = 2
_PREPROCESSING = TypeAdapter(Preprocessing)


@dataclass(frozen=True)
class Predictions:
    """What a finished run made of each of a site's images.

    Every array has shape (images,), and classes are numbers into the target's `choices`.

    For findings, those from `given` to `gaps` have shape (images, findings).

    Attributes:
        source: The `data` settings by which the site read its images.
        sites, paths: Each image's owner, and its path from the data's root.
        files, digests: Each image's absolute file and its hash; "" in a public data set.
        given: The label in the data, before any review; negative where there is none.
        suggested: The likeliest class, given the image and its label.
        predicted, runner_up: The top two classes, from the image alone. For an unseen image they
            are those that the run's score rests on.
        scores: The probability that the label is wrong.
        gaps: The logit of `predicted` less that of `runner_up`.
        held_out: The images that nothing was trained on.
        unseen: Those that were predicted without their groups: held out, or out of fold.
        groups: Images of one thing have the same number.
    """

    classes: list[str]
    source: dict[str, Any]
    preprocessing: Preprocessing
    sites: list[str]
    paths: list[str]
    files: list[str]
    digests: list[str]
    given: NDArray[np.int64]
    suggested: NDArray[np.int64]
    predicted: NDArray[np.int64]
    runner_up: NDArray[np.int64]
    scores: NDArray[np.float32]
    gaps: NDArray[np.float32]
    held_out: NDArray[np.bool_]
    unseen: NDArray[np.bool_]
    groups: NDArray[np.int64]
    predicts: Predicts = "class"

    @property
    def target(self) -> Target:
        return target_of(self.predicts, self.classes)

    def by_question(self) -> Self:
        """Give each finding of each image a row, as if it were an image with one class."""
        if (count := self.target.questions) == 1:
            return self
        columns: dict[str, Any] = {
            **{
                name: np.repeat(np.array(getattr(self, name), object), count).tolist()
                for name in _TEXTS
            },
            **{name: getattr(self, name).reshape(len(self), -1) for name in _ARRAYS},
        }
        columns["groups"] = columns["groups"] * count + np.arange(count)
        columns["digests"] = [f"{digest}/{n}" for digest in self.digests for n in range(count)]
        for name in _ARRAYS:
            columns[name] = np.broadcast_to(columns[name], (len(self), count)).flatten()
        return replace(self, classes=list(self.target.choices), predicts="class", **columns)

    def __len__(self) -> int:
        return len(self.paths)

    def save(self, folder: Path) -> None:
        # As bytes, since a header's size is limited. JSON escapes names that are not valid text.
        fields = {name: getattr(self, name) for name in ("classes", "predicts", "source", *_TEXTS)}
        texts = json.dumps(fields | {"preprocessing": asdict(self.preprocessing)})
        tensors = {name: torch.tensor(getattr(self, name)) for name in _ARRAYS}
        tensors["texts"] = torch.frombuffer(bytearray(texts.encode()), dtype=torch.uint8)
        write_tensors(folder / PREDICTIONS_FILE, tensors, {"format_version": str(_VERSION)})

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read one site's."""
        tensors, metadata = read_tensors(file := folder / PREDICTIONS_FILE, newest=_VERSION)
        try:
            tensors = migrated_predictions(tensors, metadata)
            fields = json.loads(tensors["texts"].numpy().tobytes())
            fields["source"] = migrated_data(fields["source"])
            fields["preprocessing"] = _PREPROCESSING.validate_python(fields["preprocessing"])
            return cls(**(fields | {name: tensors[name].numpy().copy() for name in _ARRAYS}))
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{file} is damaged. Train again to write it anew.") from error

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Put the sites of one run end to end."""
        columns: dict[str, Any] = {
            **{name: list(chain(*(getattr(part, name) for part in parts))) for name in _TEXTS},
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS},
        }
        lengths = [len(part) for part in parts]
        columns["groups"] += np.repeat(np.cumsum(lengths) - lengths, lengths)
        return replace(parts[0], **columns)
