"""Find the label tables that lie among a folder's images."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedltf_core.data.user_data.listing import Listing, SplitName, split_named_in
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.images.files import is_clutter
from fedltf_core.names import format_names
from fedltf_core.tables import format_by_suffix
from fedltf_core.tables.table import NoTableError

_TABLE_FOLDERS = ("data", "labels", "annotations", "meta", "metadata")
# Excel's lock, a competition's example of an answer, and the lists that FedLTF writes.
_NO_LABELS = re.compile(r"~\$.*|.*submission.*|(suspects|problems|reviews)\.csv", re.IGNORECASE)
_OFTEN_NO_TABLE = (".txt", ".json")


def list_tables_in(reader: TableReader, passed_over: list[str]) -> Listing | None:
    """List the images of a folder's one table, or of its table for each split.

    Returns None if there is none, and says in `passed_over` why some files were not taken.
    """
    root = reader.root
    below = [
        each
        for each in sorted(root.iterdir())
        if each.is_dir() and (split_named_in(each.name) or each.name.lower() in _TABLE_FOLDERS)
    ]
    by_split: dict[SplitName | None, list[Path]] = defaultdict(list)
    unused = []
    for file in _candidates([root, *below]):
        split = (file.parent != root and split_named_in(file.parent.name)) or split_named_in(
            file.name
        )
        try:
            reader.open(file)
        except NoTableError as error:
            if file.suffix.lower() not in _OFTEN_NO_TABLE:
                passed_over.append(str(error))
                unused.append((split, error))
        else:
            by_split[split].append(file)
    for split, fault in unused:
        if split == "train" and by_split and by_split.keys() <= {"val", "test"}:
            raise fault  # Else the test set would be trained on.
    if None in by_split and "train" in by_split:
        raise several_tables_error(root, [*by_split[None], *by_split["train"]])
    listing = Listing()
    for split, files in by_split.items():
        # With no other table, one is the training set whatever it is called.
        _add(listing, reader, files, split if len(by_split) > 1 else None)
    return listing if by_split else None


def tables_beside_classes(reader: TableReader) -> list[Path]:
    """Return the label tables that lie directly in the folder."""
    tables = []
    for file in _candidates([reader.root]):
        try:
            reader.open(file)
        except FedLTFError:  # The folders give the labels, so nothing depends on this file.
            continue
        tables.append(file)
    return tables


def unused_table_warning(table: Path) -> str:
    return (
        f"The labels are the names of the folders, and {table.name} is not used. To take them "
        f"from it, use data=table {shlex.quote(f'data.labels={table}')}."
    )


def several_tables_error(folder: Path, tables: Sequence[Path]) -> DataError:
    names = format_names([table.relative_to(folder).as_posix() for table in tables])
    return DataError(
        f"{folder} holds several label tables: {names}. Name one of them with data=table "
        "data.labels=FILE."
    )


def _add(listing: Listing, reader: TableReader, files: list[Path], split: SplitName | None) -> None:
    """Add the tables of one split. Those that name the same images must agree on them."""
    labels: dict[str, str] = {}
    for file in files:
        found = reader.read(file, split)
        given = {entry.path: entry.label for entry in found.entries}
        if labels and given.items() <= labels.items():
            continue
        if labels and not reader.open(file)[0].images:  # Shards are the parts of one table.
            raise several_tables_error(reader.root, files)
        found.notes = [] if labels else found.notes
        found.tables.append(file.relative_to(reader.root).as_posix())
        labels |= given
        listing.extend(found)


def _candidates(folders: Iterable[Path]) -> list[Path]:
    return [
        file
        for folder in folders
        for file in sorted(folder.iterdir())
        if format_by_suffix(file)
        and not (is_clutter(file.name) or _NO_LABELS.fullmatch(file.name))
        and file.is_file()
    ]
