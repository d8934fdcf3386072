"""reviews.csv: what people decided about images. Rows are only ever added, and the last wins."""

import csv
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Literal, cast, get_args

from filelock import FileLock

from fedltf_core.errors import DataError, readable_paths, suggestion
from fedltf_core.events import Event, emit, printable
from fedltf_core.names import clean_name, format_names, name_key
from fedltf_core.storage.files import write_text
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text
from fedltf_core.tables import read_table
from fedltf_core.tables.table import column_name

REVIEWS_FILE = "reviews.csv"
COLUMNS = ("path", "label", "decision", "kind", "digest", "time")
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"

Decision = Literal["keep", "relabel", "exclude", ""]
# Those left to the end of a spot check may be the hard ones, so it counts only once it is whole.
Kind = Literal["suspect", "spot_check", "unfinished_check"]

_HEADER = csv_text(COLUMNS, []).encode()


@dataclass(frozen=True, slots=True)
class Review:
    """One row. With neither a label nor a decision, it takes back the image's earlier rows.

    Attributes:
        path: From the data's root.
        label: The image's class, whether it was kept or changed. An exclusion needs none.
        decision: May be blank beside a label, as in a typed file.
        digest: The hash of the image's file, if it has a file.
    """

    path: str
    label: str
    decision: Decision = ""
    kind: Kind = "suspect"
    digest: str = ""
    time: str = ""

    @property
    def excluded(self) -> bool:
        return self.decision == "exclude"

    @property
    def withdrawn(self) -> bool:
        return not (self.label or self.decision)


@dataclass(frozen=True)
class Matches:
    """Which review stands for each image.

    Attributes:
        by_row: The images that have one, oldest review first. None of these is withdrawn.
        unmatched: The standing reviews that name no image.
        changed: Those of `by_row` that were found by path although the file's content is new.
    """

    by_row: dict[int, Review]
    unmatched: list[Review]
    changed: list[Review]


class ImageFinder:
    """Finds the images that a review is about: all with its content, or else that at its path."""

    def __init__(self, paths: Sequence[str], digests: Sequence[str] = ()) -> None:
        """`digests` is empty for a public data set."""
        self._paths, self._digests = paths, digests
        self._by_digest = _rows_by(digests, str)

    def rows(self, review: Review) -> list[int]:
        if review.digest and (rows := self._by_digest.get(review.digest)):
            return rows
        path = _plain_path(review.path)
        if rows := self._by_path.get(path):
            return rows
        rows = self._by_folded_path.get(name_key(path), [])
        return rows if len(rows) == 1 else []

    def match(self, reviews: Iterable[Review]) -> Matches:
        """Let the last row for each image win."""
        last: dict[int, Review] = {}
        lost: dict[str, Review] = {}
        for review in reviews:
            if not (rows := self.rows(review)):
                lost[review.digest or _plain_path(review.path)] = review
            for row in rows:
                # A review of a file that once had this name yields to one of this very image.
                if row not in last or not self._stale(review, row) or self._stale(last[row], row):
                    last.pop(row, None)
                    last[row] = review
        by_row = {row: review for row, review in last.items() if not review.withdrawn}
        return Matches(
            by_row,
            unmatched=[review for review in lost.values() if not review.withdrawn],
            changed=[review for row, review in by_row.items() if self._stale(review, row)],
        )

    def _stale(self, review: Review, row: int) -> bool:
        return bool(review.digest and len(self._digests) and self._digests[row] != review.digest)

    @cached_property
    def _by_path(self) -> dict[str, list[int]]:
        return _rows_by(self._paths, _plain_path)

    @cached_property
    def _by_folded_path(self) -> dict[str, list[int]]:
        return _rows_by(self._paths, lambda path: name_key(_plain_path(path)))


def match_reviews(
    reviews: Iterable[Review], paths: Sequence[str], digests: Sequence[str] = ()
) -> Matches:
    """Match by digest first, so that a review follows a renamed file, and then by path."""
    return ImageFinder(paths, digests).match(reviews)


def match_by_path(reviews: Iterable[Review], paths: Sequence[str]) -> Matches:
    """Give each image the last review of its very path, whichever other images there are."""
    last, rows = {_plain_path(each.path): each for each in reviews}, _rows_by(paths, _plain_path)
    standing = {path: review for path, review in last.items() if not review.withdrawn}
    return Matches(
        {row: review for path, review in standing.items() for row in rows.get(path, ())},
        unmatched=[review for path, review in standing.items() if path not in rows],
        changed=[],
    )


def now() -> str:
    """Return the time as a review records it."""
    return datetime.now(UTC).strftime(TIME_FORMAT)


