"""The ways in which a user's image files can be laid out, by `data.type`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedltf_core.data.user_data.clothing1m import TRAINING_CROP, clothing1m_classes, list_clothing1m
from fedltf_core.data.user_data.folders import list_folder, list_sites
from fedltf_core.data.user_data.listing import Listing
from fedltf_core.data.user_data.table.reader import list_table
from fedltf_core.settings.groups import DataSettings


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
