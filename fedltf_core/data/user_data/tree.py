"""A folder of images, by the names of its subfolders."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.contents import Contents
from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.listing import Entry, Listing, SplitName
from fedltf_core.images.formats import images_under, is_clutter
from fedltf_core.settings.groups import DataSettings


class Tree:
    """A folder, and the paths of the images under it. `loose` ones are in no subfolder."""

    def __init__(self, root: Path, images: Sequence[str], rules: LabelRules, prefix: str) -> None:
        self.root, self.prefix, self._rules = root, prefix, rules
        self.loose = [image for image in images if "/" not in image]
        self._inside = defaultdict(list)
        for image in images:
            folder, slash, rest = image.partition("/")
            if slash:
                self._inside[folder].append(rest)

    @classmethod
    def of(cls, contents: Contents, settings: DataSettings, prefix: str = "") -> Self:
        return cls(contents.root, contents.images, LabelRules(settings), prefix)

    @property
    def folders(self) -> list[str]:
        """Name the folders that hold images, apart from those for unlabelled images."""
        return sorted(name for name in self._inside if not self._is_mark(name))

    def inside(self, folder: str) -> "Tree":
        return Tree(
            self.root / folder, self._inside[folder], self._rules, f"{self.prefix}{folder}/"
        )

    def add_classes(self, listing: Listing, split: SplitName = "train", site: str = "") -> None:
        """List each folder as a class."""
        for folder in self.folders:
            self._add(listing, folder, split, site)
        self.add_the_rest(listing, "class", split, site)

    def add_the_rest(
        self, listing: Listing, kind: str, split: SplitName = "train", site: str = ""
    ) -> None:
        """List the unlabelled images, the loose ones and the empty folders."""
        for folder in filter(self._is_mark, self._inside):
            self._add(listing, folder, split, site)
        listing.problems += [
            Problem(self.prefix + image, f"skipped: it is in no {kind} folder")
            for image in sorted(self.loose)
        ]
        with os.scandir(self.root) as scan:
            others = [e.name for e in scan if os.path.isdir(e) and e.name not in self._inside]
        listing.problems += [
            Problem(self.prefix + name, f"empty {kind}: the folder holds no image")
            for name in sorted(others)
            if not is_clutter(name)
            and not self._is_mark(name)
            and next(images_under(self.root / name), None) is None  # Else it is left out.
        ]

    def _add(self, listing: Listing, folder: str, split: SplitName, site: str) -> None:
        on_disk = os.path.join(self.root, folder)
        for rest in self._inside[folder]:
            marks = list(filter(self._is_mark, [folder, *rest.split("/")[:-1]]))
            listing.marks.update(marks[:1])
            path, file = f"{self.prefix}{folder}/{rest}", os.path.join(on_disk, rest)
            listing.entries.append(Entry(path, file, "" if marks else folder, split, site))

    def _is_mark(self, folder: str) -> bool:
        return self._rules.means_no_label(folder)
