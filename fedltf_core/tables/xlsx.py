"""Excel workbooks."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError
from fedltf_core.names import format_names
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import (
    HEADER_WITHIN_ROWS,
    NOT_CALCULATED,
    Hints,
    Row,
    Table,
    as_cell,
    from_rows,
    locate_header,
    require_within_limits,
)

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_LOOKS = re.compile(
    rb"<((?:\w+:)?(?:fonts|fills|borders|cellStyleXfs|cellStyles|dxfs))\b[^>]*(?<!/)>.*?</\1>",
    re.DOTALL,
)
# A formula that gives an empty text has the type `str`.
_BARE_FORMULA = re.compile(
    rb"<((?:\w+:)?)c (?![^>]*t=.str.)[^>]*?\b(r=.\w+.)[^>]*>\s*<\1f\b(?:[^>]*/>|[^<]*</\1f>)\s*"
    rb"(?:<\1v ?/>|<\1v></\1v>)?\s*</\1c>"
)
_MARKED = rb'<\1c \2 t="str"><\1v>' + NOT_CALCULATED.encode() + rb"</\1v></\1c>"
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, OSError, EOFError, NotImplementedError, RuntimeError),
    *(LookupError, TypeError, ValueError, SyntaxError),
)


def recognises(source: Source) -> bool:
    return source.content.startswith((_ZIP, _OLD_EXCEL))


def read(source: Source, hints: Hints) -> Table:
    from openpyxl import load_workbook  # Slow to import, and most tables are text.

    file, content = source.file, source.content
    if content.startswith(_OLD_EXCEL):
        raise DataError(
            f"{file} is an old or password-protected Excel file. Save it as xlsx or CSV."
        )
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            require_within_limits(file, size=sum(each.file_size for each in archive.infolist()))
            parts = {name: _plain(name, archive.read(name)) for name in archive.namelist()}
        with zipfile.ZipFile(plain := io.BytesIO(), "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, part)
        with warnings.catch_warnings(action="ignore"):  # It misses the styles.
            book = load_workbook(plain, read_only=True, data_only=True)
        sheet, top = _sheet_of_labels(file, book.worksheets, hints)
        # A read-only sheet does not give its merged cells, and any other is slow and large.
        merged = _MERGED_RANGE.findall(parts[sheet._worksheet_path])
        if not top:
            return Table([], [])
        start, has_header = locate_header(top, hints)
        width, skipped = len(top[start]), start + has_header
        # What stands beside the table is no part of it.
        rows = [(n, (cells + [""] * width)[:width]) for n, cells in enumerate(_cells(sheet), 1)]
        _fill_merged(rows, [each.decode() for each in merged], skipped)
        return from_rows(file, top[start] if has_header else None, rows[skipped:])
    except _DAMAGE as error:
        raise DataError(
            f"{file} cannot be read as an xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from error


def _plain(name: str, part: bytes) -> bytes:
    """Rewrite a part so that openpyxl reads its values, and passes over none in silence."""
    if not name.endswith((".xml", ".rels")):
        return part
    if b"<!DOCTYPE" in part.replace(b"\0", b""):
        raise ValueError("it declares XML entities, which are never expanded")
    part = _STRICT.sub(rb"http://schemas.openxmlformats.org/\1/2006/", part)
    if name.endswith("styles.xml"):  # Only the formats of numbers matter, and they tell dates.
        return _LOOKS.sub(b"", part)
    return _BARE_FORMULA.sub(_MARKED, part) if b"f>" in part else part


def _sheet_of_labels(file: Path, sheets: list[Any], hints: Hints) -> tuple[Any, list[list[str]]]:
    """Return the one sheet that lists images, and its first rows."""
    tops = {sheet: list(islice(_cells(sheet), HEADER_WITHIN_ROWS)) for sheet in sheets}
    found = (
        [sheet for sheet, top in tops.items() if any(map(hints.is_header, top))]
        or [sheet for sheet, top in tops.items() if any(map(hints.is_data, top))]
        or [max(tops, key=lambda sheet: len(tops[sheet]))]
    )
    found = [sheet for sheet in found if sheet.sheet_state == "visible"] or found
    if len(found) > 1:
        raise DataError(
            f"{file} has labels on several sheets: {format_names([s.title for s in found])}. "
            "Keep one, or join them on one sheet."
        )
    return found[0], tops[found[0]]


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the table.
    return ([as_cell(value) for value in row] for row in sheet.iter_rows(values_only=True))


def _fill_merged(rows: list[Row], ranges: list[str], skipped: int) -> None:
    """Give each cell of a merged range the value of its first, below the `skipped` rows."""
    from openpyxl.utils.cell import range_boundaries

    for each in ranges:
        left, first, right, last = (bound or 1 for bound in range_boundaries(each))  # From 1.
        if skipped < first <= len(rows):
            value = "".join(rows[first - 1][1][left - 1 : left])
            for _, cells in rows[first - 1 : last]:
                cells[left - 1 : right] = [value] * len(cells[left - 1 : right])
