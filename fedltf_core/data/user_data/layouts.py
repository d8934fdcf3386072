"""The ways in which a user's image files can be laid out, by `data.type`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedltf_core.data.user_data.folders import list_folder, list_sites
from fedltf_core.data.user_data.listing import Entry, Listing, SplitName, require_folder
from fedltf_core.data.user_data.table.reader import list_table
from fedltf_core.errors import DataError
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.groups import DataSettings

PROTOCOL_IMAGES = 32_000
TRAINING_CROP = 224 / 256
_FILES: dict[SplitName, tuple[str, str]] = {
    "train": ("noisy_train_key_list.txt", "noisy_label_kv.txt"),
    "test": ("clean_test_key_list.txt", "clean_label_kv.txt"),
}


def clothing1m_classes(settings: DataSettings) -> tuple[str, ...]:
    """Return the classes of Clothing1M (Xiao et al., 2015), in the order of its label numbers."""
    assert settings.path is not None
    require_folder(settings.path, "data.path")
    return tuple(_lines(settings.path / "category_names_eng.txt"))


def list_clothing1m(settings: DataSettings, cache: Path) -> Listing:
    """Draw the training images before any is opened, since there are a million."""
    root = settings.path
    assert root is not None
    classes = {str(number): name for number, name in enumerate(clothing1m_classes(settings))}
    listing = Listing()
    for split, (key_file, label_file) in _FILES.items():
        labels = {
            " ".join(line.split()[:-1]): line.split()[-1] for line in _lines(root / label_file)
        }
        keys = _lines(root / key_file)
        if split == "train":
            order = numpy_generator(0, "clothing1m").permutation(len(keys))
            keys = [keys[row] for row in order[: settings.train_images or PROTOCOL_IMAGES]]
        for key in keys:
            if labels.get(key) not in classes:
                raise DataError(
                    f"{root / label_file} has no label from 0 to {len(classes) - 1} for {key}. "
                    "Unpack Clothing1M's annotations again."
                )
            listing.entries.append(Entry(key, os.path.join(root, key), classes[labels[key]], split))
    return listing


def _lines(file: Path) -> list[str]:
    if not file.is_file():
        raise DataError(
            f"{file} is missing. data.path must hold Clothing1M's text files beside its images; "
            "its authors hand it out on request."
        )
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _named_classes(settings: DataSettings) -> tuple[str, ...] | None:
    return settings.classes


@dataclass(frozen=True)
class Layout:
    """How one kind of source is read.

    Attributes:
        list_images: Lists the files and their labels, and opens none. Images that lie inside a
            table are unpacked into the cache, whose folder it is given.
        fixed_classes: Gives the classes in order, or None if the labels decide them.
        training_crop: The share of an image's side that the network sees, if not all of it.
    """

    list_images: Callable[[DataSettings, Path], Listing]
    fixed_classes: Callable[[DataSettings], tuple[str, ...] | None] = _named_classes
    training_crop: float | None = None


LAYOUTS = {
    "folder": Layout(list_folder),
    "sites": Layout(list_sites),
    "table": Layout(list_table),
    "clothing1m": Layout(list_clothing1m, clothing1m_classes, TRAINING_CROP),
}
