"""Read a table's cells, however it was saved. Each format has a module, and a row in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths
from fedltf_core.tables import cvat, delimited, json_records, npz, parquet, xlsx
from fedltf_core.tables.source import Source, without_guard
from fedltf_core.tables.table import Hints, NoTableError, Table


@dataclass(frozen=True)
class TableFormat:
    """One file format.

    Attributes:
        suffixes: By which a table is noticed in a folder. A named file goes by its content.
        holds_images: Whether such a file can stand for a whole folder of images.
    """

    suffixes: tuple[str, ...]
    recognises: Callable[[Source], bool]
    read: Callable[[Source, Hints], Table]
    holds_images: bool = False


# The first that recognises a file reads it.
FORMATS = (
    TableFormat((".parquet",), parquet.recognises, parquet.read, holds_images=True),
    TableFormat((".npz",), npz.recognises, npz.read, holds_images=True),
    TableFormat((".xlsx",), xlsx.recognises, xlsx.read),
    TableFormat((".xml",), cvat.recognises, cvat.read),
    TableFormat((".json", ".jsonl", ".ndjson"), json_records.recognises, json_records.read),
    TableFormat((".csv", ".tsv", ".txt"), lambda _: True, delimited.read),
)


def format_by_suffix(file: Path) -> TableFormat | None:
    name = file.name.lower().removesuffix(".gz")
    return next((each for each in FORMATS if name.endswith(each.suffixes)), None)


@readable_paths()
def read_table(file: Path, *, encoding: str | None = None, hints: Hints | None = None) -> Table:
    """Return the header and the rows below it, all as text."""
    if not file.is_file():
        raise DataError(f"{file} is not a file. Name a table, such as a CSV or xlsx file.")
    source, hints = Source(file, encoding), hints or Hints()
    table = next(each for each in FORMATS if each.recognises(source)).read(source, hints)
    if not table.header:
        raise NoTableError(f"{file} is no table. It is empty. Add a row for each image.")
    rows = [(line, list(map(without_guard, cells))) for line, cells in table.rows]
    return replace(table, header=list(map(without_guard, table.header)), rows=rows)
