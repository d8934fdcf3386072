"""Images whose labels are in a table."""

import os
import posixpath
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import SPLIT_NAMES, Entry, Listing, require_folder
from fedltf_core.data.user_data.table_file import read_records
from fedltf_core.errors import DataError, suggestion
from fedltf_core.images.files import is_clutter
from fedltf_core.names import clean_name, name_key
from fedltf_core.settings.schema import DataSettings


def list_table(settings: DataSettings) -> Listing:
    """List a table's rows, finding each file under `data.path`."""
    table, root = settings.labels, settings.path
    assert table is not None
    assert root is not None
    records = list(read_records(table))
    if not records:
        raise DataError(f"{table} has a header but no rows. Add a row for each image.")
    require_folder(root, "data.path")
    finder, listing = FileFinder(root), Listing()
    has_sites = any(record.get("site", "").strip() for _, record in records)
    sites: dict[str, str] = {}
    rows: defaultdict[tuple[str, str, str], list[tuple[int, Entry]]] = defaultdict(list)
    for line, record in records:
        split = name_key(record.get("split", "")) or "train"
        if split not in SPLIT_NAMES:
            raise DataError(
                f"{table}, line {line}, has the split {record['split']!r}. "
                + suggestion(split, ("train", "val", "test"))
            )
        site = clean_name(record.get("site", ""))
        if has_sites and not site and SPLIT_NAMES[split] == "train":
            raise DataError(f"{table}, line {line}, names no site. Fill the site in on every row.")
        written = record["path"].strip()
        if (path := finder.find(record["path"])) is None:
            problem = f"line {line} of the table: {finder.why_not(written)}"
            listing.problems.append(Problem(written, problem, unreadable=True))
        elif not is_clutter(posixpath.basename(path)):
            entry = Entry(
                path,
                os.path.join(root, path),
                record["label"].strip(),
                SPLIT_NAMES[split],
                sites.setdefault(name_key(site), site),
                name_key(record.get("group", "")),
                record.get("true_label", "").strip(),
            )
            rows[path, entry.split, entry.site].append((line, entry))
    listing.entries = [_merge_repeats(repeats, listing.problems) for repeats in rows.values()]
    return listing


def _merge_repeats(repeats: list[tuple[int, Entry]], problems: list[Problem]) -> Entry:
    """Make one entry of the rows that name one file. If they disagree, it has no label."""
    entry = repeats[0][1]
    if len(repeats) == 1:
        return entry
    lines = f"lines {', '.join(str(line) for line, _ in repeats)} of the table"
    labels = {name_key(each.label): each.label for _, each in repeats if each.label}
    if len(labels) > 1:
        conflict = " and ".join(map(repr, labels.values()))
        problems.append(
            Problem(entry.path, f"duplicate: {lines} label it {conflict}; used without a label")
        )
        return replace(entry, label="")
    problems.append(Problem(entry.path, f"duplicate: it is on {lines}; used once"))
    return replace(entry, label=next(iter(labels.values()), ""))


class FileFinder:
    """Finds the file that a cell means, although it was typed on another system."""

    def __init__(self, root: Path) -> None:
        self._root = root.as_posix()
        self._names_in = cache(self._list)

    def find(self, written: str) -> str | None:
        """Return the file's POSIX path from the root."""
        for spelling in (written, written.strip()):
            path = self._from_root(spelling)
            if path and os.path.isfile(posixpath.join(self._root, path)):
                return path
        found = ""
        for part in (path or "..").split("/"):
            matches = self._names_in(found).get(name_key(part), [])
            if len(matches) != 1 and part not in matches:
                return None
            found = posixpath.join(found, part if part in matches else matches[0])
        return found if os.path.isfile(posixpath.join(self._root, found)) else None

    def why_not(self, written: str) -> str:
        """Say why `find` found nothing."""
        if not written:
            return "the path is blank"
        return (
            f"no such file in {self._root}"
            if self._from_root(written)
            else f"the file is outside data.path, {self._root}"
        )

    def _from_root(self, written: str) -> str | None:
        path = posixpath.normpath(written.replace("\\", "/"))
        if os.path.isabs(path) and "\0" not in path:
            if not path.startswith(f"{self._root}/"):  # The root has had its links resolved.
                folder, name = posixpath.split(path)
                path = (Path(os.path.realpath(folder)) / name).as_posix()
            path = path.removeprefix(f"{self._root.rstrip('/')}/")
        return None if os.path.isabs(path) or path.partition("/")[0] == ".." else path

    def _list(self, folder: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        try:
            for name in os.listdir(posixpath.join(self._root, folder)):
                names[name_key(name)].append(name)
        except OSError:
            return {}
        return names
