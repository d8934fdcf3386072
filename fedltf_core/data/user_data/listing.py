"""What a source says it holds, before any image is opened."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fedltf_core.data.dataset import Problem
from fedltf_core.errors import DataError

SplitName = Literal["train", "val", "test"]

SPLIT_NAMES: dict[str, SplitName] = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
UNLABELLED_FOLDERS = ("_unlabelled", "_unlabeled")


@dataclass(frozen=True, slots=True)
class Entry:
    """One image. `path` is from the data's root, `file` is absolute, and "" means not given."""

    path: str
    file: str
    label: str
    split: SplitName = "train"
    site: str = ""
    group: str = ""
    true_label: str = ""


@dataclass
class Listing:
    """A source's images, the files that it passes over (`problems`), and notes for the plan."""

    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def require_folder(path: Path, key: str) -> None:
    """Refuse a path that is no folder. `key` is the setting that named it."""
    if path.is_file():
        table = " For a table of labels, use data=table data.labels=FILE."
        raise DataError(
            f"{key}={path} is a file. Name a folder of images, unpacked."
            + (table if key == "data.path" else "")
        )
    if not path.is_dir():
        raise DataError(f"{key}={path} does not exist. Name a folder of images.")
