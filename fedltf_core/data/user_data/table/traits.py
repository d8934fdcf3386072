"""What a table's columns look like, by their headings and their values."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from fedltf_core.data.user_data.findings import IS_NOT_SET, IS_SET, UNSURE, mark_of, several_labels
from fedltf_core.data.user_data.labels import BLANK
from fedltf_core.data.user_data.listing import splits_named_in
from fedltf_core.errors import Reading
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.blocks import joined_names
from fedltf_core.tables.table import Table, column_name

_SAMPLED_ROWS, _FEW_VALUES, _FEW_SPLITS = 200, 10, 4
_YES = IS_SET | {"y", "t"}

_PATIENT = re.compile(
    r"(.*_)?(patient|lesion|subject|case|study|slide|person|participant|specimen|pat|seq|sequence"
    r"|video|track)_?(id|uid|instanceuid|no|nr|num|number|code|name)|"
    r"patient|subject|lesion|slide|participant|pid|mrn"
)
BOOKKEEPING = re.compile(
    r"|id|index|idx|row|unnamed.*|width|height|annotation_id|lead_time|agreement|\w+ed_at"
)
# About the patient or the camera. It may be the label, but not without the user's word.
_CIRCUMSTANCE = re.compile(
    r"(.*_)?(sex|gender|age|race|ethnicity|camera|device|scanner|modality|licen[sc]e)(_.*)?"
    r"|(is_)?(fe)?male|view(_position)?|laterality|hospital|institution|cent(er|re)"
    r"|frontal.lateral|ap.pa"
)
_SPLIT = re.compile(
    r"(.*_)?(split|subset|usage)(_.*)?|(data_?)?set|(.*eval_)?partition|train_?(val_?)?test"
    r"|(is_?)?(train(ing)?|test|val(id)?|holdout)(_?(set|image))?"
)
_APPROVAL = re.compile(r"(is_|was_)?(approved|accept(ed)?|verified|confirmed|correct|keep|usable)")
_REJECTION = re.compile(
    r"\b(reject|ignor|discard|declin|exclud|cancel|delet|wrong|incorrect|invalid|unusable)"
    r"|\b(skip(ped)?|denied|fail(ed)?)\b"
)
_FRACTION_OR_DATE = re.compile(r"-?\d*[.,]\d+(e-?\d+)?|\d{4}-\d\d-\d\d.*")


class ColumnTraits:
    """What a table's columns look like.

    Columns are positions in a row. `rows` are those that count, and may be narrowed at first.
    """

    def __init__(self, table: Table) -> None:
        self.header, self.rows = table.header, table.rows
        self.names = list(map(column_name, table.header))
        self.counts = cache(self._counts)

    def values(self, at: int) -> set[str]:
        return set(self.counts(at))

    def sample(self, at: int) -> list[str]:
        return [cells[at] for _, cells in self.rows[:: max(1, len(self.rows) // _SAMPLED_ROWS)]]

    def column_of_images(self, files_for: Callable[[str], Sequence[str]]) -> int | None:
        """Find a column of which most cells name images. Of several, take the most varied."""
        found = {
            at: len(named)
            for at in range(len(self.names))
            if len(named := set(filter(files_for, cells := set(self.sample(at))))) > len(cells) / 2
        }
        return max(found, key=lambda at: found[at], default=None)

    def say_more(
        self, path: int | None, labels: Mapping[int, str], classes: set[str], *, has_splits: bool
    ) -> bool:
        """Tell whether the other columns hold splits, verdicts, or classes that are not `labels`.

        `labels` are by row, and among `classes`. One row that differs is a correction.
        """
        others = [at for at in range(len(self.names)) if at != path]
        own = set(labels.values())
        # Within one class's folder, only the name of another class says more.
        most = len(self.rows) / 3 if len(own) > 1 else 0
        rivals = [
            at
            for at in others
            if self.could_be_classes(at)
            and (self.values(at) <= classes or 1 < len(self.values(at) - {""}) <= most)
            and not (self.is_aside(at) or self.is_circumstance(at))
        ]

        def agrees(at: int) -> bool:
            pairs = {(class_key(self.rows[row][1][at]), label) for row, label in labels.items()}
            swapped = any(cell in classes and cell != label for cell, label in pairs)
            return len(pairs) == len(dict(pairs)) == len(own) and not swapped

        if any(self.is_split(at) and not has_splits for at in others):
            return True
        if any(self.accepted(at) and not agrees(at) for at in others):
            return True
        return bool(rivals) and not any(map(agrees, others))

    def could_be_classes(self, at: int) -> bool:
        """Classes recur, and are neither measurements nor dates."""
        values, filled = self.values(at) - {""}, len(self.rows) - self.counts(at)[""]
        recur = 0 < len(values) <= max(filled / 2, _FEW_VALUES)
        measured = sum(bool(_FRACTION_OR_DATE.fullmatch(each)) for each in values)
        return recur and (len(values) <= _FEW_VALUES < filled / 2 or measured <= len(values) / 2)

    def is_aside(self, at: int) -> bool:
        """Say whether a column plainly holds something other than classes."""
        return (
            bool(BOOKKEEPING.fullmatch(self.names[at])) or self.is_patient(at) or self.is_split(at)
        )

    def is_circumstance(self, at: int) -> bool:
        return bool(_CIRCUMSTANCE.fullmatch(self.names[at]))

    def has_ids(self, at: int) -> bool:
        """A column called `lesion` or `group` with a few words in it holds classes."""
        values = self.values(at)
        return len(values) > _FEW_VALUES or bool(re.search(r"\d", "".join(values)))

    def is_patient(self, at: int) -> bool:
        return bool(_PATIENT.fullmatch(self.names[at])) and self.has_ids(at)

    def is_split(self, at: int) -> bool:
        values = self.values(at) - {""}
        if not (len(values) <= _FEW_SPLITS and len(self.values(at)) > 1):
            return False
        # Not the keys, since PublicTest has its words only by their case.
        cells = {cells[at] for _, cells in self.rows[:: max(1, len(self.rows) // 5000)]}
        splits = splits_named_in(cells)
        # A one-hot column may be called `train`, among other vehicles.
        is_alone = not self.is_binary(at) or sum(map(self.is_binary, range(len(self.names)))) < 3
        is_named = _SPLIT.fullmatch(self.names[at]) and (is_alone or self.names[at] != "train")
        return bool(is_named) or len(splits) > 1

    def accepted(self, at: int) -> list[str]:
        """For a column of verdicts, return the values that let a label stand."""
        values = self.values(at)
        if not 1 < len(values) <= _FEW_VALUES:
            return []
        name = self.names[at].replace("_", " ")
        is_yes_or_no = values <= _YES | IS_NOT_SET | {"n", "f"}
        if is_yes_or_no and _APPROVAL.fullmatch(self.names[at]):
            kept = values & _YES
        elif is_yes_or_no and _REJECTION.search(name):
            kept = values - _YES
        else:
            kept = {value for value in values if not _REJECTION.search(value)}
        return sorted(value or BLANK for value in kept) if kept != values else []

    def is_binary(self, at: int) -> bool:
        return self.values(at) <= IS_SET | IS_NOT_SET

    def is_finding(self, at: int) -> bool:
        return set(map(mark_of, self.values(at))) <= IS_SET | IS_NOT_SET | {UNSURE}

    def lists_findings(self, at: int) -> bool:
        """Tell cells such as `Edema|Effusion`, or lists, whose names recur."""
        return "|" in several_labels({cell.strip() for cell in self.sample(at)} - {""}).values()

    def mostly_agree(self, positions: Sequence[int]) -> bool:
        """Raters set their columns in the same rows, and findings do not."""
        sizes = Counter(sum(mark_of(x[at]) in IS_SET for at in positions) for _, x in self.rows)
        return 3 * sizes[len(positions)] > sizes.total() - sizes[0]

    def share_not_one_hot(self, positions: Sequence[int]) -> float:
        rows = Counter(tuple(cells[at] for at in positions) for _, cells in self.rows)

        def is_one_hot(row: tuple[str, ...]) -> bool:
            marked = [key for key in map(class_key, row) if key not in IS_NOT_SET]
            return len(marked) < 2 and set(marked) <= IS_SET

        return sum(count for row, count in rows.items() if not is_one_hot(row)) / rows.total()

    def pair_one_to_one(self, one: int, other: int) -> bool:
        pairs = {(class_key(cells[one]), class_key(cells[other])) for _, cells in self.rows}
        return len(pairs) == len(self.values(one)) == len(self.values(other))

    def spans(self, at: int, other: int) -> bool:
        """Say whether a value of one column comes with several of the other."""
        pairs = {(cells[at], cells[other]) for _, cells in self.rows if cells[at].strip()}
        return len(pairs) > len({value for value, _ in pairs})

    def first_with_several(self, positions: Sequence[int]) -> tuple[int, list[int]] | None:
        """Return the first line on which several of those columns are set, and which they are."""
        for line, cells in self.rows:
            if len(marked := [at for at in positions if class_key(cells[at]) in IS_SET]) > 1:
                return line, marked
        return None

    def reading(self, role: str, positions: Sequence[int]) -> Reading:
        """Return the override that gives those columns a role."""
        names = [self.header[at].strip() for at in positions]
        return {f"data.columns.{role}": joined_names(names) if names[1:] else names[0]}

    def quoted(self, positions: Iterable[int]) -> str:
        return format_names([repr(self.header[at]) for at in positions], 12)

    def described(self, positions: Iterable[int] | None = None) -> str:
        """Name those columns, or all, each with some of its values."""

        def samples(at: int) -> str:
            cells = dict.fromkeys(cells[at].strip()[:30] for _, cells in self.rows[:1000])
            return ", ".join([cell for cell in cells if cell][:3])

        shown = range(len(self.names)) if positions is None else positions
        return format_names([f"{self.header[at][:40]!r} ({samples(at)})" for at in shown], 12)

    def _counts(self, at: int) -> Counter[str]:
        counts = Counter[str]()
        for cell, count in Counter(cells[at] for _, cells in self.rows).items():
            counts[class_key(cell)] += count
        return counts
