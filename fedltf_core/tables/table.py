"""A table of text, and how its header is told from the titles above it."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from itertools import islice
from pathlib import Path

from fedltf_core.errors import DataError, UnexplainedError

MAX_TABLE_BYTES = 512 << 20
MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_CELLS = 200_000_000
HEADER_WITHIN_ROWS = 100
NOT_CALCULATED = "#NOT CALCULATED"  # The cell of a formula whose value the file does not hold.

_IMAGE_HEADING = re.compile(r"(image|img|file|photo|picture)?_?(id|name|path|file)?")

Row = tuple[int, list[str]]


class NoTableError(UnexplainedError):
    """A file is not meant as a table of images and labels."""


@dataclass(frozen=True)
class Table:
    """A table's cells. Blank rows, comments and repeats of the header are left out.

    Attributes:
        header: A table without one has the columns 1, 2 and so on.
        rows: Each row's line or number in the file, and a cell for each column.
        images: For each column that holds images themselves, gives their files' bytes, one for
            each row. The column's cells are then names for those files.
    """

    header: list[str]
    rows: list[Row]
    notes: tuple[str, ...] = ()
    images: Mapping[str, Callable[[], Iterator[bytes]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Hints:
    """What a caller knows of a table.

    Attributes:
        columns: A row that has all these names is the header.
        names_image: Says whether a cell names an image. Otherwise the header is above the first.
        words_apart: In a list of `path label` lines, a label's words may be columns of their own.
    """

    columns: Collection[str] = ("path", "label")
    names_image: Callable[[str], bool] = lambda _: False
    words_apart: bool = False

    def is_header(self, cells: Sequence[str]) -> bool:
        return set(map(column_name, self.columns)) <= set(map(column_name, cells))

    def is_data(self, cells: Sequence[str]) -> bool:
        return _filled(cells) > 1 and any(map(self.names_image, cells))


def column_name(cell: str) -> str:
    """Return what the spellings of a heading have in common."""
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("#").strip().casefold())


def locate_header(top: Sequence[Sequence[str]], hints: Hints) -> tuple[int, bool]:
    """Return where the table starts among its first rows, and whether that row is a header."""
    for at, cells in enumerate(top):
        if hints.is_header(cells):
            return at, True
    start = next((at for at, cells in enumerate(top) if hints.is_data(cells)), None)
    if start is None and (listed := _bare_list(top, hints)):
        return listed
    if start is None:
        return max(range(len(top)), key=lambda at: _filled(top[at]), default=0), True
    # Headings such as 0 and 1 can be the names of images too.
    if (first := column_name(top[start][0])) and _IMAGE_HEADING.fullmatch(first):
        return start, True
    column = next(at for at, cell in enumerate(top[start]) if hints.names_image(cell))
    above = [at for at in range(start) if _filled(top[at]) > 1 and _filled(top[at][column:][:1])]
    above = [at for at in above if not _is_remark(top[at], top[start], column)]
    for at in reversed(above):
        has_digit = bool(re.search(r"\d", top[at][column]))
        like_data = _is_like_data(top[at], top[start:], column)
        like_an_id = has_digit and _is_like_an_id(top[at][column], top[start:], column)
        if not (like_an_id or (like_data and (has_digit or at != above[0]))):
            return at, True
        start = at  # A row whose file is missing.
    return start, False


def _bare_list(top: Sequence[Sequence[str]], hints: Hints) -> tuple[int, bool] | None:
    """Find a single column of images. A line above the first is its heading."""
    rows = [at for at, cells in enumerate(top) if _filled(cells) and not cells[0].startswith("#")]
    named = [at for at in rows if hints.names_image(top[at][0])]
    return (rows[0], rows[0] not in named) if len(named) > max(1, len(rows) / 2) else None


def _is_remark(cells: Sequence[str], first_row: Sequence[str], image_column: int) -> bool:
    """A line that starts with # is a header only if it fits the rows, as `#file,kind` does."""
    if not cells[0].startswith("#") or cells[0].strip() == "#":
        return False
    is_heading = re.search("image|img|file|photo|path|name$|id$", column_name(cells[image_column]))
    return len(cells) != len(first_row) or not is_heading


