"""Give a table the columns that lie outside it: in the lists beside it, and in its paths."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedltf_core.data.user_data.listing import SPLIT_NAMES, splits_named_in
from fedltf_core.data.user_data.table.traits import ColumnTraits
from fedltf_core.errors import DataError
from fedltf_core.tables import read_table
from fedltf_core.tables.table import Hints, Table

_MOST_LISTS = 20
_OF_SPLITS = re.compile("split|partition", re.IGNORECASE)


def with_side_lists(file: Path, table: Table, encoding: str | None) -> Table:
    """Add a column for each list beside the file that has the very ids of its first column.

    A table that only numbers its images takes any such list, and another only one of splits.
    A list whose ids are just such a column's values gives their names.
    """
    ids = {cells[0] for _, cells in table.rows}
    only_numbers = table.header == ["1", "2"] and all(map(str.isdigit, ids))
    only_numbers = only_numbers and len({cells[1] for _, cells in table.rows}) == len(table.rows)
    others = sorted(set(file.parent.glob(f"*{file.suffix}")) - {file}) if file.suffix else []
    lists = {
        other.stem: _values_by_id(other, ids, encoding)
        for other in [x for x in others if only_numbers or _OF_SPLITS.search(x.stem)][:_MOST_LISTS]
    }
    columns = {name: values for name, values in lists.items() if ids and values.keys() == ids}
    for name, values in columns.items():
        used = set(values.values())
        legends = [each for each in lists.values() if each.keys() == used]
        if len(legends) == 1 and not _OF_SPLITS.search(name):
            columns[name] = {key: legends[0][value] for key, value in values.items()}
    if not columns:
        return table
    rows = [(n, [*cells, *(x[cells[0]] for x in columns.values())]) for n, cells in table.rows]
    return replace(table, header=[*table.header, *columns], rows=rows)


def with_split_folders(table: Table, paths: int | None) -> Table:
    """Add the column `folder`, if only the paths tell of several splits."""
    if paths is None:
        return table
    folders = (re.split(r"[/\\]", cells[paths].lower())[:-1] for _, cells in table.rows)
    splits = [next((name for name in each if name in SPLIT_NAMES), "") for each in folders]
    traits = ColumnTraits(table)
    if len(splits_named_in(set(splits))) < 2 or {"split", "folder"} & set(traits.names):
        return table
    if any(map(traits.is_split, range(len(table.header)))):
        return table
    rows = [(n, [*cells, split]) for (n, cells), split in zip(table.rows, splits, strict=True)]
    return replace(table, header=[*table.header, "folder"], rows=rows)


def _values_by_id(file: Path, ids: set[str], encoding: str | None) -> dict[str, str]:
    """Return nothing unless the file is a list of different ids, each with one value."""
    with suppress(DataError):
        hints = Hints(names_image=lambda cell: cell in ids or cell.isdigit(), words_apart=True)
        table = read_table(file, encoding=encoding, hints=hints)
        values = {cells[0]: cells[-1] for _, cells in table.rows}
        return values if len(table.header) == 2 and len(values) == len(table.rows) else {}
    return {}
