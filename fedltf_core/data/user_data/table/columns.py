"""Work out which of a table's columns holds what."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, cast

from fedltf_core.data.user_data.listing import SPLIT_NAMES
from fedltf_core.errors import DataError, suggestion
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.blocks import split_names
from fedltf_core.settings.schema import ColumnSettings
from fedltf_core.tables.table import NoTableError, Table, column_name

IS_SET = {"1", "true", "yes", "x"}
_IS_NOT_SET = {"0", "false", "no", ""}
_OPTIONAL = ("site", "split", "group", "annotator", "true_label")
_SAMPLED_ROWS = 200
_FEW_VALUES = 10

_PERSON = r"annotator|rater|reader|label+er|worker|expert|grader|observer|reviewer|radiologist"
_ANNOTATOR = re.compile(rf"({_PERSON})(_?id|_?name)?")
_RATER = re.compile(rf"(label_)?({_PERSON})(_?\d+|_\w+)")
_PATIENT = re.compile(
    r"(.*_)?(patient|lesion|subject|case|study|slide|person|participant|specimen|pat)"
    r"_?(id|uid|instanceuid|no|nr|num|number|code|name)|"
    r"patient|subject|lesion|slide|participant|pid|mrn"
)
_BOOKKEEPING = re.compile(
    r"|id|index|idx|row|unnamed.*|width|height|annotation_id|lead_time|agreement|\w+ed_at"
)
_MASK = re.compile(r"mask|seg|thumb")
_FRACTION_OR_DATE = re.compile(r"-?\d*[.,]\d+(e-?\d+)?|\d{4}-\d\d-\d\d.*")

LabelForm = Literal["one_column", "one_hot", "raters"]


@dataclass
class Columns:
    """Positions in a table's rows. `optional` has those of site, split and so on that it has."""

    path: int
    labels: list[int]
    form: LabelForm
    optional: dict[str, int]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class ColumnChooser:
    """Takes the columns that are named, or that have our names, and infers the path and label."""

    def __init__(self, file: Path, table: Table, files_for: Callable[[str], Sequence[str]]) -> None:
        """`files_for` gives the image files that fit a cell."""
        self._file, self._table, self._files_for = file, table, files_for
        self._names = list(map(column_name, table.header))
        self._values = cache(self._read_values)
        self._taken: set[int] = set()

    def choose(self, named: ColumnSettings, root: Path, *, lenient: bool = False) -> Columns:
        """With `lenient`, the table may lack any named column but the path and the label."""
        found: dict[str, list[int]] = {}
        for role, text in named.model_dump(exclude_none=True).items():
            found[role] = self._named(role, text, lenient and role in _OPTIONAL)
        for role in ("path", "label", *_OPTIONAL):
            if role not in found and (at := self._find(role)) is not None and at not in self._taken:
                found[role] = [at]
        self._taken.update(*found.values())
        (path,) = found.get("path") or [self._infer_path(root)]
        self._taken.add(path)
        if "annotator" not in found and len(self._free()) + ("label" in found) > 1:
            found["annotator"] = self._matching(_ANNOTATOR, self._free())[:1]
            self._taken.update(found["annotator"])
        form: LabelForm
        if len(raters := found.get("annotator", [])) > 1:
            labels, form = raters, "raters"
        elif labels := found.get("label", []):
            form = self._form_of(labels)
        else:
            labels, form = self._infer_labels()
        self._taken.update(labels)
        optional = {role: found[role][0] for role in _OPTIONAL if len(found.get(role, ())) == 1}
        columns = Columns(path, labels, form, optional)
        if [self._names[at] for at in (path, *labels)] != ["path", "label"]:
            how = {"one_column": "", "one_hot": ", one for each class", "raters": ", by majority"}
            columns.notes.append(
                f"{self._file.name} gives the images in the column {self._quoted([path])}, and "
                f"the labels in {self._quoted(labels)}{how[form]}."
            )
        columns.warnings += self._warnings(columns)
        return columns

    def _named(self, role: str, text: str, may_lack: bool) -> list[int]:
        is_list = role in ("label", "annotator") and self._find(text) is None and "," in text[1:-1]
        positions = []
        for name in cast(list[str], split_names(text)) if is_list else [text]:
            if (at := self._find(name)) is not None:
                positions.append(at)
            elif not (may_lack or (role in _OPTIONAL and name.lower() == "none")):
                raise NoTableError(
                    f"{self._file} has no column {name!r}, which data.columns.{role} names. "
                    f"{suggestion(name, self._table.header, list_all=False)} Its columns are "
                    f"{self._described(range(len(self._names)))}."
                )
        self._taken.update(positions)
        return positions

    def _find(self, name: str) -> int | None:
        found = [at for at, each in enumerate(self._names) if each == column_name(name)]
        if len(found) > 1:
            raise DataError(f"{self._file} has two columns named {name}. Rename or remove one.")
        return found[0] if found else None

    def _infer_path(self, root: Path) -> int:
        """Take the column that names the most files. A class 0 can name the file 0.png too."""
        rows = self._table.rows[:: max(1, len(self._table.rows) // _SAMPLED_ROWS)]
        cells = {at: [cells[at] for _, cells in rows] for at in self._free()}
        inside = [at for at in cells if self._table.header[at] in self._table.images]
        counts = dict.fromkeys(inside, 1) or {
            at: sum(bool(self._files_for(cell)) for cell in set(cells[at])) for at in cells
        }
        if not any(counts.values()):  # Then the rows are reported as missing files.
            counts = {at: sum(bool(format_by_suffix(c)) for c in set(cells[at])) for at in cells}
        fitting = [at for at, count in counts.items() if count > max(counts.values()) / 2]
        for unlikely in (_MASK.search, _BOOKKEEPING.fullmatch):
            fitting = [at for at in fitting if not unlikely(self._names[at])] or fitting
        if not fitting:
            raise NoTableError(
                f"No column of {self._file} names an image in {root}. Its columns are "
                f"{self._described(range(len(self._names)))}. Name the folder of the images with "
                "data.path, or their column with data.columns.path."
            )
        first, *others = ([self._files_for(cell) for cell in cells[at]] for at in fitting)
        if inside[1:] or any(each != first for each in others):
            raise self._several("path", "name the images", fitting)
        return fitting[0]

    def _infer_labels(self) -> tuple[list[int], LabelForm]:
        free = [
            at
            for at in self._free()
            if not (_BOOKKEEPING.fullmatch(self._names[at]) or self._is_patient(at))
            and not self._is_split(at)
        ]
        if len(raters := self._matching(_RATER, free)) > 1:
            return raters, "raters"
        plausible = [at for at in free if self._could_be_classes(at)]
        binary = [at for at in plausible if self._is_binary(at) and self._values(at) - IS_SET]
        if len(binary) > 1 and not self._first_with_several(binary):
            others = [at for at in plausible if at not in binary and len(self._values(at)) > 1]
            if others:
                raise self._several("label", "hold the labels", [*binary, *others], binary)
            return binary, "one_hot"
        plausible = [at for at in plausible if len(self._values(at) - {""}) > 1] or plausible
        if len(plausible) == 2 and self._pair_one_to_one(*plausible):  # A number, and its name.
            named = [at for at in plausible if not all(map(str.isdigit, self._values(at) - {""}))]
            plausible = named or plausible
        if not plausible:
            raise NoTableError(
                f"No column of {self._file} looks like labels. Its columns are "
                f"{self._described(range(len(self._names)))}. Name one with data.columns.label."
            )
        if plausible[1:]:
            if plausible == binary:
                raise self._not_one_hot(binary)
            raise self._several("label", "hold the labels", plausible)
        return plausible, "one_column"

    def _form_of(self, labels: list[int]) -> LabelForm:
        if len(labels) == 1:
            return "one_column"
        if self._matching(_RATER, labels) == labels or not all(map(self._is_binary, labels)):
            return "raters"
        if self._first_with_several(labels):
            raise self._not_one_hot(labels)
        return "one_hot"

    def _warnings(self, columns: Columns) -> Iterable[str]:
        for at in self._free():
            name = self._table.header[at]
            if self._is_patient(at) and self._spans_groups(at, columns):
                yield (
                    f"The column {name!r} looks like the id of a patient or a lesion, but is not "
                    "the group. Its images can then be on both sides of a split, which makes the "
                    f"score too high. Add {self._override('group', [at])}."
                )
            elif self._is_split(at) and "split" not in columns.optional:
                yield (
                    f"The column {name!r} looks like a split, but every row is used for training. "
                    f"Add {self._override('split', [at])}."
                )

    def _spans_groups(self, at: int, columns: Columns) -> bool:
        group = columns.optional.get("group", columns.path)
        pairs = {(cells[at], cells[group]) for _, cells in self._table.rows if cells[at].strip()}
        return len(pairs) > len({value for value, _ in pairs})

    def _free(self) -> list[int]:
        return [at for at in range(len(self._names)) if at not in self._taken]

    def _matching(self, pattern: re.Pattern[str], positions: Iterable[int]) -> list[int]:
        return [at for at in positions if pattern.fullmatch(self._names[at])]

    def _read_values(self, at: int) -> set[str]:
        return set(map(class_key, {cells[at] for _, cells in self._table.rows}))

    def _could_be_classes(self, at: int) -> bool:
        """Classes recur, and are neither measurements nor dates."""
        values = self._values(at) - {""}
        filled = sum(bool(cells[at].strip()) for _, cells in self._table.rows)
        recur = 0 < len(values) <= max(filled / 2, _FEW_VALUES)
        measured = sum(bool(_FRACTION_OR_DATE.fullmatch(each)) for each in values)
        return recur and (len(values) <= _FEW_VALUES < filled / 2 or measured <= len(values) / 2)

    def _is_patient(self, at: int) -> bool:
        """A column called `lesion` or `subject` with a few words in it holds classes."""
        values = self._values(at)
        has_ids = len(values) > _FEW_VALUES or bool(re.search(r"\d", "".join(values)))
        return bool(_PATIENT.fullmatch(self._names[at])) and has_ids

    def _is_split(self, at: int) -> bool:
        values = self._values(at) - {""}
        return len(values) > 1 and values <= SPLIT_NAMES.keys()

    def _is_binary(self, at: int) -> bool:
        return self._values(at) <= IS_SET | _IS_NOT_SET

    def _pair_one_to_one(self, one: int, other: int) -> bool:
        pairs = {(class_key(cells[one]), class_key(cells[other])) for _, cells in self._table.rows}
        return len(pairs) == len(self._values(one)) == len(self._values(other))

    def _first_with_several(self, positions: list[int]) -> tuple[int, list[int]] | None:
        """Return the first line on which several of those columns are set, and which they are."""
        for line, cells in self._table.rows:
            if len(marked := [at for at in positions if class_key(cells[at]) in IS_SET]) > 1:
                return line, marked
        return None

    def _not_one_hot(self, positions: list[int]) -> DataError:
        line, marked = self._first_with_several(positions) or (0, [])
        return DataError(
            f"{self._file}, line {line}, has several labels: {self._quoted(marked)}. An image can "
            f"have only one class. Learn one column, as with {self._override('label', marked[:1])}"
            f", or list those that exclude one another there. If each column is a rater, add "
            f"{self._override('annotator', positions)}."
        )

    def _several(
        self, role: str, job: str, positions: list[int], one_hot: list[int] | None = None
    ) -> DataError:
        choices = [one_hot] if one_hot else []
        choices += [[at] for at in positions if at not in (one_hot or ())]
        raters = " If each is a rater, list them all there, with commas." if role == "label" else ""
        return DataError(
            f"Several columns of {self._file} could {job}: {self._described(positions)}. Add one "
            f"of {format_names([self._override(role, each) for each in choices])}.{raters}"
        )

    def _override(self, role: str, positions: list[int]) -> str:
        names = [self._table.header[at].strip() for at in positions]
        listed = ",".join(f'"{name}"' if "," in name and names[1:] else name for name in names)
        return shlex.quote(f"data.columns.{role}={listed}")

    def _quoted(self, positions: Iterable[int]) -> str:
        return format_names([repr(self._table.header[at]) for at in positions], 12)

    def _described(self, positions: Iterable[int]) -> str:
        def samples(at: int) -> str:
            cells = dict.fromkeys(cells[at].strip()[:30] for _, cells in self._table.rows[:1000])
            return ", ".join([cell for cell in cells if cell][:3])

        described = [f"{self._table.header[at][:40]!r} ({samples(at)})" for at in positions]
        return format_names(described, 12)
