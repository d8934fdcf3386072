"""Turn a table's rows into images and their labels."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.contents import MASK_FOLDER, Contents, excluding
from fedltf_core.data.user_data.findings import (
    IS_SET,
    are_findings,
    explain_columns,
    from_cell,
    from_columns,
    mark_of,
)
from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.listing import (
    Entry,
    Listing,
    SplitName,
    require_folder,
    split_named_in,
    taken_from,
)
from fedltf_core.data.user_data.table.cells import (
    Cells,
    Vote,
    merge_findings,
    merge_votes,
    read_cells,
    unpack,
)
from fedltf_core.data.user_data.table.columns import ColumnChooser
from fedltf_core.data.user_data.table.finder import FileFinder, narrow, ways_to_tell_apart
from fedltf_core.data.user_data.table.other_columns import Columns
from fedltf_core.errors import DataError, FedLTFError, UnexplainedError
from fedltf_core.images.formats import is_clutter
from fedltf_core.names import class_key, clean_name, format_names, name_key
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables.delimited import line_break_error
from fedltf_core.tables.table import NOT_CALCULATED, NoTableError, Table, formula_error
from fedltf_core.targets import NO_FINDING, means_no_finding

Places = list[tuple[str, str]]  # Each image's path and its file.


def list_table(settings: DataSettings, cache_folder: Path) -> Listing:
    """List the rows of `data.labels`, finding each file under `data.path`."""
    assert settings.labels is not None
    assert settings.path is not None
    if not settings.labels.is_file():
        raise DataError(
            f"data.labels={settings.labels} is not a file. Name a table, such as a CSV file."
        )
    require_folder(settings.path, "data.path")
    contents = Contents(settings.path, settings)
    listing = TableReader(settings, contents, cache_folder).read(settings.labels)
    contents.report_excluded(listing)
    return listing


def list_test_table(settings: DataSettings, cache_folder: Path) -> Listing:
    """List the rows of `data.test`. Its images are under `data.path`, or else beside the table."""
    table, root = settings.test, settings.path
    assert table is not None
    if table == settings.labels:
        raise DataError("data.test is data.labels itself. Name other images, or drop data.test.")

    def listed(folder: Path) -> Listing:
        reader = TableReader(settings, Contents(folder, settings), cache_folder, lenient=True)
        return reader.read(table, None, "test").as_test_set()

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
    """A row's cells by their meaning. `labels` has one for each rater's or finding's column."""

    index: int
    line: int
    written: str
    labels: list[str]
    optional: dict[str, str]


