"""Account for the columns beside the images and the labels: verdicts, splits and patients."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.listing import split_named_in
from fedltf_core.data.user_data.table.traits import ColumnTraits
from fedltf_core.errors import Reading, UnexplainedError, suggestion
from fedltf_core.names import class_key
from fedltf_core.probe.labels import FOLDS
from fedltf_core.settings.blocks import joined_names
from fedltf_core.settings.groups import DataSettings

_MOST_SPLIT_VALUES = 10

LabelForm = Literal["one_column", "one_hot", "findings", "raters"]


@dataclass
class Columns:
    """Positions in a table's rows. `optional` has those of site, split and so on that it has.

    Without `labels`, `data.label_pattern` gives them, or for a test list the training data.
    """

    path: int
    labels: list[int]
    form: LabelForm
    optional: dict[str, int]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[UnexplainedError] = field(default_factory=list)


class OtherColumns:
    """Adds what it finds to a table's `Columns`. `free` are those that have no role."""

    def __init__(
        self, file: Path, traits: ColumnTraits, free: list[int], settings: DataSettings
    ) -> None:
        self._file, self._traits, self._free, self._settings = file, traits, free, settings

    def explain_verdicts(self, columns: Columns, *, is_named: bool) -> None:
        """Doubt labels that a column says were rejected."""
        traits, at = self._traits, columns.optional.get("verdict")
        if at is not None and not self._settings.accepted:
            raise UnexplainedError(
                f"data.accepted must say which values of {traits.described([at])} keep a label.",
                [{"data.accepted": joined_names(traits.accepted(at))}],
            )
        for at in [] if is_named else self._free:
            accepted = traits.accepted(at)
            if not accepted or any(traits.pair_one_to_one(at, each) for each in columns.labels[:1]):
                continue
            rules = LabelRules(self._settings.model_copy(update={"accepted": accepted}))
            rows = (cells for _, cells in traits.rows if not rules.accepts(cells[at]))
            if any(all(cells[each].strip() for each in columns.labels[:1]) for cells in rows):
                reading = traits.reading("verdict", [at]) | {
                    "data.accepted": joined_names(accepted)
                }
                columns.doubts.append(
                    UnexplainedError(
                        f"The column {traits.described([at])} of {self._file.name} reads like a "
                        "verdict on each label, and would be ignored.",
                        [reading, {"data.columns.verdict": "none"}],
                    )
                )

    def explain_splits(self, columns: Columns, *, is_named: bool) -> None:
        """Doubt a split column that is not used, and refuse one whose values are not known."""
        traits, ignored = self._traits, {"data.columns.split": "none"}
        if (at := columns.optional.get("split")) is not None and (odd := self._odd_splits(at)):
            line = next(n for n, cells in traits.rows if cells[at].strip() == odd[0])
            raise UnexplainedError(
                f"{self._file}, line {line}, has the split {odd[0]!r}. "
                f"{suggestion(odd[0], ('train', 'val', 'test'))} data.splits says which is which.",
                [*self._meanings_of_splits(at), ignored],
            )
        for at in [] if is_named else filter(traits.is_split, self._free):
            meanings = list(self._meanings_of_splits(at)) or [{}]
            columns.doubts.append(
                UnexplainedError(
                    f"The column {traits.described([at])} of {self._file.name} reads like a "
                    "split, and every row would be trained on.",
                    [*(traits.reading("split", [at]) | each for each in meanings), ignored],
                )
            )

    def _odd_splits(self, at: int) -> list[str]:
        """Return a column's values that stand for no split, the commonest first."""
        rules, counts = LabelRules(self._settings), self._traits.counts(at)
        spelt = {class_key(cell): cell.strip() for cell in {x[at] for _, x in self._traits.rows}}
        return [spelt[key] for key, _ in counts.most_common() if key and not rules.split(key)]

    def _meanings_of_splits(self, at: int) -> Iterator[Reading]:
        """The commonest value is trained on unless another says so, and each may be the test."""
        odd, rules = self._odd_splits(at), LabelRules(self._settings)
        known = {rules.split(key) if key else "train" for key in self._traits.values(at)}
        meant: dict[str, str] = {x: to for x in odd if (to := split_named_in(x))}
        rest = [value for value in odd if value not in meant]
        if rest and "train" not in {*known, *meant.values()}:
            meant[rest.pop(0)] = "train"
        others = "val" if len(rest) < 3 else "train"  # Many values are the folds of a validation.
        has_test = "test" in {*known, *meant.values()}
        tests = [""] if has_test or not rest else rest
        for test in tests if 0 < len(odd) <= _MOST_SPLIT_VALUES else ():
            pairs = meant | {value: "test" if value == test else others for value in rest}
            given = [*(self._settings.splits or ()), *(f"{x}:{to}" for x, to in pairs.items())]
            yield {"data.splits": joined_names(given)}

    def explain_patients(self, columns: Columns) -> None:
        """Suggest the column with the largest groups, and warn of any that cuts across those."""
        traits, group = self._traits, columns.optional.get("group", columns.path)
        spanning = [at for at in self._free if traits.is_patient(at) and traits.spans(at, group)]
        settings = self._settings
        is_open = settings.group_pattern == "auto" and not settings.columns.group
        if spanning and is_open and group == columns.path:
            sizes = {at: len(traits.values(at)) for at in spanning}
            group = min(spanning, key=lambda at: (sizes[at] < 2 * FOLDS, sizes[at]))
            columns.optional["likely_group"] = group
        columns.warnings += [
            f"The column {traits.header[at]!r} looks like the id of a patient or a lesion, "
            "but is not the group. Its images can then be on both sides of a split, which makes "
            "the score too high. Add "
            + shlex.quote(f"data.columns.group={traits.header[at].strip()}")
            + "."
            for at in spanning
            if traits.spans(at, group)
        ]
