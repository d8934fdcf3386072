"""Work out which of a table's columns holds what."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import cast

from fedltf_core.data.user_data.findings import IS_NOT_SET, IS_SET, RARELY
from fedltf_core.data.user_data.labels import label_patterns
from fedltf_core.data.user_data.table.other_columns import Columns, LabelForm, OtherColumns
from fedltf_core.data.user_data.table.traits import BOOKKEEPING, ColumnTraits
from fedltf_core.errors import DataError, UnexplainedError, suggestion
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.names import class_key
from fedltf_core.settings.blocks import split_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables.table import NOT_CALCULATED, NoTableError, Table, column_name, formula_error

OPTIONAL = ("site", "split", "group", "annotator", "true_label")

_PERSON = r"annotator|rater|reader|label+er|worker|expert|grader|observer|reviewer|radiologist"
_ANNOTATOR = re.compile(rf"({_PERSON})(_?id|_?name)?")
_RATER = re.compile(rf"(label_)?({_PERSON})(_?\d+|_\w+)")
_MASK = re.compile(r"mask|seg|thumb")
_LABELS = re.compile(r"finding|label|diagnos|class|categor|patholog|disease|choice")
_FORMS = {
    "one_column": "",
    "one_hot": ", one for each class",
    "findings": ", one for each finding",
    "raters": ", by majority",
}


class ColumnChooser:
    """Takes the columns that are named, or that have our names, and infers the path and label."""

    def __init__(
        self,
        file: Path,
        table: Table,
        files_for: Callable[[str], Sequence[str]],
        settings: DataSettings,
    ) -> None:
        """`files_for` gives the image files that fit a cell."""
        self._file, self._table, self._files_for, self._settings = file, table, files_for, settings
        self._traits = ColumnTraits(table)
        self._names = self._traits.names
        self._taken: set[int] = set()
        self._doubts: list[UnexplainedError] = []

    def choose(self, root: Path, *, lenient: bool = False) -> Columns:
        """With `lenient`, the table may lack any named column but the path and the label."""
        is_bare = lenient and len(self._names) == 1  # A list that only says which are for testing.
        found: dict[str, list[int]] = {}
        for role, text in self._settings.columns.model_dump(exclude_none=True).items():
            may_lack = is_bare if role == "label" else lenient and role != "path"
            found[role] = self._named(role, text, may_lack)
        for role in ("path", "label", *OPTIONAL):
            if role not in found and (at := self._find(role)) is not None and at not in self._taken:
                found[role] = [at]
        self._taken.update(*found.values())
        (path,) = found.get("path") or [self._infer_path(root)]
        self._taken.add(path)
        self._ignore_units_and_totals(path)
        if "annotator" not in found and len(self._free()) + ("label" in found) > 1:
            found["annotator"] = self._matching(_ANNOTATOR, self._free())[:1]
            self._taken.update(found["annotator"])
        labels, form = self._labels(found, path, is_bare=is_bare)
        self._taken.update(labels)
        optional = {x: found[x][0] for x in (*OPTIONAL, "verdict") if len(found.get(x, ())) == 1}
        columns = Columns(path, labels, form, optional, doubts=self._doubts)
        if labels and [self._names[at] for at in (path, *labels)] != ["path", "label"]:
            columns.notes.append(
                f"{self._file.name} gives the images in the column {self._traits.quoted([path])}, "
                f"and the labels in {self._traits.quoted(labels)}{_FORMS[form]}."
            )
        left = [at for at in self._free() if form == "findings" and self._is_marked(at)]
        if left and "label" not in found:
            columns.warnings.append(
                f"These columns are not taken for findings: {self._traits.quoted(left)}. To learn "
                "them too, list all the findings in data.columns.label."
            )
        others = OtherColumns(self._file, self._traits, self._free(), self._settings)
        others.explain_verdicts(columns, is_named="verdict" in found)
        others.explain_splits(columns, is_named="split" in found or lenient)
        others.explain_patients(columns)
        return columns

    def _named(self, role: str, text: str, may_lack: bool) -> list[int]:
        is_list = role in ("label", "annotator") and self._find(text) is None and "," in text[1:-1]
        positions = []
        for name in cast(list[str], split_names(text)) if is_list else [text]:
            if (at := self._find(name)) is not None:
                positions.append(at)
            elif not (may_lack or (role != "path" and name.lower() == "none")):
                raise NoTableError(
                    f"{self._file} has no column {name!r}, which data.columns.{role} names. "
                    f"{suggestion(name, self._table.header, list_all=False)} Its columns are "
                    f"{self._traits.described()}."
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
        cells = {at: self._traits.sample(at) for at in self._free()}
        inside = [at for at in cells if self._table.header[at] in self._table.images]
        counts = dict.fromkeys(inside, 1) or {
            at: sum(bool(self._files_for(cell)) for cell in set(cells[at])) for at in cells
        }
        if not any(counts.values()):  # Then the rows are reported as missing files.
            counts = {at: sum(bool(format_by_suffix(c)) for c in set(cells[at])) for at in cells}
        fitting = [at for at, count in counts.items() if count > max(counts.values()) / 2]
        for unlikely in (_MASK.search, BOOKKEEPING.fullmatch):
            fitting = [at for at in fitting if not unlikely(self._names[at])] or fitting
        if not fitting:
            self._refuse_formulas(self._free())
            raise NoTableError(
                f"No column of {self._file} names an image in {root}. Its columns are "
                f"{self._traits.described()}. Name the folder of the images with data.path, or "
                "their column with data.columns.path."
            )
        first, *others = ([self._files_for(cell) for cell in cells[at]] for at in fitting)
        if inside[1:] or any(each != first for each in others):
            raise UnexplainedError(
                f"Several columns of {self._file} could name the images: "
                f"{self._traits.described(fitting)}. data.columns.path names one.",
                [self._traits.reading("path", [at]) for at in fitting],
            )
        return fitting[0]

    def _ignore_units_and_totals(self, path: int) -> None:
        """Judge the columns without a first or last row that names no image."""
        if self._table.header[path] not in self._table.images:
            rows = self._traits.rows
            first, last = (not self._files_for(rows[end][1][path]) for end in (0, -1))
            self._traits.rows = rows[first : len(rows) - last] or rows

    def _labels(
        self, found: dict[str, list[int]], path: int, *, is_bare: bool
    ) -> tuple[list[int], LabelForm]:
        if self._settings.label_pattern or is_bare:
            if found.get("label"):
                raise DataError(
                    f"Both data.label_pattern and a column of {self._file} give the labels. Drop "
                    "the pattern, or set data.columns.label=none."
                )
            return [], "one_column"
        if len(raters := found.get("annotator", [])) > 1:
            return raters, "raters"
        if labels := found.get("label", []):
            return labels, self._form_of(labels)
        unnamed = [] if self._settings.columns.group else found.get("group", [])
        return self._infer_labels(path, [at for at in unnamed if not self._traits.has_ids(at)])

    def _infer_labels(self, path: int, rivals: list[int]) -> tuple[list[int], LabelForm]:
        """`rivals` have another role by their names alone, and may hold the labels after all."""
        traits = self._traits
        self._refuse_formulas(self._free())
        free = [at for at in self._free() if not traits.is_aside(at)]
        if len(raters := self._matching(_RATER, free)) > 1:
            return raters, "raters"
        plausible = [at for at in free if traits.could_be_classes(at)]
        if found := self._infer_findings(free, plausible):
            return found
        self._refuse_stray_cell(plausible)
        binary = [at for at in plausible if traits.is_binary(at) and traits.values(at) - IS_SET]
        if len(binary) > 1 and not traits.first_with_several(binary):
            others = [at for at in plausible if at not in binary and len(traits.values(at)) > 1]
            if others:
                raise self._several_labels([binary, *([at] for at in others)])
            return binary, "one_hot"
        plausible = [at for at in plausible if len(traits.values(at) - {""}) > 1] or plausible
        if len(plausible) == 2 and traits.pair_one_to_one(*plausible):  # A number, and its name.
            named = [at for at in plausible if not all(map(str.isdigit, traits.values(at) - {""}))]
            plausible = named or plausible
        rivals = [at for at in rivals if len(traits.values(at) - {""}) > 1]
        if not plausible:
            paths = [each for cell in traits.sample(path) for each in self._files_for(cell)[:1]]
            raise NoTableError(
                f"No column of {self._file} looks like labels. Its columns are "
                f"{traits.described()}. Name one with data.columns.label.",
                [
                    *(self._traits.reading("label", [at]) for at in rivals),
                    *({"data.label_pattern": each} for each in label_patterns(paths)),
                ],
            )
        if plausible[1:] and plausible == binary:
            raise self._not_one_hot(binary)
        choices = [[at] for at in sorted([*plausible, *rivals])]
        if plausible[1:]:
            raise self._several_labels(choices)
        if rivals:
            self._doubts.append(self._several_labels(choices))
        elif traits.is_circumstance(plausible[0]):
            self._doubts.append(
                UnexplainedError(
                    f"The only column of {self._file} that could hold the labels is "
                    f"{traits.described(plausible)}, which is seldom what is to be learnt. Its "
                    f"columns are {traits.described()}.",
                    [self._traits.reading("label", plausible)],
                )
            )
        return plausible, "one_column"

    def _infer_findings(
        self, free: list[int], plausible: list[int]
    ) -> tuple[list[int], LabelForm] | None:
        """Take a column that lists findings, or three or more that are each a finding's."""
        traits = self._traits
        if self._settings.findings is False:
            return None
        free = [at for at in free if not traits.is_circumstance(at)]
        others = [at for at in plausible if at in free and len(traits.values(at) - {""}) > 1]
        others = [at for at in others if not traits.accepted(at)]
        if len(listing := list(filter(traits.lists_findings, free))) == 1:
            if set(others) - set(listing) and not _LABELS.search(self._names[listing[0]]):
                raise self._several_labels([[at] for at in sorted({*listing, *others})])
            return listing, "one_column"
        marked = list(filter(self._is_marked, free))
        if not (marked[1:] and self._have_findings(marked)):
            return None
        others = [at for at in others if at not in marked]
        if others or not marked[2:] or traits.mostly_agree(marked):
            raise self._several_labels([marked, *([at] for at in others or marked)])
        return marked, "findings"

    def _is_marked(self, at: int) -> bool:
        traits, values = self._traits, self._traits.values(at)
        is_mixed = bool(values - {""} and values - IS_SET)
        return is_mixed and traits.is_finding(at) and not traits.accepted(at)

    def _have_findings(self, positions: list[int]) -> bool:
        """Otherwise columns of 0 and 1 exclude one another, and are each a class's."""
        traits, wanted = self._traits, self._settings.findings
        if wanted is False or not all(map(traits.is_finding, positions)):
            return False
        return wanted is True or traits.share_not_one_hot(positions) >= RARELY

    def _form_of(self, labels: list[int]) -> LabelForm:
        if len(labels) == 1:
            return "one_column"
        if self._matching(_RATER, labels) == labels:
            return "raters"
        are_binary, wanted = all(map(self._traits.is_binary, labels)), self._settings.findings
        if self._have_findings(labels):
            if wanted == "auto" and not are_binary and self._traits.mostly_agree(labels):
                text = f"{self._traits.quoted(labels)} mostly agree, as raters do and findings may."
                readings = [{"data.findings": each} for each in ("true", "false")]
                self._doubts.append(UnexplainedError(text, readings))
            return "findings"
        if not are_binary:
            self._refuse_stray_cell(labels)
            return "raters"
        if self._traits.first_with_several(labels):
            raise self._not_one_hot(labels)
        return "one_hot"

    def _refuse_formulas(self, positions: list[int]) -> None:
        for line, cells in self._table.rows:
            if NOT_CALCULATED in cells and any(cells[at] == NOT_CALCULATED for at in positions):
                raise formula_error(self._file, line)

    def _refuse_stray_cell(self, positions: list[int]) -> None:
        """Refuse columns that would be one-hot but for a few cells."""
        traits = self._traits
        if not positions[1:] or traits.first_with_several(positions):
            return
        stray = [
            (line, at, cells[at])
            for at in positions
            if not traits.is_binary(at) and traits.values(at) & IS_SET
            for line, cells in traits.rows
            if class_key(cells[at]) not in IS_SET | IS_NOT_SET
        ]
        if 0 < len(stray) <= 1 + len(traits.rows) // 20:
            line, at, cell = min(stray)
            raise DataError(
                f"{self._file}, line {line}, has {cell!r} in the column {traits.quoted([at])}. "
                "With a column for each class, each cell must be 0 or 1. Correct it, or name one "
                "column with data.columns.label."
            )

    def _free(self) -> list[int]:
        return [at for at in range(len(self._names)) if at not in self._taken]

    def _matching(self, pattern: re.Pattern[str], positions: Iterable[int]) -> list[int]:
        return [at for at in positions if pattern.fullmatch(self._names[at])]

    def _not_one_hot(self, positions: list[int]) -> UnexplainedError:
        line, marked = self._traits.first_with_several(positions) or (0, [])
        return UnexplainedError(
            f"{self._file}, line {line}, has several labels: {self._traits.quoted(marked)}. If "
            "that is a slip, correct it. data.findings=true lets an image have several. "
            "data.columns.label names one column, or those that exclude one another. If each "
            "column is a rater, list them in data.columns.annotator.",
            [{"data.findings": "true"}] * (self._settings.findings == "auto")
            or [self._traits.reading("label", [at]) for at in positions],
        )

    def _several_labels(self, choices: list[list[int]]) -> UnexplainedError:
        return UnexplainedError(
            f"Several columns of {self._file} could hold the labels: "
            f"{self._traits.described(at for each in choices for at in each)}. If each is a "
            "rater, list them all in data.columns.annotator, with commas.",
            [self._traits.reading("label", each) for each in choices],
        )
