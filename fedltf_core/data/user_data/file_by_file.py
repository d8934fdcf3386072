"""List a private run's images, so that no file decides whether or how another is read.

The usual readers guess the layout from all the names, search for the file that a row means, and
refuse data with a stray class. Here each file stands for itself, and one that does not fit the
named classes is skipped.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.contents import Contents
from fedltf_core.data.user_data.findings import IS_SET
from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.listing import (
    Entry,
    Listing,
    require_folder,
    split_among,
    split_named_in,
    taken_from,
)
from fedltf_core.data.user_data.table.cells import Vote, merge_votes, unpack
from fedltf_core.data.user_data.table.columns import OPTIONAL
from fedltf_core.errors import DataError
from fedltf_core.names import class_key, clean_name, format_names, name_key, naming_files
from fedltf_core.settings.blocks import split_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables import read_table
from fedltf_core.tables.table import Hints, Table, column_name


def list_file_by_file(settings: DataSettings, cache: Path) -> Listing:
    """List a folder of classes or of sites, or a table. `data.classes` must be named."""
    assert settings.path is not None
    require_folder(settings.path, "data.path")
    listing, rules = Listing(), LabelRules(settings)
    contents = Contents(settings.path, settings, without=settings.test)
    if settings.labels:
        _add_rows(settings, rules, cache, contents, listing)
    else:
        _add_folders(settings, rules, contents, listing)
    contents.report_excluded(listing)
    unknown = [e for e in listing.entries if e.label and not rules.is_named_class(e.label)]
    if unknown:
        listing.problems += [
            Problem(e.path, "skipped: data.classes lacks its label") for e in unknown
        ]
        listing.warnings.append(
            f"{len(unknown):,} images are skipped, since data.classes lacks their labels: "
            f"{format_names(sorted({each.label for each in unknown}))}."
        )
    skipped = set(unknown)
    listing.entries = [each for each in listing.entries if each not in skipped]
    return listing


def _add_folders(
    settings: DataSettings, rules: LabelRules, contents: Contents, listing: Listing
) -> None:
    """Read each path as `[site/ or split/]class/.../image`."""
    root, listed = contents.root, set()
    for path in sorted(each for each in contents.every_image if not contents.is_excluded(each)):
        folders, entry = path.split("/")[:-1], Entry(path, os.path.join(root, path), "")
        # Through a link to its folder, one file would be two images.
        if (real := (os.path.realpath(root.joinpath(*folders)), path.rpartition("/")[2])) in listed:
            continue
        listed.add(real)
        may_be_split = folders[1:] and not rules.is_named_class(folders[0])
        if folders and settings.type == "sites":
            entry = replace(entry, site=clean_name(folders.pop(0)))
        elif may_be_split and not settings.label_pattern and (split := split_named_in(folders[0])):
            entry, folders = replace(entry, split=split), folders[1:]
        if settings.label_pattern and (entry.site or settings.type != "sites"):
            label = taken_from(path, settings.label_pattern)
            entry = replace(entry, split=split_among(folders, label))
            listing.entries.append(
                entry if rules.means_no_label(label) else replace(entry, label=label)
            )
        elif not folders:
            listing.problems.append(Problem(path, "skipped: it is in no class folder"))
        elif any(map(rules.means_no_label, folders)):
            listing.entries.append(entry)
        else:
            listing.entries.append(replace(entry, label=folders[0]))
    if masks := contents.masks:
        text = f"{len(masks):,} files look like masks. A private run needs them in data.exclude."
        listing.warnings.append(naming_files(text, format_names(sorted(masks), 5)))


def _add_rows(
    settings: DataSettings, rules: LabelRules, cache: Path, contents: Contents, listing: Listing
) -> None:
    """Read each row by the header alone. Its path must be spelt out from `data.path`."""
    file, named = settings.labels, settings.columns
    assert file is not None
    hints = Hints((named.path or "path",))
    table = read_table(file, encoding=settings.encoding or "utf-8", hints=hints)
    (path_column,) = _columns(table, file, "path", named.path or "path")
    optional = {
        role: _columns(table, file, role, name)
        for role in (*OPTIONAL, "verdict")
        if (name := getattr(named, role) or (role in OPTIONAL and _has(table, role) and role))
        and name != "none"
    }
    if "verdict" in optional and not settings.accepted:
        raise DataError("data.accepted must say which verdicts keep a label. Add it.")
    raters = optional.pop("annotator") if optional.get("annotator", [])[1:] else []
    pattern = settings.label_pattern
    given_in = [] if pattern else raters or _columns(table, file, "label", named.label or "label")
    labels_of = _label_reader(table, rules, given_in)
    images = table.images.get(table.header[path_column])
    unpacked = unpack(file, path_column, images, len(table.rows), cache) if images else []
    votes = defaultdict(list)
    for index, (line, cells) in enumerate(table.rows):
        said = defaultdict(str, {role: cells[at[0]].strip() for role, at in optional.items()})
        path = posixpath.normpath(cells[path_column].strip().replace("\\", "/"))
        on_disk = unpacked[index] if unpacked else os.path.join(settings.path or "", path)
        split = rules.split(said["split"] or "train")
        if not any(map(str.strip, cells)) or contents.is_excluded(path):
            continue
        if os.path.isabs(path) or path.startswith("../") or not os.path.isfile(on_disk):
            problem = f"line {line} of the table: a private run needs its exact path in data.path"
            listing.problems.append(Problem(path, problem, unreadable=True))
        elif split is None or ("site" in optional and split == "train" and not said["site"]):
            problem = f"skipped: line {line} of the table has no site, or an unknown split"
            listing.problems.append(Problem(path, problem))
        else:
            truth = "" if rules.means_no_label(said["true_label"]) else said["true_label"]
            site, group = clean_name(said["site"]), rules.group(said["group"])
            entry = Entry(path, on_disk, "", split, site, group, truth)
            labels = [taken_from(path, pattern)] if pattern else labels_of(cells)
            if "verdict" in optional and not rules.accepts(said["verdict"]):
                labels = [""] * len(labels)
            for number, label in enumerate(labels):
                rater = f"column {number}" if labels[1:] else said.get("annotator")
                given = replace(entry, label="" if rules.means_no_label(label) else label)
                votes[on_disk, split, name_key(site)].append(Vote(line, given, rater))
    listing.entries += [merge_votes(each, rules.key, listing.problems) for each in votes.values()]


def _label_reader(
    table: Table, rules: LabelRules, columns: list[int]
) -> Callable[[list[str]], list[str]]:
    """Several columns are one for each class if they have the classes' names, and else raters."""
    names = {at: table.header[at].strip() for at in columns}
    if columns[1:] and all(map(rules.is_named_class, names.values())):
        return lambda cells: [
            rules.label("|".join(names[at] for at in columns if class_key(cells[at]) in IS_SET))
        ]
    return lambda cells: [rules.label(cells[at]) for at in columns]


def _has(table: Table, name: str) -> bool:
    return column_name(name) in map(column_name, table.header)


def _columns(table: Table, file: Path, role: str, text: str) -> list[int]:
    listed = split_names(text) if role in ("label", "annotator") and not _has(table, text) else None
    names = listed if isinstance(listed, list) else [text]
    if missing := [name for name in names if not _has(table, name)]:
        raise DataError(
            f"{file} has no column {missing[0]!r}, and a private run does not guess one from the "
            f"rows. Set data.columns.{role} to one of {format_names(table.header, 20)}."
        )
    return [list(map(column_name, table.header)).index(column_name(name)) for name in names]
