"""Read a label table's records, however it was saved."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError
from fedltf_core.names import format_names

COLUMNS = ("path", "label", "site", "split", "group", "true_label")
MAX_TABLE_BYTES = 512 << 20
MAX_TABLE_ROWS = 5_000_000

_HEADER_WITHIN_ROWS = 100
_DELIMITERS = ",;\t|"
_SWALLOWED_ROW = re.compile(r"[\r\n].*\.(jpe?g|png|bmp|tiff?|webp)[,;\t|]", re.IGNORECASE)

Row = tuple[int, list[str]]
Record = tuple[int, dict[str, str]]


def read_records(file: Path) -> Iterator[Record]:
    """Yield each row's number and its cells in those of COLUMNS that the table has."""
    content = _content(file)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(
            f"{file} is an old or password-protected Excel file. Save it as xlsx or CSV."
        )
    try:
        is_workbook = content.startswith(b"PK\x03\x04")
        yield from _records(file, _sheet(file, content) if is_workbook else _text(file, content))
    except csv.Error as error:
        raise DataError(
            f"{file} cannot be read as a table ({error}). Look for a quote that is never closed."
        ) from error


def _content(file: Path) -> bytes:
    if file.is_dir() or not file.exists():
        raise DataError(f"data.labels={file} is not a file. Name a CSV, TSV or xlsx table.")
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise _too_large(file)
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_TABLE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{file} is damaged ({error}). Copy or pack it again.") from error
    if len(content) > MAX_TABLE_BYTES:
        raise _too_large(file)
    return content


def _too_large(file: Path) -> DataError:
    return DataError(
        f"{file} is beyond the limit of {MAX_TABLE_ROWS:,} rows or {MAX_TABLE_BYTES >> 20} MiB "
        "unpacked. Drop the columns or rows that the run does not need."
    )


def _text(file: Path, content: bytes) -> Iterator[Row]:
    try:
        text = content.decode(json.detect_encoding(content))  # Knows UTF-8, -16 and -32.
    except UnicodeDecodeError as error:
        if error.encoding != "utf-8" or content.startswith(b"\xef\xbb\xbf"):
            raise DataError(f"{file} is damaged ({error}). Save it again as UTF-8.") from error
        if not content.decode("utf-8", errors="ignore").isascii():
            first = content.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"{file} is UTF-8 but for some lines, first line {first}. Retype the accents "
                "there, and save it as UTF-8."
            ) from error
        text = content.decode("cp1252", errors="replace")
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if max(text.count("\n"), text.count("\r")) > MAX_TABLE_ROWS + _HEADER_WITHIN_ROWS:
        raise _too_large(file)
    # Line by line, so that a stray quote in a title cannot swallow the header.
    lines = io.StringIO(text, newline="")
    seen = []
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_ROWS), start=1):
        readings = {each: next(_reader([line[:100_000]], each)) for each in _DELIMITERS}
        for delimiter, cells in readings.items():
            if _is_header(cells):
                yield number, cells
                reader = _reader(lines, delimiter)
                start = number + 1
                for cells in reader:
                    yield start, cells
                    start = number + reader.line_num + 1
                if _ends_inside_quotes(text, delimiter):
                    raise csv.Error("the file ends inside a quoted cell")
                return
        seen.append(max(readings.values(), key=len))
    raise _no_header(file, seen)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _ends_inside_quotes(text: str, delimiter: str) -> bool:
    """The csv module takes all after an unclosed quote for one cell, and says nothing."""
    last = text.rfind('"')
    return text.count('"') % 2 == 1 and text[:last].rstrip(" ")[-1:] in (delimiter, "\n", "\r")


def _sheet(file: Path, content: bytes) -> Iterator[Row]:
    from openpyxl import load_workbook  # Slow to import, and most tables are text.

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TABLE_BYTES:
                raise _too_large(file)
        sheets = load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets
        tops = {sheet: list(islice(_cells(sheet), _HEADER_WITHIN_ROWS)) for sheet in sheets}
        tables = [sheet for sheet, top in tops.items() if any(map(_is_header, top))]
        tables = [sheet for sheet in tables if sheet.sheet_state == "visible"] or tables
        if not tables:
            raise _no_header(file, [cells for top in tops.values() for cells in top])
        if len(tables) > 1:
            raise DataError(
                f"{file} has labels on several sheets: {format_names([s.title for s in tables])}. "
                "Keep one, or join them on one sheet."
            )
        header = next(n for n, cells in enumerate(tops[tables[0]]) if _is_header(cells))
        width = len(tops[tables[0]][header])
        rows = enumerate((cells[:width] for cells in _cells(tables[0])), start=1)
        yield from islice(rows, header, None)
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, ValueError, SyntaxError) as error:
        raise DataError(
            f"{file} cannot be read as an xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from error


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the table.
    return ([_as_shown(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _as_shown(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("#").strip().casefold())


def _is_header(cells: Sequence[str]) -> bool:
    return {"path", "label"} <= set(map(_column_name, cells))


def _no_header(file: Path, rows: Sequence[Sequence[str]]) -> DataError:
    widest = max(
        ([cell.strip()[:40] for cell in row if cell.strip()] for row in rows), key=len, default=[]
    )
    found = (
        f"It starts with {format_names([repr(cell) for cell in widest])}."
        if widest
        else "It is empty."
    )
    return DataError(
        f"{file} has no header with the columns path and label. {found} Name the column of "
        "image files path, and the column of classes label."
    )


def _records(file: Path, rows: Iterator[Row]) -> Iterator[Record]:
    _, header = next(rows)
    names = [_column_name(cell) for cell in header]
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise DataError(f"{file} has two columns named {twice[0]}. Rename or remove one.")
    positions = {name: names.index(name) for name in COLUMNS if name in names}
    for number, cells in rows:
        if number > MAX_TABLE_ROWS + _HEADER_WITHIN_ROWS:
            raise _too_large(file)
        record = {name: cells[at] if at < len(cells) else "" for name, at in positions.items()}
        is_comment = bool(cells) and cells[0].startswith("# ") and not record["label"].strip()
        if is_comment or cells == header or not "".join(record.values()).strip():
            continue
        if "".join(cells[len(header) :]).strip():
            raise DataError(
                f"{file}, line {number}, has {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a path or label that holds the separator."
            )
        broken = any("\n" in cell.strip() or "\r" in cell.strip() for cell in record.values())
        if broken or any(map(_SWALLOWED_ROW.search, cells)):
            raise DataError(
                f"{file}, line {number}, has a line break inside a cell. "
                "Remove it, or close the quote that opens there."
            )
        yield number, record
