"""CSV, TSV, and lists of `path label` lines."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError
from fedltf_core.images.formats import SUPPORTED_SUFFIXES
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import (
    HEADER_WITHIN_ROWS,
    Hints,
    Row,
    Table,
    from_rows,
    locate_header,
    require_within_limits,
)

_DELIMITERS = ",;\t|"
_SPACE = " "
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[-+]?\d+)?")
_SUFFIX = "|".join(map(re.escape, sorted(SUPPORTED_SUFFIXES)))
_SWALLOWED_ROW = re.compile(rf"[\r\n].*({_SUFFIX})[,;\t|]", re.IGNORECASE)
# Either part may hold spaces, so the path ends at its suffix.
_PATH_AND_LABEL = re.compile(rf'([^"]*?(?:{_SUFFIX}))(?:\s+([^"]*))?', re.IGNORECASE)
_NUMBER_AND_PATH = re.compile(rf'(\d+)\s+([^"]*(?:{_SUFFIX}))', re.IGNORECASE)


def read(source: Source, hints: Hints) -> Table:
    file, text = source.file, source.text
    require_within_limits(file, rows=max(text.count("\n"), text.count("\r")) - HEADER_WITHIN_ROWS)
    try:
        # Line by line, so that a stray quote in a title cannot swallow the header.
        top = [line[:100_000] for line in islice(io.StringIO(text, newline=""), HEADER_WITHIN_ROWS)]
        delimiter = _delimiter(top, hints)
        start, has_header = locate_header([_cells(line, delimiter) for line in top], hints)
        header = _cells("".join(top[start : start + 1]), delimiter) if has_header else None
        skipped = start + has_header
        lines = islice(io.StringIO(text, newline=""), skipped, None)
        if delimiter == _SPACE and len(header or ()) < 3:
            rows = ((n, _cells(line, _SPACE)) for n, line in enumerate(lines, start=skipped + 1))
            table = from_rows(file, header, rows if header else _with_names_whole(list(rows)))
            table = _with_words_apart(table) if hints.words_apart and not header else table
        else:
            table = from_rows(file, header, _rows(file, lines, delimiter, skipped))
        if _ends_inside_quotes(text, delimiter):
            raise csv.Error("the file ends inside a quoted cell")
    except csv.Error as error:
        raise DataError(
            f"{file} cannot be read as a table ({error}). Look for a quote that is never closed."
        ) from error
    return replace(table, notes=source.notes)


def line_break_error(file: Path, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}, has a line break inside a cell. "
        "Remove it, or close the quote that opens there."
    )


def _with_names_whole(rows: list[Row]) -> list[Row]:
    """Where many rows have one word after the id, more words are one name, as `Cessna 172` is."""
    widths = [len(cells) for _, cells in rows if cells[1:] and not cells[0].startswith("#")]
    if widths.count(2) < len(widths) / 10:
        return rows
    return [
        (n, x if "".join(x[:1]).startswith("#") else [*x[:1], " ".join(x[1:])]) for n, x in rows
    ]


def _with_words_apart(table: Table) -> Table:
    """Give a column to each word after the path, if the words are not the parts of one name.

    Where they could be either, as in `red ball` and `blue ball`, the whole stays as a last column.
    """
    labels = {tuple(cells[1].split()) for _, cells in table.rows if cells[1:]} - {()}
    if table.header != ["1", "2"] or len(set(map(len, labels))) != 1:
        return table
    varying = [words for words in map(set, zip(*labels, strict=True)) if len(words) > 1]
    has_numbers = any(all(map(_NUMBER.fullmatch, words)) for words in varying)
    if len(varying) < 2 or (not has_numbers and all(len(x) == len(labels) for x in varying)):
        return table
    width = len(min(labels))
    names = [str(number + 2) for number in range(width)]
    whole = not has_numbers
    rows = [
        (line, [path, *(label.split() or [""] * width), *[" ".join(label.split())] * whole])
        for line, (path, label) in table.rows
    ]
    return replace(table, header=["1", *names, *["+".join(names)] * whole], rows=rows)


def _delimiter(top: Sequence[str], hints: Hints) -> str:
    """Take the one that gives the header, or else the most rows of data, or else of cells."""
    for line in top:
        for delimiter in _DELIMITERS:
            if len(cells := _cells(line, delimiter)) > 1 and hints.is_header(cells):
                return delimiter

    def lines_that(fit: Callable[[list[str]], bool], delimiter: str) -> int:
        return sum(fit(_cells(line, delimiter)) for line in top)

    best = max(_DELIMITERS + _SPACE, key=lambda each: lines_that(hints.is_data, each))
    if lines_that(hints.is_data, best):
        return best
    if (
        lines_that(lambda cells: len(cells) == 1 and hints.names_image(cells[0]), ",")
        > len(top) / 2
    ):
        return ","  # A list of paths alone, which may hold spaces.
    best = max(_DELIMITERS, key=lambda each: lines_that(lambda cells: len(cells) > 1, each))
    return best if best in "".join(top) else _SPACE


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == _SPACE:
        if line.startswith("# ") and len(line.split()) != 3:
            return [line]
        line = line.strip().removeprefix("# ")
        if parts := _NUMBER_AND_PATH.fullmatch(line) or _PATH_AND_LABEL.fullmatch(line):
            return list(parts.groups(""))
    return list(next(_reader([line], delimiter)))


def _rows(file: Path, lines: Iterable[str], delimiter: str, skipped: int) -> Iterator[Row]:
    reader, start = _reader(lines, delimiter), skipped + 1
    for cells in reader:
        end = skipped + reader.line_num
        if end > start and any(map(_SWALLOWED_ROW.search, cells)):
            raise line_break_error(file, start)
        yield start, cells
        start = end + 1


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _ends_inside_quotes(text: str, delimiter: str) -> bool:
    """The csv module takes all after an unclosed quote for one cell, and says nothing."""
    last = text.rfind('"')
    return text.count('"') % 2 == 1 and text[:last].rstrip(" ")[-1:] in (delimiter, "\n", "\r")