class TableReader:
    """Reads the tables of one folder of images, which it lists at most once."""

    def __init__(
        self, settings: DataSettings, contents: Contents, cache_folder: Path, lenient: bool = False
    ) -> None:
        """With `lenient`, as for a test set, only the path and the label must be there."""
        self._settings, self.contents, self.root = settings, contents, contents.root
        self._cache, self._lenient = cache_folder, lenient
        self._finder, self._rules = FileFinder(contents), LabelRules(settings)
        self.cells, self.open = cache(self._read_cells), cache(self._open)

    def read(
        self, file: Path, split: SplitName | None = None, near: SplitName | None = None
    ) -> Listing:
        """List a table's images. `split` is that of the rows that name none.

        Of several files that fit such a row, one in a folder of the split `near` is taken.
        """
        table, columns = self.open(file)
        listing = Listing(notes=[*table.notes, *columns.notes], warnings=list(columns.warnings))
        listing.doubts += columns.doubts
        if "likely_group" in columns.optional:
            listing.group_columns.append(table.header[columns.optional["likely_group"]].strip())
        pairs, votes = list(self._entries(file, split, near or split, listing)), defaultdict(list)
        by_row, refused = self._labels(table, columns, pairs, listing), 0
        for (row, entry), labels in zip(pairs, by_row, strict=True):
            verdict = row.optional.get("verdict")
            is_refused = verdict is not None and not self._rules.accepts(verdict)
            refused += is_refused
            for number, given in enumerate(labels):
                label = "" if is_refused else given
                if label and self._rules.means_no_label(label):
                    listing.marks[label] += 1
                    label = ""
                rater = f"column {number}" if labels[1:] else row.optional.get("annotator")
                vote = Vote(row.line, replace(entry, label=label), rater)
                votes[entry.path, entry.split, entry.site].append(vote)
        listing.entries = [
            merge_findings(x)
            if listing.findings
            else merge_votes(x, self._rules.key, listing.problems)
            for x in votes.values()
        ]
        if refused:
            listing.notes.append(
                f"{refused:,} rows give no label, as their verdict is not accepted."
            )
        if rated := [each for each in listing.entries if each.votes]:
            listing.notes.append(
                f"{len(rated):,} images take the label of most of their raters. Ties leave "
                f"{sum(not each.label for each in rated):,} of them without a label."
            )
        if any(not each.label for each in rated) and not any(x[0].rater for x in votes.values()):
            listing.warnings.append(
                f"Rows of {file.name} give one image different labels. If each row names one of "
                "its findings, add data.findings=true."
            )
        if columns.form == "one_hot" and (none := sum(not e.label for e in listing.entries)):
            listing.warnings.append(
                f"{none:,} rows of {file.name} have no column set, and so no label. If they are a "
                "class of their own, name it in data.blank_label."
            )
        lists_them = listing.findings and columns.form == "one_column"
        if lists_them and (none := sum(not each.label for each in listing.entries)):
            listing.warnings.append(
                f"{none:,} images of {file.name} have no label. If a blank cell means that there "
                f"is no finding, add 'data.blank_label={NO_FINDING}'."
            )
        return listing

    def _labels(
        self, table: Table, columns: Columns, pairs: list[tuple[_Row, Entry]], listing: Listing
    ) -> list[list[str]]:
        """Return each image's labels, one for each rater, and note whether they are findings."""
        settings = self._settings
        if columns.form == "findings":
            names, cells = [table.header[at] for at in columns.labels], [r.labels for r, _ in pairs]
            listing.findings = True
            explain_columns(cells, settings, listing)
            return [[x] for x in from_columns(names, cells, [e.site for _, e in pairs], settings)]
        pattern = settings.label_pattern
        labels = [[taken_from(e.path, pattern)] if pattern else r.labels or [""] for r, e in pairs]
        counts = Counter(label for each in labels for label in each)
        listing.findings = are_findings(counts, settings, listing)
        if not listing.findings:
            return labels
        spelt = {
            label: label
            if self._rules.means_no_label(label) and not means_no_finding(label)
            else from_cell(label, settings)
            for label in counts
        }
        return [[spelt[label] for label in each] for each in labels]

    def images_named_in(self, file: Path) -> dict[int, str]:
        """Return an image for some rows of any file; nothing unless most rows name one."""
        try:
            return self.cells(file).images_by_row(len(self.contents.images))
        except (FedLTFError, OSError):
            return {}

    def _read_cells(self, file: Path) -> Cells:
        return read_cells(file, self._folder_of(file), self._finder, self._settings)

    def _open(self, file: Path) -> tuple[Table, Columns]:
        cells = self.cells(file)
        if not cells.table.rows:
            raise NoTableError(f"{file} has a header but no rows. Add a row for each image.")
        chooser = ColumnChooser(file, cells.table, cells.files_for, self._settings)
        return cells.table, chooser.choose(self.root, lenient=self._lenient)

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
                labels = [self._rules.label("".join(table.header[at].strip() for at in marked))]
            elif columns.form == "findings":
                labels = [mark_of(cells[at]) for at in columns.labels]
            else:
                labels = [self._rules.label(cells[at]) for at in columns.labels]
            if not any(texts := [cells[at].strip() for at in used]):
                continue
            if NOT_CALCULATED in texts:
                raise formula_error(file, line)
            if any("\n" in text or "\r" in text for text in texts):
                raise line_break_error(file, line)
            optional = {role: cells[at].strip() for role, at in columns.optional.items()}
            yield _Row(index, line, cells[columns.path], labels, optional)

    def _entries(
        self, file: Path, split: SplitName | None, near: SplitName | None, listing: Listing
    ) -> Iterator[tuple[_Row, Entry]]:
        """Give each row its files, split, site and group. One without a file becomes a problem."""
        rows, rules = list(self._rows(file)), self._rules
        has_sites = any(row.optional.get("site") for row in rows)
        sites: dict[str, str] = {}
        for row, places in zip(rows, self._locate(file, rows, near, listing), strict=True):
            said = defaultdict(str, row.optional)
            own_split = rules.split(said["split"]) or split or "train"
            site, truth = clean_name(said["site"]), said["true_label"]
            if isinstance(places, str):
                if not row.written.startswith("#"):  # Else it is a remark.
                    problem = f"line {row.line} of the table: {places}"
                    listing.problems.append(Problem(row.written.strip(), problem, unreadable=True))
                continue
            if has_sites and not site and own_split == "train" and not self._lenient:
                raise DataError(
                    f"{file}, line {row.line}, names no site. Fill the site in on every row."
                )
            for place in places:
                if not is_clutter(posixpath.basename(place[0])):
                    entry = Entry(
                        *place,
                        label="",
                        split=own_split,
                        site=sites.setdefault(name_key(site), site),
                        group=rules.group(said["group"]),
                        true_label="" if rules.means_no_label(truth) else truth,
                        likely_group=rules.group(said["likely_group"]),
                    )
                    yield row, entry

    def _locate(
        self, file: Path, rows: list[_Row], near: SplitName | None, listing: Listing
    ) -> list[Places | str]:
        """Return each row's images, or the reason that it has none."""
        table, columns = self.open(file)
        folder, is_excluded = self._folder_of(file), self.contents.is_excluded
        if images := table.images.get(table.header[columns.path]):
            files = unpack(file, columns.path, images, len(table.rows), self._cache)
            paths = [posixpath.join(folder, file.name, row.written) for row in rows]
            return [
                [] if is_excluded(path) else [(path, files[row.index])]
                for path, row in zip(paths, rows, strict=True)
            ]
        names_folders = self.cells(file).names_folders
        usual = near or split_named_in(file.name) or "train"
        exact = [None if names_folders else self._finder.at_path(r.written, folder) for r in rows]

        def fitting(row: _Row, path: str | None) -> tuple[bool, dict[str, list[str]]]:
            """Say whether anything fits. Each file or folder that is kept has its first image."""
            if names_folders:
                found = self._finder.in_folder(row.written)
            else:
                found = [[each] for each in ([path] if path else self._finder.by_name(row.written))]
            kept = {x[0]: x for each in found if (x := [p for p in each if not is_excluded(p)])}
            split = self._rules.split(row.optional.get("split", "")) or usual
            best = narrow(list(kept), split=split, site=row.optional.get("site", ""))
            return bool(found), {first: kept[first] for first in best}

        fits = list(map(fitting, rows, exact))
        # train/1.png and test/1.png must not both become 1.png.
        folders = defaultdict(set)
        for row, (_, kept) in zip(rows, fits, strict=True):
            if len(kept) == 1:
                folders[min(kept)].add(posixpath.dirname(name_key(row.written).replace("\\", "/")))
        places: list[Places | str] = []
        for row, path, (is_found, kept) in zip(rows, exact, fits, strict=True):
            if len(kept) > 1 or not is_found:
                places.append(self._finder.why_not(row.written.strip(), list(kept)))
            elif kept and not path and len(folders[min(kept)]) > 1:
                places.append(f"no such file, and {min(kept)} fits another row as well")
            else:
                places.append([(p, os.path.join(self.root, p)) for x in kept.values() for p in x])
        searched = [list(kept) for path, (_, kept) in zip(exact, fits, strict=True) if not path]
        listing.doubts += self._doubts_of_files(file, searched)
        return places

    def _doubts_of_files(self, file: Path, found: list[list[str]]) -> Iterator[UnexplainedError]:
        """`found` has the files that fit each row which does not spell out its path."""
        if rivals := [paths for paths in found if paths[1:]]:
            yield UnexplainedError(
                f"Two or more files fit each of {len(rivals):,} rows of {file.name}, as "
                f"{format_names(sorted(rivals[0]), 3)} do. data.exclude leaves the wrong ones out.",
                [excluding(self._settings, each) for each in ways_to_tell_apart(rivals)],
            )
        folders = {posixpath.dirname(paths[0]) for paths in found if paths}
        if len(folders) == 1 and MASK_FOLDER.fullmatch(name_key(posixpath.basename(min(folders)))):
            yield UnexplainedError(
                f"The rows of {file.name} fit only files in {min(folders)}, which is named like a "
                "folder of masks. data.path must hold the images, or be that very folder.",
                [{"data.path": str(self.root.parent)}],
            )
