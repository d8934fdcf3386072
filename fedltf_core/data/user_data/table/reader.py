"""Turn a table's rows into images and their labels."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.labels import LabelRules, several_labels
from fedltf_core.data.user_data.listing import (
    SPLIT_NAMES,
    Entry,
    Listing,
    SplitName,
    require_folder,
    split_named_in,
)
from fedltf_core.data.user_data.table.columns import IS_SET, ColumnChooser, Columns
from fedltf_core.data.user_data.table.finder import FileFinder, narrow
from fedltf_core.data.user_data.table.unpack import unpack
from fedltf_core.data.user_data.table.votes import Vote, merge_votes
from fedltf_core.errors import DataError, suggestion
from fedltf_core.images.files import is_clutter
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.names import class_key, clean_name, name_key
from fedltf_core.settings.schema import DataSettings
from fedltf_core.tables import read_table
from fedltf_core.tables.delimited import line_break_error
from fedltf_core.tables.table import Hints, NoTableError, Table


def list_table(settings: DataSettings, cache_folder: Path) -> Listing:
    """List the rows of `data.labels`, finding each file under `data.path`."""
    assert settings.labels is not None
    assert settings.path is not None
    if not settings.labels.is_file():
        raise DataError(
            f"data.labels={settings.labels} is not a file. Name a table, such as a CSV file."
        )
    require_folder(settings.path, "data.path")
    return TableReader(settings, settings.path, cache_folder).read(settings.labels)


def list_test_table(settings: DataSettings, cache_folder: Path) -> Listing:
    """List the rows of `data.test`. Its images are under `data.path`, or else beside the table."""
    table, root = settings.test, settings.path
    assert table is not None
    if table == settings.labels:
        raise DataError("data.test is data.labels itself. Name other images, or drop data.test.")

    def listed(folder: Path) -> Listing:
        found = TableReader(settings, folder, cache_folder, lenient=True).read(table, None, "test")
        return found.as_test_set()

    if not (root and root.is_dir()):
        return listed(table.parent)
    if table.is_relative_to(root):
        return listed(root)
    # Beside it first: test_images/1.png must win over a training image of the same name.
    with suppress(NoTableError):
        if (found := listed(table.parent)).entries:
            return found
    return listed(root)


@dataclass(frozen=True, slots=True)
class _Row:
    """A row's cells by their meaning. `labels` has one for each rater that has a column."""

    index: int
    line: int
    written: str
    labels: list[str]
    optional: dict[str, str]


