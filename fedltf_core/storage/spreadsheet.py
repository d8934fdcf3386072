"""CSV whose cells stay text when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Sequence

from fedltf_core.tables.source import needs_guard


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if needs_guard(cell) else cell


def as_path(path: str) -> str:
    """Guard a path so that it still names the same file."""
    return f"./{path}" if needs_guard(path) else path


def csv_text(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return valid UTF-8 CSV. Users' text must have been through `as_text` or `as_path`."""
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in [header, *rows]:
        # With this line ending, the csv module would leave a carriage return unquoted.
        (quoted if any("\r" in cell for cell in row) else plain).writerow(row)
    # A file name need not be valid UTF-8.
    return text.getvalue().encode(errors="backslashreplace").decode()
