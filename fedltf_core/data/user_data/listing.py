"""What a source says it holds, before any image is opened."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Literal

from fedltf_core.data.dataset import Problem
from fedltf_core.errors import DataError, UnexplainedError
from fedltf_core.names import clean_name

SplitName = Literal["train", "val", "test"]

MAX_UNREADABLE = 0.05
SPLIT_NAMES: dict[str, SplitName] = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val", "dev": "val", "eval": "val",
    "test": "test", "testing": "test", "holdout": "test",
}  # fmt: skip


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
    votes: str = ""
    ballots: tuple[str, ...] = ()  # One label for each vote, the commonest first.
    likely_group: str = ""  # Its cell in the table's column that looks like a patient's id.


@dataclass
class Listing:
    """A source's images, and what is to be said of them.

    Attributes:
        problems: The files that it passes over.
        marks: How many images bore each mark that means no label.
        findings: Whether the labels are findings, as `findings_text` writes them.
        tables: Those that were found in a folder, and give its labels.
        group_columns: The name of the column behind `likely_group`, in each table that has one.
        doubts: What this reading leaves unexplained.
        one_class: The doubt about paths that give a single class, as only a deployed site's may.
    """

    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    marks: Counter[str] = field(default_factory=Counter)
    findings: bool = False
    tables: list[str] = field(default_factory=list)
    group_columns: list[str] = field(default_factory=list)
    doubts: list[UnexplainedError] = field(default_factory=list)
    one_class: list[UnexplainedError] = field(default_factory=list)

    def extend(self, other: "Listing") -> None:
        for each in fields(self):
            own, more = getattr(self, each.name), getattr(other, each.name)
            setattr(self, each.name, own or more if isinstance(own, bool) else own + more)

    def as_test_set(self, prefix: str = "") -> "Listing":
        """Take the test split if there is one, and otherwise all. `prefix` starts each path."""
        chosen = [entry for entry in self.entries if entry.split == "test"] or self.entries
        entries = [replace(each, path=prefix + each.path, split="test") for each in chosen]
        return replace(self, entries=entries, tables=[], group_columns=[])


def split_named_in(name: str) -> SplitName | None:
    """Find the one split that a file or folder is named after, as trainLabels.csv is."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = (re.sub("(list|set|data|labels|images)$", "", word.lower()) for word in words)
    splits = {SPLIT_NAMES[stem] for stem in stems if stem in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def splits_named_in(names: Iterable[str]) -> set[SplitName]:
    """It takes two to tell that names are of splits, since `train` is also a vehicle."""
    return {split for name in names if (split := split_named_in(name))}


def split_among(folders: Sequence[str], label: str) -> SplitName:
    """Return the split of the first of an image's folders that names one, and is not its label."""
    splits = (split_named_in(name) for name in folders if clean_name(name) != label)
    return next(filter(None, splits), "train")


def taken_from(path: str, pattern: str) -> str:
    """Return what a pattern's first group takes from a path, or ""."""
    found = re.search(pattern, clean_name(path))
    return (found and found[1]) or ""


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
