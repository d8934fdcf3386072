"""Which labels are classes, and which only look like them."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import cast

from fedltf_core.data.user_data.listing import SPLIT_NAMES, SplitName
from fedltf_core.errors import DataError
from fedltf_core.names import (
    ClassKeys,
    ClassList,
    class_key,
    format_names,
    merge_class_names,
)
from fedltf_core.settings.schema import DataSettings

# What a spreadsheet shows for a formula that failed, in several languages.
_ERROR = r"#(n/a|n/d|nv|n/b|ref!|value!|name\?|div/0!|null!|num!|wert!|bezug!|valeur!)"
_NO_LABEL = re.compile(rf"_?(unlabell?ed|no[ _-]?labels?|not[ _-]?labell?ed)|{_ERROR}|")
_PERHAPS_NO_LABEL = ("na", "n/a", "nan", "null", "?", "-")
_NO_GROUP = re.compile(rf"na|n/a|nan|null|none|unknown|\?|-|{_ERROR}")
BLANK = "blank"  # Stands for an empty cell in `data.accepted`.
_LIST = re.compile(r"""(\{"choices": *)?(\[ *['"].*['"] *\])\}?""")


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
        names = _listed(cell.strip())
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
    several_labels: Iterable[str],
) -> ClassList:
    """Merge the labels' spellings into classes, and refuse those that cannot be learnt or tested.

    `trained` counts each spelling. `fixed` gives the classes, if the labels do not decide them.
    """
    key = LabelRules(settings).key
    named = set(map(key, fixed or ()))
    if several := sorted({repr(each) for each in several_labels if key(each) not in named}):
        raise DataError(
            f"Some images have several labels in one cell: {format_names(several, 5)}. An image "
            "can have only one class, so keep one label for each. If these really are classes, "
            "name all the classes in data.classes."
        )
    if trained and tested and set(map(key, trained)).isdisjoint(map(key, tested)):
        raise DataError(
            f"The test set shares no class with training. It has {format_names(sorted(tested))}, "
            f"and training has {format_names(sorted(trained))}. Give the classes the same names "
            "in both, or name another test set."
        )
    return merge_class_names(trained, tested, fixed, key)


def mark_warnings(classes: Sequence[str], settings: DataSettings) -> list[str]:
    """Warn of a class that often stands for a missing label, unless the user named the classes."""
    keys = {class_key(name): name for name in classes}
    others = keys.keys() - {"-1"}
    is_on_a_scale = others == {"1"} or any(re.fullmatch(r"-\d+", each) for each in others)
    doubtful = [*(() if is_on_a_scale else ("-1",)), *_PERHAPS_NO_LABEL]
    return [
        f"{keys[key]!r} is taken as a class. If it means no label, add "
        f"data.unlabelled={','.join([*(settings.unlabelled or ()), keys[key]])}."
        for key in doubtful
        if key in keys and not settings.classes
    ]


def several_labels(labels: Collection[str]) -> list[str]:
    """Pick the cells that join labels which are used elsewhere, as `cat|dog` does.

    A name such as `great white shark` or `tench, Tinca tinca` is one label.
    """
    found = {label for label in labels if len(_listed(label)) > 1}
    whole = set(map(class_key, labels))
    for separator in "|;,+ ":
        parts = {key: {p.strip() for p in key.split(separator)} - {""} for key in whole}
        uses = Counter(part for each in parts.values() for part in each)
        # Words that combine freely give more cells than there are words, and of several lengths.
        combine = len(parts) > len(uses) and len(set(map(len, parts.values()))) > 1
        joined = [key for key, own in parts.items() if len(own) > 1 and own <= whole]
        if separator == " " and len(joined) == 1 and not joined[0].replace(" ", "").isdigit():
            continue  # One `apple pie` beside `apple` and `pie` is a name.
        for label in labels:
            own = parts[class_key(label)]
            all_recur = all(uses[part] > 1 for part in own) and (combine or separator in "|;")
            if len(own) > 1 and (own <= whole or all_recur or (separator == "|" and own & whole)):
                found.add(label)
    return sorted(found)


def _listed(cell: str) -> list[str]:
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if match := _LIST.fullmatch(cell):
            return [str(each).strip() for each in ast.literal_eval(match[2])]
    return []