def read_reviews(file: Path, *, encoding: str | None = None) -> list[Review]:
    """Return every row in order, withdrawals too. `encoding` is for a file typed by hand."""
    with readable_paths():
        content = file.read_bytes()
    if not content:
        return []
    if (whole := _whole_rows(content)) is None:
        return _parse(file, encoding)
    if len(whole) == len(content):
        return _parse(file, "utf-8")
    emit(Event("warning", f"The last line of {file.name} is cut short, and is left out."))
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, REVIEWS_FILE)).write_bytes(whole)
        try:
            return _parse(copy, "utf-8")
        except DataError as error:
            raise DataError(str(error).replace(str(copy), str(file))) from error


def write_reviews(file: Path, reviews: Iterable[Review]) -> None:
    """Replace the file."""
    write_text(file, _csv(reviews))


@contextmanager
def reviews_lock(file: Path) -> Iterator[None]:
    """Hold the writers' lock, which a thread may take twice. A failed write is a DataError."""
    try:
        with FileLock(file.with_name(f".{file.name}.lock"), is_singleton=True):
            yield
    except OSError as error:
        raise DataError(
            f"{file} cannot be written ({error.strerror}). Close it in any other program, and "
            "check its folder's permissions and free space."
        ) from error


def append_reviews(file: Path, reviews: Sequence[Review]) -> None:
    """Add rows, and return once they are on disk. Threads and processes may share the file.

    A file that a spreadsheet saved is first written again in our form, and a copy of it is kept.
    """
    with reviews_lock(file):
        content = file.read_bytes() if file.exists() else b""
        if content.endswith(b"\n") and _whole_rows(content) == content:
            with file.open("ab") as stream:
                stream.write(_csv(reviews).encode().removeprefix(_HEADER))
                stream.flush()
                os.fsync(stream.fileno())
            return
        earlier = read_reviews(file) if content else []
        if content:
            copies = (file.with_name(f"{file.stem}-before-{n}{file.suffix}") for n in count(1))
            shutil.copyfile(file, next(copy for copy in copies if not copy.exists()))
        write_reviews(file, [*earlier, *reviews])


def _csv(reviews: Iterable[Review]) -> str:
    rows = (
        [as_path(r.path), as_text(r.label), r.decision, r.kind, as_text(r.digest), as_text(r.time)]
        for r in reviews
    )
    # A control character in one name would make the whole file unreadable.
    return printable(csv_text(COLUMNS, rows))


def _whole_rows(content: bytes) -> bytes | None:
    """Drop a last row that a crash cut short. Return None for a file that is not in our form."""
    if not content.startswith(_HEADER):
        return None
    end = content.rfind(b"\n") + 1
    while content.count(b'"', 0, end) % 2:  # That line break is inside a cell.
        end = content.rfind(b"\n", 0, end - 1) + 1
    try:
        content[:end].decode()
    except UnicodeDecodeError:
        return None
    last = content[end:].decode(errors="replace")
    if len(last.splitlines()) > 1:
        # Either a name with a line break was cut, or somebody typed a stray quote.
        return content[:end] if last.startswith('"') else None
    # Every cell that matters is whole once the time has begun.
    return content if len(next(csv.reader([last]), [])) == len(COLUMNS) else content[:end]


def _parse(file: Path, encoding: str | None) -> list[Review]:
    table = read_table(file, encoding=encoding)
    names = [column_name(name) for name in table.header]
    if missing := [name for name in COLUMNS[:2] if name not in names]:
        raise DataError(
            f"{file} has no column {' or '.join(missing)}. A file of reviews needs the columns "
            f"path and label; it has {format_names(table.header)}."
        )
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise DataError(f"{file} has two columns named {twice[0]}. Rename or remove one.")
    return [
        _review(dict(zip(names, cells, strict=True)), f"{file}, line {line},")
        for line, cells in table.rows
        if any(cell.strip() for name, cell in zip(names, cells, strict=True) if name in COLUMNS)
    ]


def _review(cells: dict[str, str], place: str) -> Review:
    path, label = cells.get("path", ""), clean_name(cells.get("label", ""))
    decision, kind = name_key(cells.get("decision", "")), column_name(cells.get("kind", ""))
    digest = cells.get("digest", "").strip().lower()
    if not (path.strip() or digest):
        raise DataError(f"{place} has no path. Name the image, or delete the row.")
    for column, value, choices in (("decision", decision, _DECISIONS), ("kind", kind, _KINDS)):
        if value and value not in choices:
            raise DataError(f"{place} has the {column} {value!r}. {suggestion(value, choices)}")
    if decision in ("keep", "relabel") and not label:
        raise DataError(f"{place} says {decision} but has no label. Fill in the image's class.")
    return Review(
        path,
        label,
        cast(Decision, decision),
        cast(Kind, kind or "suspect"),
        digest,
        cells.get("time", ""),
    )


_DECISIONS = tuple(filter(None, get_args(Decision)))
_KINDS = get_args(Kind)


def _plain_path(path: str) -> str:
    """Spell a path one way, whichever system it was typed on."""
    return posixpath.normpath(clean_name(path).replace("\\", "/"))


def _rows_by(values: Iterable[str], key: Callable[[str], str]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, value in enumerate(values):
        rows[key(value)].append(row)
    return dict(rows)
