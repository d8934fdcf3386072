"""Folders of images, whose subfolders' names are the labels unless a table there gives them."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.contents import Contents, excluding, outline_folders
from fedltf_core.data.user_data.labels import LabelRules, label_patterns
from fedltf_core.data.user_data.listing import (
    SPLIT_NAMES,
    Entry,
    Listing,
    SplitName,
    require_folder,
    split_among,
    split_named_in,
    splits_named_in,
    taken_from,
)
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.data.user_data.table.search import list_tables_in, unused_tables
from fedltf_core.data.user_data.tree import Tree
from fedltf_core.errors import DataError, Reading, UnexplainedError
from fedltf_core.images.formats import SUPPORTED_NAMES
from fedltf_core.names import clean_name, format_names, name_key
from fedltf_core.settings.groups import DataSettings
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
_PARTS_OF_A_SET = re.compile(r"(jpeg)?images|imgs|annotations?|labels")
_OVERRULE_HINT = "If they really are the classes, name them in data.classes."
_FEW_FOLDERS = 4


def list_folder(settings: DataSettings, cache: Path) -> Listing:
    """List `<class>/<image>`, `train/`, `val/` and `test/` of that form, or a table's images."""
    root, passed_over = settings.path, list[str]()
    assert root is not None
    if root.is_file() and (packed := format_by_suffix(root)) and packed.holds_images:
        return TableReader(settings, Contents(root.parent, settings), cache).read(root)
    reader = TableReader(settings, contents := _contents(settings), cache)
    by_folders = settings.label_pattern or _has_class_folders(Tree.of(contents, settings), settings)
    by_column = settings.columns.label and not (settings.test and settings.test.is_file())
    if (by_column or not by_folders) and (found := list_tables_in(reader, passed_over)):
        found.doubts += filter(None, [unused_tables(reader, settings, found)])
        contents.report_excluded(found)
        return found
    return _by_paths(reader, settings, passed_over)


def list_sites(settings: DataSettings, cache: Path) -> Listing:
    """List `<site>/<class>/<image>`."""
    return _by_paths(TableReader(settings, _contents(settings), cache), settings, [])


def folder_kind(settings: DataSettings) -> Literal["sites", "classes", "images"]:
    """Say what the folders of `data.path` stand for. Those of `images` give no labels."""
    tree = Tree.of(_contents(settings), settings)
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
    tree = Tree.of(contents := Contents(folder, settings), settings, f"{shown.as_posix()}/")
    if settings.label_pattern:
        _add_by_pattern(contents, settings, listing, tree.prefix)
        listing.entries = [replace(entry, split="test", site="") for entry in listing.entries]
    else:
        if not _has_class_folders(tree, settings):
            reader = TableReader(settings, contents, cache, lenient=True)
            if found := list_tables_in(reader, listing.warnings):
                return found.as_test_set(tree.prefix)
        if not tree.folders or _are_splits(tree.folders):
            raise DataError(
                f"data.test={folder} has no class folders with images. "
                "Name a folder of the form <class>/<image>, or a table."
            )
        tree.add_classes(listing, "test")
    contents.report(listing, tree.prefix)
    return listing


def _contents(settings: DataSettings) -> Contents:
    assert settings.path is not None
    require_folder(settings.path, "data.path")
    if settings.test == settings.path:
        raise DataError("data.test is data.path itself. Name other images, or drop data.test.")
    return Contents(settings.path, settings, without=settings.test)


def _by_paths(reader: TableReader, settings: DataSettings, passed_over: list[str]) -> Listing:
    """Take the labels from the paths. Whatever does not fit gets the same other readings."""
    contents, listing = reader.contents, Listing()
    tree = Tree.of(contents, settings)
    try:
        if settings.label_pattern:
            _add_by_pattern(contents, settings, listing)
        elif settings.type == "sites":
            _add_sites(tree, settings, listing)
        else:
            _add_class_folders(tree, settings, listing)
    except UnexplainedError as doubt:
        raise _with_other_readings(str(doubt), reader, settings, passed_over) from None
    classes = {entry.label for entry in listing.entries} - {""}
    if len(classes) == 1 and not settings.classes:
        seen = f"The paths give only the class {min(classes)}, and a classifier needs two."
        listing.one_class.append(_with_other_readings(seen, reader, settings, passed_over))
    if odd := _odd_classes(listing, settings):
        listing.doubts.append(_with_other_readings(odd, reader, settings, passed_over))
    elif tables := unused_tables(reader, settings, listing):
        listing.doubts.append(tables)
    listing.doubts += _doubt_outlines(contents, settings)
    listing.warnings += passed_over
    contents.report(listing)
    contents.report_excluded(listing)
    return listing


def _with_other_readings(
    seen: str, reader: TableReader, settings: DataSettings, passed_over: list[str]
) -> UnexplainedError:
    """A table that names the images is likelier to be right than any reading of their paths."""
    others = _other_readings(reader.contents, settings)
    if tables := unused_tables(reader, settings, None):
        return UnexplainedError(
            f"{seen} {tables}", tables.readings, chain(tables.fallbacks, others)
        )
    return UnexplainedError(" ".join([seen, *passed_over]), others)  # A table may be the cause.


