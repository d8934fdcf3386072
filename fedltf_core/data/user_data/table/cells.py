"""A table's cells and the images that they name, before any column has a meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from fedltf_core.data.user_data.listing import split_named_in
from fedltf_core.data.user_data.table.finder import FileFinder
from fedltf_core.data.user_data.table.side_lists import with_side_lists, with_split_folders
from fedltf_core.data.user_data.table.traits import ColumnTraits
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables import read_table
from fedltf_core.tables.table import Hints, Table

_SAMPLED_ROWS = 2000


@dataclass(frozen=True)
class Cells:
    """`files_for` gives a cell's images, and most cells of `column` have some."""

    file: Path
    table: Table
    files_for: Callable[[str], list[str]]
    column: int | None
    names_folders: bool = False

    @property
    def is_bare_list(self) -> bool:
        return len(self.table.header) == 1

    def images_by_row(self, among: int) -> dict[int, str]:
        """Return an image for each of a sample of the rows. The folder has `among` images."""
        rows = self.table.rows
        if self.column is None:
            return {}
        sample = range(0, len(rows), max(1, len(rows) // _SAMPLED_ROWS))
        cells = {row: rows[row][1][self.column] for row in sample}
        # Any few numbers, such as counts, fit files that are called 1.png and so on.
        is_few = len(rows) < among / 5 and not split_named_in(self.file.name)
        if is_few and all(map(str.isdigit, cells.values())):
            return {}
        named = {row: paths[0] for row, cell in cells.items() if (paths := self.files_for(cell))}
        return named if len(set(named.values())) > max(1, len(sample) / 20) else {}


def read_cells(file: Path, folder: str, finder: FileFinder, settings: DataSettings) -> Cells:
    """Rows name folders if they name no files, or several each. `folder` is the table's own."""
    named = settings.columns

    def read(files_for: Callable[[str], list[str]]) -> tuple[Table, ColumnTraits, int | None]:
        hints = Hints(
            (named.path or "path", named.label or "label"),
            lambda cell: bool(format_by_suffix(cell.strip()) or files_for(cell)),
            words_apart=True,
        )
        traits = ColumnTraits(table := read_table(file, encoding=settings.encoding, hints=hints))
        return table, traits, None if table.images else traits.column_of_images(files_for)

    def in_folders(cell: str) -> list[str]:
        return [path for paths in finder.in_folder(cell) for path in paths]

    table, traits, column = read(files_for := cache(partial(finder.files_for, folder=folder)))
    is_unclear = column is None or any(files_for(cell)[1:] for cell in traits.sample(column))
    if is_unclear and not table.images:
        other, traits, at = read(in_folders)
        # A column of labels names the class folders too, but each of them many times.
        least = max(1, len(other.rows) / 4)
        if at is not None and column in (None, at) and len(traits.values(at)) > least:
            return Cells(file, with_split_folders(other, at), in_folders, at, names_folders=True)
    table = with_side_lists(file, table, settings.encoding)
    return Cells(file, with_split_folders(table, column), files_for, column)
