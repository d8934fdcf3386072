"""Read a site's suspects.csv back, as it was written."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from fedltf_core.storage.spreadsheet import as_path
from fedltf_core.tables.guard import without_guard

SUSPECTS_FILE = "suspects.csv"


def read_suspects(site: Path, paths: Sequence[str]) -> list[dict[str, str]]:
    """Return each of those images' cells by column; none for an image that is not listed."""
    with _opened(site) as stream:
        rows = csv.reader(stream)
        header = next(rows, [])
        by_path = {
            cells[0]: dict(zip(header, map(without_guard, cells), strict=False))
            for cells in filter(None, rows)
        }
    return [by_path.get(as_path(p).encode(errors="backslashreplace").decode(), {}) for p in paths]


def read_votes(site: Path, paths: Sequence[str]) -> list[str]:
    """Return how the raters labelled each image. Only data with several raters has the column."""
    with _opened(site) as stream:
        if "votes" not in stream.readline():
            return [""] * len(paths)
    return [cells.get("votes", "") for cells in read_suspects(site, paths)]


def _opened(site: Path) -> TextIO:
    return (site / SUSPECTS_FILE).open(encoding="utf-8-sig", errors="replace", newline="")
