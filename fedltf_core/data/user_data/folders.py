"""Folders of images, whose subfolders' names are the labels unless a table there gives them."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import (
    SPLIT_NAMES,
    Listing,
    SplitName,
    require_folder,
    split_named_in,
)
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.data.user_data.table.search import (
    list_tables_in,
    tables_beside_classes,
    unused_table_warning,
)
from fedltf_core.data.user_data.tree import Tree
from fedltf_core.errors import DataError
from fedltf_core.images.formats import SUPPORTED_NAMES
from fedltf_core.names import clean_name, format_names, name_key
from fedltf_core.settings.schema import DataSettings
from fedltf_core.tables import format_by_suffix

_SITE_LIKE = re.compile(r"(site|client|hospital|clinic|cent(er|re)|institution)([ _-].*|\d+|[a-z])")
# Subfolders such as 2023 or batch-2 recur in every class without being classes themselves.
_BATCH_LIKE = re.compile(
    r"(.*\D)?(19|20)\d\d(\D.*|\d{4})?|img|images?|photos?|old|new|raw|extra|more"
    r"|(batch|part|set|day|week|scan|session|run|folder|sub|shard|patient|case)([ _-]?\d+|[ _-].)"
)
_SPLIT_PADDING = re.compile(r"^(seg|data|images?)[ _-]|[ _-]?(set|data|images|split)$")
# Names that say only that a folder holds images, or one part of them.
_PLAIN_NAME = re.compile(
    r"images?|imgs?|data|media|originals?|files|uploads?|jpe?g|png|dicom"
    r"|(.*[ _-])?(images?|imgs?|part|batch|folder)[ _-]?\d+"
)
_OVERRULE_HINT = "If they really are the classes, name them in data.classes."


def list_folder(settings: DataSettings, cache: Path) -> Listing:
    """List `<class>/<image>`, `train/`, `val/` and `test/` of that form, or a table's images."""
    root, listing = settings.path, Listing()
    assert root is not None
    if root.is_file() and (packed := format_by_suffix(root)) and packed.holds_images:
        return TableReader(settings, root.parent, cache).read(root)
    tree, reader = _tree(settings, listing), TableReader(settings, root, cache)
    if settings.reader_version > 1 and _has_class_folders(tree, settings):
        listing.warnings += map(unused_table_warning, tables_beside_classes(reader))
    elif settings.reader_version > 1 and (found := list_tables_in(reader, listing.warnings)):
        return found
    try:
        _add_class_folders(tree, settings, listing)
    except DataError as error:  # What was said of a table may be the real cause.
        raise DataError(" ".join([str(error), *listing.warnings])) from None
    return listing


def list_sites(settings: DataSettings, cache: Path) -> Listing:
    """List `<site>/<class>/<image>`."""
    tree = _tree(settings, listing := Listing())
    _require_folders(tree)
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


def folder_kind(settings: DataSettings) -> Literal["sites", "classes", "images"]:
    """Say what the folders of `data.path` stand for. Those of `images` give no labels."""
    tree = _tree(settings, Listing())
    if not _has_class_folders(tree, settings):
        return "sites" if len(tree.folders) == 1 and _shared_subfolders(tree) else "images"
    if _named_as_classes(tree, settings) or all(map(_split_of, tree.folders)):
        return "classes"
    return "sites" if _shared_subfolders(tree) else "classes"


def list_test_folder(settings: DataSettings, cache: Path) -> Listing:
    """List `data.test` as a folder. Its paths are from the data's root if it lies there."""
    folder, root, listing = settings.test, settings.path, Listing()
    assert folder is not None
    require_folder(folder, "data.test")
    shown = folder.relative_to(root) if root and folder.is_relative_to(root) else folder
    tree = Tree.of(folder, settings, listing, f"{shown.as_posix()}/")
    if settings.reader_version > 1 and not _has_class_folders(tree, settings):
        reader = TableReader(settings, folder, cache, lenient=True)
        if found := list_tables_in(reader, listing.warnings):
            return found.as_test_set(tree.prefix)
    if not tree.folders or _are_splits(tree.folders):
        raise DataError(
            f"data.test={folder} has no class folders with images. "
            "Name a folder of the form <class>/<image>, or a table."
        )
    tree.add_classes(listing, "test")
    return listing


def _tree(settings: DataSettings, listing: Listing) -> Tree:
    assert settings.path is not None
    require_folder(settings.path, "data.path")
    if settings.test == settings.path:
        raise DataError("data.test is data.path itself. Name other images, or drop data.test.")
    return Tree.of(settings.path, settings, listing)


def _add_class_folders(tree: Tree, settings: DataSettings, listing: Listing) -> None:
    _require_folders(tree)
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


def _require_folders(tree: Tree) -> None:
    if tree.loose and not tree.folders:
        raise DataError(
            f"{tree.root} holds images but no class folders. Put each image in a folder named "
            "after its class, or give the labels in a table with data=table data.labels=FILE."
        )
    if not tree.folders:
        raise DataError(
            f"{tree.root} holds no class folder with a {', '.join(SUPPORTED_NAMES)} image. "
            "Name a folder that does."
        )


def _has_class_folders(tree: Tree, settings: DataSettings) -> bool:
    """Tell whether there are several folders, here or in a split, whose names could be labels."""
    splits = [name for name in tree.folders if split_named_in(name)]
    others = [name for name in tree.folders if name not in splits]
    if tree.folders and _named_as_classes(tree, settings):
        return True
    if len(tree.folders) > 1 and not all(_PLAIN_NAME.fullmatch(name_key(name)) for name in others):
        return True
    return any(_has_class_folders(tree.inside(name), settings) for name in splits)


def _refuse_wrong_layout(tree: Tree, settings: DataSettings) -> None:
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


def _shared_subfolders(tree: Tree) -> list[str]:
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


def _named_as_classes(tree: Tree, settings: DataSettings) -> bool:
    named = set(map(name_key, settings.classes or ()))
    return bool(named) and named.issuperset(map(name_key, tree.folders))
