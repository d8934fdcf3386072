"""Trees whose folder names are the labels."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import (
    SPLIT_NAMES,
    UNLABELLED_FOLDERS,
    Entry,
    Listing,
    SplitName,
    require_folder,
)
from fedltf_core.errors import DataError
from fedltf_core.images.files import images_under, is_clutter
from fedltf_core.images.formats import SUPPORTED_NAMES
from fedltf_core.names import clean_name, format_names, name_key
from fedltf_core.settings.schema import DataSettings

_SITE_LIKE = re.compile(r"(site|client|hospital|clinic|cent(er|re)|institution)([ _-].*|\d+|[a-z])")
# Subfolders such as 2023 or batch-2 recur in every class without being classes themselves.
_BATCH_LIKE = re.compile(
    r"(.*\D)?(19|20)\d\d(\D.*|\d{4})?|img|images?|photos?|old|new|raw|extra|more"
    r"|(batch|part|set|day|week|scan|session|run|folder|sub|shard|patient|case)([ _-]?\d+|[ _-].)"
)
_SPLIT_PADDING = re.compile(r"^(seg|data|images?)[ _-]|[ _-]?(set|data|images|split)$")
_OVERRULE_HINT = "If they really are the classes, name them in data.classes."


class _Tree:
    """A folder, and the paths of the images under it. `loose` ones are in no subfolder."""

    def __init__(self, root: Path, images: Sequence[str], prefix: str = "") -> None:
        self.root, self.prefix = root, prefix
        self.loose = [image for image in images if "/" not in image]
        self._inside = defaultdict(list)
        for image in images:
            folder, slash, rest = image.partition("/")
            if slash:
                self._inside[folder].append(rest)

    @property
    def folders(self) -> list[str]:
        """Name the folders that hold images, apart from the one for unlabelled images."""
        return sorted(name for name in self._inside if name_key(name) not in UNLABELLED_FOLDERS)

    def inside(self, folder: str) -> "_Tree":
        return _Tree(self.root / folder, self._inside[folder], f"{self.prefix}{folder}/")

    def add_classes(self, listing: Listing, split: SplitName = "train", site: str = "") -> None:
        """List each folder as a class."""
        for folder in self.folders:
            listing.entries += self._entries(folder, folder, split, site)
        self.add_the_rest(listing, "class", split, site)

    def add_the_rest(
        self, listing: Listing, kind: str, split: SplitName = "train", site: str = ""
    ) -> None:
        """List the unlabelled images, the loose ones and the empty folders."""
        for folder in self._inside.keys() - set(self.folders):
            listing.entries += self._entries(folder, "", split, site)
        listing.problems += [
            Problem(self.prefix + image, f"skipped: it is in no {kind} folder")
            for image in sorted(self.loose)
        ]
        with os.scandir(self.root) as scan:
            others = [e.name for e in scan if e.is_dir() and e.name not in self._inside]
        listing.problems += [
            Problem(self.prefix + name, f"empty {kind}: the folder holds no image")
            for name in sorted(others)
            if not is_clutter(name)
            and name_key(name) not in UNLABELLED_FOLDERS
            and next(images_under(self.root / name), None) is None  # Else it is data.test.
        ]

    def _entries(self, folder: str, label: str, split: SplitName, site: str) -> list[Entry]:
        on_disk = os.path.join(self.root, folder)
        return [
            Entry(
                f"{self.prefix}{folder}/{rest}",
                os.path.join(on_disk, rest),
                "" if _is_unlabelled(rest) else label,
                split,
                site,
            )
            for rest in self._inside[folder]
        ]


def list_folder(settings: DataSettings) -> Listing:
    """List `<class>/<image>`, or `train/`, `val/` and `test/` of that form."""
    tree, listing = _tree(settings), Listing()
    splits = {name: _split_of(name) for name in tree.folders}
    if all(splits.values()) and any(tree.inside(name).folders for name in splits):
        for name, split in splits.items():
            assert split is not None
            _refuse_wrong_layout(tree.inside(name), settings)
            tree.inside(name).add_classes(listing, split)
        tree.add_the_rest(listing, "class")
    else:
        _refuse_wrong_layout(tree, settings)
        tree.add_classes(listing)
    return listing


def list_sites(settings: DataSettings) -> Listing:
    """List `<site>/<class>/<image>`."""
    tree, listing = _tree(settings), Listing()
    sites = {name: tree.inside(name) for name in tree.folders}
    if splits := [name for name in sites if _split_of(name)]:
        raise DataError(
            f"{tree.root} has folders that are splits, not sites: {format_names(splits)}. Use "
            "data=folder for train/ and test/, or name a test set among the sites with data.test."
        )
    if not any(site.folders for site in sites.values()):
        raise DataError(
            f"{tree.root} has no class folders inside its site folders. data=sites reads "
            "<site>/<class>/<image>; for <class>/<image>, use data=folder."
        )
    for name, site in sites.items():
        if _are_splits(site.folders) and not _named_as_classes(site, settings):
            raise DataError(
                f"{site.root} has folders that are splits, not classes: "
                f"{format_names(site.folders)}. "
                "Use data=table with the columns site and split, or put the class folders "
                f"directly in each site and name the test set with data.test. {_OVERRULE_HINT}"
            )
        if len(sites) == 1 and _shared_subfolders(site) and not _named_as_classes(site, settings):
            raise DataError(
                f"{site.root} has folders that look like sites, not classes: "
                f"{format_names(site.folders)}. Name it as data.path. {_OVERRULE_HINT}"
            )
        site.add_classes(listing, site=clean_name(name))
    tree.add_the_rest(listing, "site")
    listing.problems += [
        Problem(entry.path, "skipped: it is in no site folder")
        for entry in listing.entries
        if not entry.site
    ]
    listing.entries = [entry for entry in listing.entries if entry.site]
    return listing


def holds_sites(settings: DataSettings) -> bool:
    """Tell `<site>/<class>/<image>` from the trees that `list_folder` reads."""
    tree = _tree(settings)
    if _named_as_classes(tree, settings) or all(map(_split_of, tree.folders)):
        return False
    return bool(_shared_subfolders(tree))


def list_test_folder(folder: Path, root: Path | None) -> Listing:
    """List `data.test`. Its paths are from the data's root if it lies there."""
    require_folder(folder, "data.test")
    shown = folder.relative_to(root) if root and folder.is_relative_to(root) else folder
    tree, listing = _Tree(folder, list(images_under(folder)), f"{shown.as_posix()}/"), Listing()
    if not tree.folders or _are_splits(tree.folders):
        raise DataError(
            f"data.test={folder} has no class folders with images. "
            "Name a folder of the form <class>/<image>."
        )
    tree.add_classes(listing, "test")
    return listing