class TableReader:
    """Reads the tables of one folder of images, which it lists at most once."""

    def __init__(
        self, settings: DataSettings, root: Path, cache_folder: Path, *, lenient: bool = False
    ) -> None:
        """With `lenient`, as for a test set, only the path and the label must be there."""
        self._settings, self.root, self._cache = settings, root, cache_folder
        self._lenient, self._is_first = lenient, settings.reader_version == 1
        self._finder = FileFinder(root, search=not self._is_first)
        self._rules = LabelRules(settings)
        self.open = cache(self._open)

    def read(
        self, file: Path, split: SplitName | None = None, near: SplitName | None = None
    ) -> Listing:
        """List a table's images. `split` is that of the rows that name none.

        Of several files that fit such a row, one in a folder of the split `near` is taken.
        """
        table, columns = self.open(file)
        listing = Listing(notes=[*table.notes, *columns.notes], warnings=list(columns.warnings))
        votes = defaultdict(list)
        for row, entry in self._entries(file, split, near or split, listing):
            rater = None if self._is_first else row.optional.get("annotator")
            for number, label in enumerate(row.labels):
                if label and self._rules.means_no_label(label):
                    listing.marks[label] += 1
                    label = ""
                name = f"column {number}" if columns.form == "raters" else rater
                vote = Vote(row.line, replace(entry, label=label), name)
                votes[entry.path, entry.split, entry.site].append(vote)
        listing.entries = [
            merge_votes(each, self._rules.key, listing.problems, by_majority=not self._is_first)
            for each in votes.values()
        ]
        listing.several_labels = several_labels({each.label for each in listing.entries} - {""})
        if rated := [each for each in listing.entries if each.votes]:
            listing.notes.append(
                f"{len(rated):,} images take the label of most of their raters. Ties leave "
                f"{sum(not each.label for each in rated):,} of them without a label."
            )
        if columns.form == "one_hot" and (none := sum(not e.label for e in listing.entries)):
            listing.warnings.append(
                f"{none:,} rows of {file.name} have no column set, and so no label. If they are a "
                "class of their own, add a column for it."
            )
        return listing

    def _open(self, file: Path) -> tuple[Table, Columns]:
        named = self._settings.columns
        files_for = cache(partial(self._files_for, self._folder_of(file)))
        hints = Hints(
            (named.path or "path", named.label or "label"),
            lambda cell: bool(format_by_suffix(cell.strip()) or files_for(cell)),
            as_stored=self._is_first,
        )
        table = read_table(file, encoding=self._settings.encoding, hints=hints)
        if not table.rows:
            raise NoTableError(f"{file} has a header but no rows. Add a row for each image.")
        chooser = ColumnChooser(file, table, files_for)
        return table, chooser.choose(named, self.root, lenient=self._lenient)

    def _files_for(self, folder: str, cell: str) -> list[str]:
        path = self._finder.at_path(cell, folder)
        return [path] if path else self._finder.by_name(cell)

    def _folder_of(self, file: Path) -> str:
        """Return the table's folder from the root, or "" if it is not below the root."""
        inside = file.parent != self.root and file.is_relative_to(self.root)
        return file.parent.relative_to(self.root).as_posix() if inside else ""

    def _rows(self, file: Path) -> Iterator[_Row]:
        table, columns = self.open(file)
        used = [columns.path, *columns.labels, *columns.optional.values()]
        for index, (line, cells) in enumerate(table.rows):
            if columns.form == "one_hot":
                marked = [at for at in columns.labels if class_key(cells[at]) in IS_SET]
                labels = ["".join(table.header[at].strip() for at in marked)]
            else:
                labels = [self._rules.label(cells[at]) for at in columns.labels]
            texts = [cells[at].strip() for at in used]
            if not any(texts) or (cells[0].startswith("# ") and not any(labels)):
                continue
            if any("\n" in text or "\r" in text for text in texts):
                raise line_break_error(file, line)
            optional = {role: cells[at].strip() for role, at in columns.optional.items()}
            yield _Row(index, line, cells[columns.path], labels, optional)

    def _entries(
        self, file: Path, split: SplitName | None, near: SplitName | None, listing: Listing
    ) -> Iterator[tuple[_Row, Entry]]:
        """Give each row its file, split, site and group. One without a file becomes a problem."""
        rows = list(self._rows(file))
        has_sites = any(row.optional.get("site") for row in rows)
        sites: dict[str, str] = {}
        for row, place in zip(rows, self._locate(file, rows, near), strict=True):
            own_split, site = _split_of(file, row), clean_name(row.optional.get("site", ""))
            own_split = own_split or split or "train"
            if has_sites and not site and own_split == "train" and not self._lenient:
                raise DataError(
                    f"{file}, line {row.line}, names no site. Fill the site in on every row."
                )
            if isinstance(place, str):
                problem = f"line {row.line} of the table: {place}"
                listing.problems.append(Problem(row.written.strip(), problem, unreadable=True))
            elif not is_clutter(posixpath.basename(place[0])):
                true_label = row.optional.get("true_label", "")
                yield (
                    row,
                    Entry(
                        *place,
                        label="",
                        split=own_split,
                        site=sites.setdefault(name_key(site), site),
                        group=self._rules.group(row.optional.get("group", "")),
                        true_label="" if self._rules.means_no_label(true_label) else true_label,
                    ),
                )

    def _locate(
        self, file: Path, rows: list[_Row], near: SplitName | None
    ) -> list[tuple[str, str] | str]:
        """Return each row's path and file, or the reason that it has none."""
        table, columns = self.open(file)
        folder = self._folder_of(file)
        if images := table.images.get(table.header[columns.path]):
            files = unpack(file, columns.path, images, len(table.rows), self._cache)
            return [(posixpath.join(folder, file.name, r.written), files[r.index]) for r in rows]
        usual = near or split_named_in(file.name) or "train"
        exact = [self._finder.at_path(row.written, folder) for row in rows]
        fitting = [
            [path]
            if path
            else narrow(
                self._finder.by_name(row.written),
                folder=folder,
                split=_split_of(file, row) or usual,
                site=row.optional.get("site", ""),
            )
            for row, path in zip(rows, exact, strict=True)
        ]
        # train/1.png and test/1.png must not both become 1.png.
        folders = defaultdict(set)
        for row, paths in zip(rows, fitting, strict=True):
            if len(paths) == 1:
                folders[paths[0]].add(posixpath.dirname(name_key(row.written).replace("\\", "/")))
        places: list[tuple[str, str] | str] = []
        for row, path, paths in zip(rows, exact, fitting, strict=True):
            if len(paths) != 1:
                places.append(self._finder.why_not(row.written.strip(), paths))
            elif not path and len(folders[paths[0]]) > 1:
                places.append(f"no such file, and {paths[0]} fits another row as well")
            else:
                places.append((paths[0], os.path.join(self.root, paths[0])))
        return places


def _split_of(file: Path, row: _Row) -> SplitName | None:
    if (name := name_key(row.optional.get("split", ""))) and name not in SPLIT_NAMES:
        raise DataError(
            f"{file}, line {row.line}, has the split {row.optional['split']!r}. "
            + suggestion(name, ("train", "val", "test"))
        )
    return SPLIT_NAMES.get(name)