def _other_readings(contents: Contents, settings: DataSettings) -> Iterator[Reading]:
    """Yield the other layout, each of a few folders as the root, and the labels in the paths."""
    tree = Tree.of(contents, settings)
    if not settings.label_pattern:
        yield {"data": "folder" if settings.type == "sites" else "sites"}
    splits = {name: split_named_in(name) for name in tree.folders}
    tests = [name for split in ("test", "val") for name in splits if splits[name] == split][:1]
    if tests and not settings.test:
        yield {"data.test": str(tree.root / tests[0])}
    for name in tree.folders if len(tree.folders) <= _FEW_FOLDERS else ():
        is_a_part = splits[name] == "train" or _PLAIN_NAME.fullmatch(name_key(name))
        if tree.inside(name).folders and (is_a_part or len(tree.folders) == 1):
            inner = {"data": "folder", "data.path": str(tree.root / name)}
            yield from (inner | {"data.test": str(tree.root / test)} for test in tests)
            yield inner
    for pattern in label_patterns(contents.images) if not settings.label_pattern else ():
        yield {"data.label_pattern": pattern}


def _odd_classes(listing: Listing, settings: DataSettings) -> str | None:
    """Say why the labels or the sites that the paths gave are none."""
    sites, rules = {entry.site for entry in listing.entries}, LabelRules(settings)
    if len(splits_named_in(sites)) > 1:
        return f"{format_names(sorted(sites))} would be sites, but are named like splits."
    labels = {entry.label for entry in listing.entries if entry.split == "train"} - {""}
    names = [name for name in labels if not rules.is_named_class(name)]
    parts = [name for name in names if _PARTS_OF_A_SET.fullmatch(name_key(name))]
    splits = list(filter(split_named_in, names))
    plain = [name for name in names if _PLAIN_NAME.fullmatch(name_key(name)) or _split_of(name)]
    if parts or len(splits_named_in(splits)) > 1 or len(plain) == len(names) > 1:
        shown = format_names(sorted({*parts, *splits, *plain}))
        return f"{shown} would be classes, but are named like parts of a data set. {_OVERRULE_HINT}"
    return None


def _doubt_outlines(contents: Contents, settings: DataSettings) -> Iterator[UnexplainedError]:
    rules = LabelRules(settings)
    if names := [
        x for x in outline_folders(contents.root, contents.images) if not rules.is_named_class(x)
    ]:
        yield UnexplainedError(
            f"The files in {format_names(names)} have only a few tones, and the names of "
            f"photographs elsewhere, so they may be masks. {_OVERRULE_HINT}",
            [excluding(settings, map(glob.escape, names))],
        )


def _add_by_pattern(
    contents: Contents, settings: DataSettings, listing: Listing, prefix: str = ""
) -> None:
    rules, pattern = LabelRules(settings), settings.label_pattern or ""
    for path in contents.images:
        label, folders = taken_from(prefix + path, pattern), path.split("/")[:-1]
        site = clean_name(folders.pop(0)) if settings.type == "sites" and folders else ""
        split = split_among(folders, label)
        if label and rules.means_no_label(label):
            listing.marks[label] += 1
            label = ""
        if settings.type == "sites" and not (site or prefix):
            listing.problems.append(Problem(path, "skipped: it is in no site folder"))
        else:
            file = os.path.join(contents.root, path)
            listing.entries.append(Entry(prefix + path, file, label, split, site))
    if unfit := [each.path for each in listing.entries if not each.label]:
        if len(unfit) == len(listing.entries):
            raise DataError(f"data.label_pattern fits no path, such as {min(unfit)}. Correct it.")
        listing.notes.append(
            f"data.label_pattern gives no label to {len(unfit):,} images, such as {min(unfit)}."
        )


def _add_sites(tree: Tree, settings: DataSettings, listing: Listing) -> None:
    _require_folders(tree)
    sites = {name: tree.inside(name) for name in tree.folders}
    if splits := [name for name in sites if _split_of(name)]:
        raise UnexplainedError(
            f"{tree.root} has folders that are splits, not sites: {format_names(splits)}."
        )
    if not any(site.folders for site in sites.values()):
        raise UnexplainedError(
            f"{tree.root} has no class folders inside its site folders. data=sites reads "
            "<site>/<class>/<image>; for <class>/<image>, use data=folder."
        )
    for name, site in sites.items():
        shown = f"{format_names(site.folders)}. {_OVERRULE_HINT}"
        if _are_splits(site.folders) and not _named_as_classes(site, settings):
            raise UnexplainedError(f"{site.root} has folders that are splits, not classes: {shown}")
        if len(sites) == 1 and _shared_subfolders(site) and not _named_as_classes(site, settings):
            raise UnexplainedError(f"{site.root} has folders that look like sites: {shown}")
        site.add_classes(listing, site=clean_name(name))
    tree.add_the_rest(listing, "site")
    listing.problems += [
        Problem(entry.path, "skipped: it is in no site folder")
        for entry in listing.entries
        if not entry.site
    ]
    listing.entries = [entry for entry in listing.entries if entry.site]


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
        raise UnexplainedError(
            f"{tree.root} holds images but no class folders. Their labels can come from a folder "
            "for each class, from a table in data.labels, or from data.label_pattern."
        )
    if not tree.folders:
        raise UnexplainedError(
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
        seen = "has a split among its class folders"
    elif _are_splits(folders):
        seen = f"has folders that are splits, not classes: {format_names(folders)}"
    elif any(_are_splits(tree.inside(name).folders) for name in folders):
        seen = f"has splits inside {format_names(folders)}"
    elif below := _shared_subfolders(tree):
        seen = (
            f"has folders that look like sites, not classes: {format_names(folders)} hold "
            f"{format_names(below)}"
        )
    else:
        return
    raise UnexplainedError(f"{tree.root} {seen}. {_OVERRULE_HINT}")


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
