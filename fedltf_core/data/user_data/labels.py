"""Which labels are classes, and which only look like them."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from fedltf_core.data.user_data.listing import SPLIT_NAMES, SplitName, taken_from
from fedltf_core.errors import DataError
from fedltf_core.names import (
    ClassKeys,
    ClassList,
    class_key,
    format_names,
    merge_class_names,
)
from fedltf_core.settings.groups import DataSettings

# What a spreadsheet shows for a formula that failed, in several languages.
_ERROR = r"#(n/a|n/d|nv|n/b|ref!|value!|name\?|div/0!|null!|num!|wert!|bezug!|valeur!)"
_NO_LABEL = re.compile(rf"_?(unlabell?ed|no[ _-]?labels?|not[ _-]?labell?ed)|\[ ?\]|{_ERROR}|")
PERHAPS_NO_LABEL = ("na", "n/a", "nan", "null", "?", "-")
_NO_GROUP = re.compile(rf"na|n/a|nan|null|none|unknown|\?|-|{_ERROR}")
_NUMBER = re.compile(r"(?:^-)?\d+(?:\.\d+)?")
BLANK = "blank"  # Stands for an empty cell in `data.accepted` and `data.absent`.
_LIST = re.compile(r"""(\{"choices": *)?(\[ *['"].*['"] *\]|\[[\d, ]+\])\}?""")
_NO_COMMA = re.compile(r"""(?<=['"]) +(?=['"])|(?<=\d) +(?=\d[\d ]*\]$)""")  # As NumPy writes.
_PATTERNS = (
    r"([^/]+)/[^/]+$",  # The image's own folder.
    r"^([^/]+)/",  # The top folder.
    r"^[^/]+/([^/]+)/",
    r"([^/]*?[^\W\d_])[\W_]*\d+\W*\.\w+$",  # cat.12.jpg, great_dane_7.jpg, dog (3).jpg
    r"(?:^|/)([^\W_]+)[ ._-][^/]*\.\w+$",  # The name's first word.
    r"[ ._-]([^\W_]+)\.\w+$",  # Its last.
)
_FEW_CLASSES, _SAMPLED_PATHS = 4, 20_000


class LabelRules:
    """Reads one label, group, split or verdict as the settings say, whatever the others are."""

    def __init__(self, settings: DataSettings) -> None:
        self.key = ClassKeys(settings.classes or ())
        self._classes = set(map(self.key, settings.classes or ()))
        self._marks = set(map(self.key, settings.unlabelled or ()))
        self._accepted = set(map(class_key, settings.accepted or ()))
        self._blank = settings.blank_label or ""
        pairs = (pair.rsplit(":", 1) for pair in settings.splits or ())
        self._splits = SPLIT_NAMES | {class_key(value): cast(SplitName, to) for value, to in pairs}

    def is_named_class(self, label: str) -> bool:
        return self.key(label) in self._classes

    def means_no_label(self, label: str) -> bool:
        key = self.key(label)
        return key in self._marks or (key not in self._classes and bool(_NO_LABEL.fullmatch(key)))

    def label(self, cell: str) -> str:
        """Return a cell's label. A list of one name, as Python or JSON write it, is that name."""
        names = listed(cell.strip())
        return names[0] if len(names) == 1 else cell.strip() or self._blank

    def group(self, cell: str) -> str:
        return "" if _NO_GROUP.fullmatch(key := class_key(cell)) else key

    def split(self, cell: str) -> SplitName | None:
        return self._splits.get(class_key(cell))

    def accepts(self, verdict: str) -> bool:
        return (class_key(verdict) or BLANK) in self._accepted


def class_list(
    trained: Mapping[str, int],
    tested: Collection[str],
    settings: DataSettings,
    *,
    fixed: Sequence[str] | None,
) -> ClassList:
    """Merge the labels' spellings into classes, and refuse those that cannot be learnt or tested.

    `trained` counts each spelling. `fixed` gives the classes, if the labels do not decide them.
    """
    key = LabelRules(settings).key
    if trained and tested and set(map(key, trained)).isdisjoint(map(key, tested)):
        raise DataError(
            f"The test set shares no class with training. It has {format_names(sorted(tested))}, "
            f"and training has {format_names(sorted(trained))}. Give the classes the same names "
            "in both, or name another test set."
        )
    classes = merge_class_names(trained, tested, fixed, key)
    return _by_their_numbers(classes) if settings.ordered and not fixed else classes


def _by_their_numbers(classes: ClassList) -> ClassList:
    numbers = {name: _NUMBER.findall(name) for name in classes.names}
    grades = {float(found[0]): name for name, found in numbers.items() if len(found) == 1}
    if len(grades) < len(numbers):
        raise DataError(
            f"data.ordered needs the order of {format_names(classes.names, 20)}, which have no "
            "number each. List them in data.classes, from the mildest to the worst."
        )
    return replace(classes, names=tuple(grades[number] for number in sorted(grades)))


def order_notes(classes: Sequence[str], settings: DataSettings) -> list[str]:
    """Suggest `data.ordered` for three or more consecutive numbers."""
    numbers = sorted(
        int(key) for name in classes if re.fullmatch(r"-?\d{1,9}", key := class_key(name))
    )
    are_grades = len(classes) == len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
    text = "The classes are consecutive numbers. If they are grades, add data.ordered=true."
    return [text] * (are_grades and not settings.ordered)


def mark_warnings(classes: Sequence[str], settings: DataSettings) -> list[str]:
    """Warn of a class that often stands for a missing label, unless the user named the classes."""
    keys = {class_key(name): name for name in classes}
    others = keys.keys() - {"-1"}
    is_on_a_scale = others == {"1"} or any(re.fullmatch(r"-\d+", each) for each in others)
    doubtful = [*(() if is_on_a_scale else ("-1",)), *PERHAPS_NO_LABEL]
    return [
        f"{keys[key]!r} is taken as a class. If it means no label, add "
        f"data.unlabelled={','.join([*(settings.unlabelled or ()), keys[key]])}."
        for key in doubtful
        if key in keys and not settings.classes
    ]


def listed(cell: str) -> list[str]:
    """Return the names in a list as Python or JSON write it; none for any other text."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if match := _LIST.fullmatch(cell):
            return [str(each).strip() for each in ast.literal_eval(_NO_COMMA.sub(",", match[2]))]
    return []


def label_patterns(paths: Sequence[str]) -> Iterator[str]:
    """Yield those that give most of the images one of several labels, which recur."""
    sample = paths[:: max(1, len(paths) // _SAMPLED_PATHS)]
    for pattern in _PATTERNS:
        labels = Counter(filter(None, (taken_from(path, pattern) for path in sample)))
        recur = 1 < len(labels) <= max(labels.total() / 5, _FEW_CLASSES)
        if recur and labels.total() >= len(sample) / 2:
            yield pattern