def _is_like_an_id(cell: str, below: Sequence[Sequence[str]], column: int) -> bool:
    """Say whether a cell has the form of those below it, as 99 has, and `md5hash` has not."""

    def form(text: str) -> str:
        return re.sub(r"\d+", "0", re.sub(r"^[0-9a-f-]{8,}", "0", text.strip().lower()))

    return "/" in cell or any(form(cell) == form(row[column]) for row in below if row[column:])


def _is_like_data(cells: Sequence[str], below: Sequence[Sequence[str]], image_column: int) -> bool:
    """Say whether a row has a value that recurs below it, or nothing but units beside its image."""
    others = [(at, cell) for at, cell in enumerate(cells) if at != image_column and cell.strip()]
    if not any(re.search(r"\w", cell) for _, cell in others):
        return True
    is_headed = _IMAGE_HEADING.fullmatch(column_name(cells[image_column]))
    return not is_headed and any(row[at : at + 1] == [cell] for at, cell in others for row in below)


def from_rows(file: Path, header: Sequence[str] | None, rows: Iterable[Row]) -> Table:
    """Make a table of the rows below a header, refusing those that do not fit it."""
    kept = list(islice(rows, MAX_TABLE_ROWS + 1))
    if header is None:
        width = next((len(cells) for _, cells in kept if _filled(cells) > 1), int(bool(kept)))
        names = [str(number + 1) for number in range(width)]
    else:
        names = list(header) if _filled(header) else []
    require_within_limits(file, rows=len(kept), columns=len(names))
    table = Table(names, [])
    for line, cells in kept:
        is_long = bool("".join(cells[len(names) :]).strip())
        is_comment = "".join(cells[:1]).startswith("#") and (
            is_long or _filled(cells) == 1 < len(names)
        )
        if is_comment or cells == header or not "".join(cells).strip():
            continue
        if is_long:
            raise DataError(
                f"{file}, line {line}, has {len(cells)} cells under a header of {len(names)}. "
                "Put quotes around a path or label that holds the separator."
            )
        table.rows.append((line, cells[: len(names)] + [""] * (len(names) - len(cells))))
    return table


def from_records(file: Path, records: Sequence[Mapping[str, str]]) -> Table:
    """Make a table with a column for each key that any record has."""
    header = list(dict.fromkeys(key for each in records for key in each))
    require_within_limits(file, rows=len(records), columns=len(header))
    rows = ((n, [each.get(key, "") for key in header]) for n, each in enumerate(records, start=1))
    return from_rows(file, header, rows)


def as_cell(value: object) -> str:
    """Write a stored value as a spreadsheet shows it. A list of one value is that value."""
    if isinstance(value, float) and value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, list):
        cells = list(map(as_cell, value))
        return json.dumps(cells, ensure_ascii=False) if len(cells) != 1 else cells[0]
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def formula_error(file: Path, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}, has a formula whose value is not stored in the file. Open it in a "
        "spreadsheet program, and save it again."
    )


def require_within_limits(file: Path, *, size: int = 0, rows: int = 0, columns: int = 1) -> None:
    """Refuse a table that is too large. `size` is in bytes, unpacked."""
    if size > MAX_TABLE_BYTES or rows > MAX_TABLE_ROWS or rows * columns > MAX_TABLE_CELLS:
        raise DataError(
            f"{file} is beyond the limit of {MAX_TABLE_ROWS:,} rows, {MAX_TABLE_CELLS:,} cells or "
            f"{MAX_TABLE_BYTES >> 20} MiB unpacked. Drop the columns or rows that the run does "
            "not need."
        )


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
