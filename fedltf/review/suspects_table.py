"""Read a site's suspects.csv back."""

import csv
from collections.abc import Sequence
from pathlib import Path

from fedltf_core.storage.spreadsheet import as_path

SUSPECTS_FILE = "suspects.csv"


def read_suspects(site: Path, paths: Sequence[str]) -> list[dict[str, str]]:
    """Return the cells of each of those images by column, or nothing for one that is not listed."""
    with (site / SUSPECTS_FILE).open(encoding="utf-8", newline="") as stream:
        by_path = {row.get("path"): row for row in csv.DictReader(stream)}
    return [by_path.get(as_path(p).encode(errors="backslashreplace").decode(), {}) for p in paths]