def _tree(settings: DataSettings) -> _Tree:
    root = settings.path
    assert root is not None
    require_folder(root, "data.path")
    if settings.test == root:
        raise DataError("data.test is data.path itself. Name other images, or drop data.test.")
    tree = _Tree(root, list(images_under(root, without=settings.test)))
    if tree.loose and not tree.folders:
        raise DataError(
            f"{root} holds images but no class folders. Put each image in a folder named after "
            "its class, or give the labels in a table with data=table data.labels=FILE."
        )
    if not tree.folders:
        raise DataError(
            f"{root} holds no class folder with a {', '.join(SUPPORTED_NAMES)} image. "
            "Name a folder that does."
        )
    return tree


def _refuse_wrong_layout(tree: _Tree, settings: DataSettings) -> None:
    """Refuse to take a folder's splits or sites for its classes."""
    if _named_as_classes(tree, settings):
        return
    folders = tree.folders
    classes = set(map(name_key, folders))
    holds_the_classes = any(
        _split_of(name) and classes & set(map(name_key, tree.inside(name).folders))
        for name in folders
    )
    if holds_the_classes:
        raise DataError(
            f"{tree.root} has a split among its class folders. Move the classes into train/, "
            "or name that split with data.test."
        )
    if _are_splits(folders):
        raise DataError(
            f"{tree.root} has folders that are splits, not classes: {format_names(folders)}. "
            "data=folder reads train/<class>/<image> with no other folder beside train, val and "
            f"test. For labels in a table, use data=table. {_OVERRULE_HINT}"
        )
    if any(_are_splits(tree.inside(name).folders) for name in folders):
        raise DataError(
            f"{tree.root} has splits inside {format_names(folders)}. data=folder reads "
            f"train/<class>/<image>; any other order needs data=table. {_OVERRULE_HINT}"
        )
    if below := _shared_subfolders(tree):
        raise DataError(
            f"{tree.root} has folders that look like sites, not classes: "
            f"{format_names(folders)} hold {format_names(below)}. Use data=sites. {_OVERRULE_HINT}"
        )


def _split_of(folder: str) -> SplitName | None:
    return SPLIT_NAMES.get(_SPLIT_PADDING.sub("", name_key(folder)))


def _shared_subfolders(tree: _Tree) -> list[str]:
    """Name what recurs inside the folders as classes do inside sites, if they hold little else."""
    children = [tree.inside(name) for name in tree.folders]
    if sum(not child.loose for child in children) <= len(children) / 2:
        return []
    below = Counter(name_key(name) for child in children for name in child.folders)
    named_as_sites = all(_SITE_LIKE.fullmatch(name_key(name)) for name in tree.folders)
    shared = [
        name for name, count in below.items() if count > 1 and not _BATCH_LIKE.fullmatch(name)
    ]
    return sorted(below) if named_as_sites or len(shared) > 1 else []


def _are_splits(folders: Sequence[str]) -> bool:
    """One such name alone can be a class, as `train` is among vehicles."""
    return len({_split_of(name) for name in folders} - {None}) > 1


def _named_as_classes(tree: _Tree, settings: DataSettings) -> bool:
    named = set(map(name_key, settings.classes or ()))
    return bool(named) and named.issuperset(map(name_key, tree.folders))


def _is_unlabelled(path: str) -> bool:
    return any(name_key(folder) in UNLABELLED_FOLDERS for folder in path.split("/")[:-1])
