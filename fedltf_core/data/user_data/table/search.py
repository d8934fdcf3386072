"""Find the label tables that lie among a folder's images."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedltf_core.data.user_data.contents import excluding, pattern_for
from fedltf_core.data.user_data.listing import Listing, SplitName, split_named_in
from fedltf_core.data.user_data.table.reader import TableReader
from fedltf_core.data.user_data.table.traits import ColumnTraits
from fedltf_core.errors import FedLTFError, Reading, UnexplainedError
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables.table import NoTableError

_TABLE_FOLDERS = ("data", "labels", "annotations", "meta", "metadata")
_OFTEN_NO_TABLE = (".txt", ".json", ".xml")
_MOST_OPENED, _FEW_FILES = 100, 20


def list_tables_in(reader: TableReader, passed_over: list[str]) -> Listing | None:
    """List the images of a folder's one table, or of its table for each split.

    Returns None if there is none, and says in `passed_over` why some files were not taken.
    """
    root = reader.root
    by_split: dict[SplitName | None, list[Path]] = defaultdict(list)
    usable, unused = [], []
    for file in reader.contents.tables:
        above = file.parent.name
        is_usual = split_named_in(above) or above.lower() in _TABLE_FOLDERS
        if file.parent != root and not (file.parent.parent == root and is_usual):
            continue
        try:
            reader.open(file)
        except NoTableError as error:
            if file.suffix.lower() not in _OFTEN_NO_TABLE:
                passed_over.append(str(error))
                unused.append((_split_of_table(file, root), error))
        else:
            usable.append(file)
    # Beside a table of files, one that names folders is a list of the classes.
    for file in [each for each in usable if not reader.cells(each).names_folders] or usable:
        by_split[_split_of_table(file, root)].append(file)
    for split, fault in unused:
        if split == "train" and by_split and by_split.keys() <= {"val", "test"}:
            raise fault  # Else the test set would be trained on.
    if None in by_split and "train" in by_split:
        raise several_tables_error(root, [file for files in by_split.values() for file in files])
    listing = Listing()
    for split, files in by_split.items():
        # With no other table, one is the training set whatever it is called.
        _add(listing, reader, files, split if len(by_split) > 1 else None)
    return listing if by_split else None


def tables_beside_classes(reader: TableReader) -> list[Path]:
    """Return the label tables that lie directly in the folder."""
    tables = []
    for file in (each for each in reader.contents.tables if each.parent == reader.root):
        try:
            reader.open(file)
        except FedLTFError:  # `unused_tables` asks about it, if it names the images.
            continue
        tables.append(file)
    return tables


def unused_tables(
    reader: TableReader, settings: DataSettings, listing: Listing | None
) -> UnexplainedError | None:
    """Doubt a reading, if tables that it does not use name its images and say more of them.

    Without a `listing`, any table that names them counts.
    """
    root, entries = reader.root, {e.path: e for e in listing.entries} if listing else {}
    classes = {class_key(entry.label) for entry in entries.values()} | {""}
    sizes = Counter(entry.split for entry in entries.values() if entry.label)
    used = [root / name for name in listing.tables] if listing else []

    def says_more(file: Path, named: Mapping[int, str]) -> bool:
        own = {row: entries[path] for row, path in named.items() if path in entries}
        labels = {row: class_key(entry.label) for row, entry in own.items() if entry.label}
        splits = {own[row].split for row in labels}
        if _split_of_table(file, root) in ("val", "test") and splits == {"train"}:
            return True
        # A bare list of some of the images singles them out. With a test list, it has the others.
        cells = reader.cells(file)
        is_a_part = len(cells.table.rows) < 0.95 * sum(sizes[each] for each in splits)
        if cells.is_bare_list and is_a_part and not (settings.test or cells.names_folders):
            return True
        traits, has_splits = ColumnTraits(cells.table), splits != {"train"}
        return bool(labels) and traits.say_more(
            cells.column, labels, classes, has_splits=has_splits
        )

    naming = {
        file: named
        for file in reader.contents.tables[:_MOST_OPENED]
        if file not in used and (named := reader.images_named_in(file))
    }
    tables = [file for file in naming if listing is None or says_more(file, naming[file])]
    if not tables:
        return None
    names = [file.relative_to(root).as_posix() for file in tables]
    tests = [] if settings.test else _tests_among(root, tables)
    beside = [file for file in naming if any(file.parent == test.parent for test in tests)]
    with_test, alone = _readings_of(root, list(dict.fromkeys([*tables, *beside])))
    as_it_is = [{"data.test": str(file)} for file in tests[:1] if listing]
    ignored = [excluding(settings, map(pattern_for, names))] if listing else []
    listed = naming[tables[0]].values() if reader.cells(tables[0]).is_bare_list else ()
    if listing and not tests and 0 < len(listed) <= _FEW_FILES:  # They may be the rejected ones.
        as_it_is.append(excluding(settings, map(pattern_for, [*listed, *names])))
    return UnexplainedError(
        f"These images are named in {format_names(names)}, which would not be used.",
        [*as_it_is, *(with_test or alone), *ignored],
        alone if with_test else [],
    )


def several_tables_error(folder: Path, tables: Sequence[Path]) -> UnexplainedError:
    names = format_names([table.relative_to(folder).as_posix() for table in tables])
    return UnexplainedError(
        f"{folder} holds several label tables: {names}.", *_readings_of(folder, tables)
    )


def _readings_of(root: Path, tables: Sequence[Path]) -> tuple[list[Reading], list[Reading]]:
    """Take each table for training: with one that is named as a test set, and alone."""
    tests = _tests_among(root, tables)
    trained = sorted(set(tables) - set(tests), key=lambda x: ("train" not in x.name.lower(), x))
    alone = [{"data": "table", "data.labels": str(file)} for file in trained or tables]
    return [x | {"data.test": str(test)} for x in alone if trained for test in tests], alone


def _tests_among(root: Path, tables: Sequence[Path]) -> list[Path]:
    return [
        file for split in ("test", "val") for file in tables if _split_of_table(file, root) == split
    ]


def _split_of_table(file: Path, root: Path) -> SplitName | None:
    return (file.parent != root and split_named_in(file.parent.name)) or split_named_in(file.name)


def _add(listing: Listing, reader: TableReader, files: list[Path], split: SplitName | None) -> None:
    """Add the tables of one split. Those that name the same images must agree on them."""
    labels: dict[str, tuple[str, ...]] = {}
    for file in files:
        found = reader.read(file, split)
        given = {e.path: (e.label, e.site, e.group, e.split) for e in found.entries}
        if labels and given.items() <= labels.items():
            continue
        if labels and not reader.open(file)[0].images:  # Shards are the parts of one table.
            raise several_tables_error(reader.root, files)
        found.notes = [] if labels else found.notes
        found.tables.append(file.relative_to(reader.root).as_posix())
        labels |= given
        listing.extend(found)
