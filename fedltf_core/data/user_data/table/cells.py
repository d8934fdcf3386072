"""A table's cells and the images that they name, before any column has a meaning."""

import hashlib
import re
import shutil
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from filelock import FileLock

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import SPLIT_NAMES, Entry, split_named_in, splits_named_in
from fedltf_core.data.user_data.table.finder import FileFinder
from fedltf_core.data.user_data.table.traits import ColumnTraits
from fedltf_core.errors import DataError
from fedltf_core.events import Event, emit
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.storage.files import private_folder
from fedltf_core.tables import read_table
from fedltf_core.tables.table import Hints, Table
from fedltf_core.targets import findings_text, read_findings

_SAMPLED_ROWS = 2000
_MOST_LISTS = 20
_OF_SPLITS = re.compile("split|partition", re.IGNORECASE)
_CHECKSUM = "crc32"


@dataclass(frozen=True)
class Cells:
    """A table, with the images that its cells name.

    `files_for` gives a cell's images, and most cells of `column` have some.
    """

    file: Path
    table: Table
    files_for: Callable[[str], list[str]]
    column: int | None
    names_folders: bool = False

    @property
    def is_bare_list(self) -> bool:
        return len(self.table.header) == 1

    def images_by_row(self, among: int) -> dict[int, str]:
        """Return an image for each of a sample of the rows. The folder has `among` images."""
        rows = self.table.rows
        if self.column is None:
            return {}
        sample = range(0, len(rows), max(1, len(rows) // _SAMPLED_ROWS))
        cells = {row: rows[row][1][self.column] for row in sample}
        # Any few numbers, such as counts, fit files that are called 1.png and so on.
        is_few = len(rows) < among / 5 and not split_named_in(self.file.name)
        if is_few and all(map(str.isdigit, cells.values())):
            return {}
        named = {row: paths[0] for row, cell in cells.items() if (paths := self.files_for(cell))}
        return named if len(set(named.values())) > max(1, len(sample) / 20) else {}


def read_cells(file: Path, folder: str, finder: FileFinder, settings: DataSettings) -> Cells:
    """Rows name folders if they name no files, or several each. `folder` is the table's own."""
    named = settings.columns

    def read(files_for: Callable[[str], list[str]]) -> tuple[Table, ColumnTraits, int | None]:
        hints = Hints(
            (named.path or "path", named.label or "label"),
            lambda cell: bool(format_by_suffix(cell.strip()) or files_for(cell)),
            words_apart=True,
        )
        traits = ColumnTraits(table := read_table(file, encoding=settings.encoding, hints=hints))
        return table, traits, None if table.images else traits.column_of_images(files_for)

    def in_folders(cell: str) -> list[str]:
        return [path for paths in finder.in_folder(cell) for path in paths]

    table, traits, column = read(files_for := cache(partial(finder.files_for, folder=folder)))
    is_unclear = column is None or any(files_for(cell)[1:] for cell in traits.sample(column))
    if is_unclear and not table.images:
        other, traits, at = read(in_folders)
        # A column of labels names the class folders too, but each of them many times.
        least = max(1, len(other.rows) / 4)
        if at is not None and column in (None, at) and len(traits.values(at)) > least:
            return Cells(file, with_split_folders(other, at), in_folders, at, names_folders=True)
    table = with_side_lists(file, table, settings.encoding)
    return Cells(file, with_split_folders(table, column), files_for, column)


def with_side_lists(file: Path, table: Table, encoding: str | None) -> Table:
    """Add a column for each list beside the file that has the very ids of its first column.

    A table that only numbers its images takes any such list, and another only one of splits.
    A list whose ids are just such a column's values gives their names.
    """
    ids = {cells[0] for _, cells in table.rows}
    only_numbers = table.header == ["1", "2"] and all(map(str.isdigit, ids))
    only_numbers = only_numbers and len({cells[1] for _, cells in table.rows}) == len(table.rows)
    others = sorted(set(file.parent.glob(f"*{file.suffix}")) - {file}) if file.suffix else []
    lists = {
        other.stem: _values_by_id(other, ids, encoding)
        for other in [x for x in others if only_numbers or _OF_SPLITS.search(x.stem)][:_MOST_LISTS]
    }
    columns = {name: values for name, values in lists.items() if ids and values.keys() == ids}
    for name, values in columns.items():
        used = set(values.values())
        legends = [each for each in lists.values() if each.keys() == used]
        if len(legends) == 1 and not _OF_SPLITS.search(name):
            columns[name] = {key: legends[0][value] for key, value in values.items()}
    if not columns:
        return table
    rows = [(n, [*cells, *(x[cells[0]] for x in columns.values())]) for n, cells in table.rows]
    return replace(table, header=[*table.header, *columns], rows=rows)


def with_split_folders(table: Table, paths: int | None) -> Table:
    """Add the column `folder`, if only the paths tell of several splits."""
    if paths is None:
        return table
    folders = (re.split(r"[/\\]", cells[paths].lower())[:-1] for _, cells in table.rows)
    splits = [next((name for name in each if name in SPLIT_NAMES), "") for each in folders]
    traits = ColumnTraits(table)
    if len(splits_named_in(set(splits))) < 2 or {"split", "folder"} & set(traits.names):
        return table
    if any(map(traits.is_split, range(len(table.header)))):
        return table
    rows = [(n, [*cells, split]) for (n, cells), split in zip(table.rows, splits, strict=True)]
    return replace(table, header=[*table.header, "folder"], rows=rows)


def _values_by_id(file: Path, ids: set[str], encoding: str | None) -> dict[str, str]:
    """Return nothing unless the file is a list of different ids, each with one value."""
    with suppress(DataError):
        hints = Hints(names_image=lambda cell: cell in ids or cell.isdigit(), words_apart=True)
        table = read_table(file, encoding=encoding, hints=hints)
        values = {cells[0]: cells[-1] for _, cells in table.rows}
        return values if len(table.header) == 2 and len(values) == len(table.rows) else {}
    return {}


def unpack(
    table: Path, column: int, images: Callable[[], Iterator[bytes]], count: int, cache: Path
) -> list[str]:
    """Return a file in the cache for each of the `count` rows. A table is unpacked only once."""
    with table.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:24]
    folder = cache / "unpacked" / "v1" / f"{digest}-{column}"
    partial = folder.with_suffix(".partial")
    try:
        private_folder(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder, count):
                shutil.rmtree(folder, ignore_errors=True)
                partial.mkdir(exist_ok=True)
                for row, content in enumerate(images()):
                    (partial / str(row)).write_bytes(content)
                    if row % 256 == 0:
                        emit(Event("tick", "Unpacking", row / count))
                (partial / _CHECKSUM).write_text(_checksum(partial, count))
                partial.rename(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise DataError(
            f"The images of {table} cannot be unpacked into {cache} ({error.strerror}). Make room "
            "there, or set FEDLTF_CACHE to another folder."
        ) from error
    return [f"{folder}/{row}" for row in range(count)]


def _is_whole(folder: Path, count: int) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder, count).encode()
    except FileNotFoundError:
        return False


def _checksum(folder: Path, count: int) -> str:
    checksum = 0
    for row in range(count):
        checksum = zlib.crc32((folder / str(row)).read_bytes(), checksum)
    return str(checksum)


@dataclass(frozen=True, slots=True)
class Vote:
    """One label for an image. `entry` has it, or none; `rater` is None if the table names none."""

    line: int
    entry: Entry
    rater: str | None


def merge_votes(votes: Sequence[Vote], key: Callable[[str], str], problems: list[Problem]) -> Entry:
    """Take the commonest label, and none on a tie."""
    entry = votes[0].entry
    if len(votes) == 1:
        return entry
    given = [vote for vote in votes if vote.entry.label]
    spelling = {key(vote.entry.label): vote.entry.label for vote in given}
    # A rater whose row is repeated has still one vote.
    cast = dict.fromkeys((vote.rater or vote.line, key(vote.entry.label)) for vote in given)
    ranked = Counter(label for _, label in cast).most_common()
    is_tie = len(ranked) > 1 and ranked[0][1] == ranked[1][1]
    label = "" if is_tie or not ranked else spelling[ranked[0][0]]
    if votes[0].rater is None:
        lines = f"lines {format_names([str(vote.line) for vote in votes])} of the table"
        names = " and ".join(map(repr, spelling.values()))
        used = f"used as {label!r}" if label else "used without a label"
        how = f"{lines} label it {names}; {used}" if ranked[1:] else f"it is on {lines}; used once"
        problems.append(Problem(entry.path, f"duplicate: {how}"))
    shown = votes[0].rater is not None or len(ranked) > 1
    tally = "; ".join(f"{spelling[each]}: {count}" for each, count in ranked) if shown else ""
    ballots = tuple(spelling[each] for each, count in ranked for _ in range(count) if shown)
    return replace(entry, label=label, votes=tally, ballots=ballots)


def merge_findings(votes: Sequence[Vote]) -> Entry:
    """Give a rater the findings of all their rows, and the image those of most of its raters."""
    by_rater = defaultdict(list)
    for vote in votes:
        by_rater[vote.rater].append(vote.entry.label)
    labels = [_joined(own, by_majority=False) for own in by_rater.values()]
    return replace(votes[0].entry, label=_joined(labels, by_majority=True))


def _joined(labels: Sequence[str], *, by_majority: bool) -> str:
    if len(labels) == 1:
        return labels[0]
    spelt = dict[str, str]()
    read = [
        ({spelt.setdefault(class_key(n), n): x for n, x in own.items()}, rest)
        for own, rest in map(read_findings, filter(None, labels))
    ]
    marks = {}
    for name in spelt.values():
        cast = Counter(own.get(name, rest) for own, rest in read)
        if not by_majority or cast[1] != cast[0]:
            marks[name] = int(cast[1] > cast[0] * by_majority)
    # After a tie, the findings that no rater named can no longer be told from the one in doubt.
    is_whole = len(marks) == len(spelt) and any(rest == 0 for _, rest in read)
    return findings_text(marks, is_whole=is_whole)
