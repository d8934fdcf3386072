"""Read several findings in an image: joined in one cell, or from a column for each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache

import numpy as np

from fedltf_core.data.dataset import Labels
from fedltf_core.data.user_data.labels import BLANK, PERHAPS_NO_LABEL, LabelRules, listed
from fedltf_core.data.user_data.listing import Entry, Listing
from fedltf_core.errors import DataError, UnexplainedError
from fedltf_core.names import class_key, format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.targets import (
    MOST_FINDINGS,
    NO_FINDING,
    Target,
    findings_text,
    means_no_finding,
    read_findings,
)

IS_SET = {"1", "true", "yes", "x"}
IS_NOT_SET = {"0", "false", "no", ""}
UNSURE = "-1"
RARELY = 0.01  # Of the labels. So few with several findings may be slips.

_SEPARATORS = {"semicolon": ";", "comma": ",", "plus": "+", "space": " "}
_MARKS = {"y": "1", "t": "1", "n": "0", "f": "0"} | dict.fromkeys(PERHAPS_NO_LABEL, "")


def mark_of(cell: str) -> str:
    """Return a cell of a finding's column, with Y and N as 1 and 0, and NA as a blank."""
    return _MARKS.get(key := class_key(cell), key)


def several_labels(labels: Collection[str]) -> dict[str, str]:
    """Pick the cells that join labels which are used elsewhere, each with its separator.

    A name such as `great white shark` or `tench, Tinca tinca` is one label.
    """
    lists = list(map(listed, labels))
    if len(set(map(len, lists))) == 1 and "".join(map("".join, lists)).isdigit():
        return {}  # As many numbers in every cell are a box, or a one-hot vector.
    found = {
        label: "|"
        for label in labels
        if listed(label)[1:] or ("|" in label and read_findings(label)[1] < 0)
    }
    whole = set(map(class_key, labels))
    for separator in ("|", *_SEPARATORS.values()):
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
                found.setdefault(label, separator)
    return found


def are_findings(labels: Counter[str], settings: DataSettings, listing: Listing) -> bool:
    """Say whether a column's cells list findings. Only `|` and lists say so beyond doubt."""
    if settings.findings is False or settings.separator:
        return settings.findings is not False
    rules = LabelRules(settings)
    several = {
        label: separator
        for label, separator in several_labels(labels.keys() - {""}).items()
        if not (rules.is_named_class(label) or rules.means_no_label(label))
    }
    cells, as_classes = (
        format_names(list(map(repr, sorted(several))), 5),
        {"data.findings": "false"},
    )
    if several and "|" not in several.values():
        names = [name for name, each in _SEPARATORS.items() if each in several.values()]
        readings = [{"data.separator": name} for name in names]
        text = f"Some cells may join several findings: {cells}."
        listing.doubts.append(UnexplainedError(text, [*readings, as_classes]))
    elif (
        settings.findings == "auto"
        and 0 < sum(map(labels.__getitem__, several)) < RARELY * labels.total()
    ):
        text = f"Only a few cells have several labels: {cells}. If they are slips, correct them."
        listing.doubts.append(UnexplainedError(text, [{"data.findings": "true"}, as_classes]))
    return settings.findings is True or bool(several)


def from_cell(cell: str, settings: DataSettings) -> str:
    """Return a cell's findings as `findings_text` writes them."""
    separator = _SEPARATORS[settings.separator] if settings.separator else "|"
    marks, others = read_findings("|".join(listed(cell) or cell.split(separator)))
    return findings_text(marks, is_whole=others == 0)


def from_columns(
    names: Sequence[str],
    rows: Sequence[Sequence[str]],
    sites: Sequence[str],
    settings: DataSettings,
) -> list[str]:
    """Return each row's findings. A column that is blank all over a site is never absent there."""
    absent = {"" if mark == BLANK else mark for mark in settings.absent or ()}
    recorded = {
        (site, at) for site, row in zip(sites, rows, strict=True) for at, x in enumerate(row) if x
    }
    names = [name.strip().replace("|", "/") for name in names]
    are_findings = [not means_no_finding(name) for name in names]

    @cache
    def text(site: str, row: tuple[str, ...]) -> str:
        has_none = any(
            cell in IS_SET and not own for cell, own in zip(row, are_findings, strict=True)
        )
        is_absent = IS_NOT_SET - {""} | absent | ({""} if has_none else set())
        marks = {
            names[at]: int(cell in IS_SET)
            for at, cell in enumerate(row)
            if are_findings[at] and (site, at) in recorded and cell in IS_SET | is_absent
        }
        return findings_text(marks, is_whole=False)

    return [text(site, tuple(row)) for site, row in zip(sites, rows, strict=True)]


def explain_columns(
    rows: Iterable[Sequence[str]], settings: DataSettings, listing: Listing
) -> None:
    """Say what blanks and -1 were taken for, and doubt columns in which nothing is absent."""
    counts, absent = Counter(cell for row in rows for cell in row), settings.absent or ()
    unclear = [mark for mark, cell in ((BLANK, ""), (UNSURE, UNSURE)) if counts[cell]]
    for mark in unclear:
        other = f" If it means absent, add data.absent={','.join([*absent, mark])}."
        listing.notes.append(
            f"In the findings' columns, {mark} is taken for "
            f"{'absent' if mark in absent else 'not assessed'}, "
            f"{counts[mark.replace(BLANK, '')]:,} times.{other * (mark not in absent)}"
        )
    if unclear and not absent and not counts.keys() & IS_NOT_SET - {""}:
        text = "No cell in the findings' columns says that a finding is absent."
        listing.doubts.append(UnexplainedError(text, [{"data.absent": mark} for mark in unclear]))


def spellings_of(labels: Iterable[str], *, findings: bool) -> Counter[str]:
    """Count the images by the name of their class, or of each of their findings."""
    counts = Counter(label for label in labels if label)
    if not findings:
        return counts
    names = Counter[str]()
    for label, count in counts.items():
        names.update({name: count * mark for name, mark in read_findings(label)[0].items()})
    return names


def refuse_too_many(findings: Sequence[str]) -> None:
    if len(findings) > MOST_FINDINGS:
        raise DataError(
            f"The data has {len(findings):,} findings, and the limit is {MOST_FINDINGS}: "
            f"{format_names(findings)}. Keep the commonest, or name their columns in "
            "data.columns.label. If each label is one class, add data.findings=false."
        )


def numbered_findings(entries: Sequence[Entry], target: Target) -> tuple[Labels, list[str]]:
    """Return the labels, and notes. What no label at a site names was not assessed there."""
    by_site, notes = defaultdict(list), []
    for row, entry in enumerate(entries):
        by_site[entry.site].append(row)
    number = cache(target.number)
    answers = target.by_question(
        [number(entry.label) or 0 if entry.label else -1 for entry in entries]
    )
    for site, rows in sorted(by_site.items()):
        named = spellings_of((entries[row].label for row in rows), findings=True)
        unnamed = ~(target.by_question([number("|".join(named) or NO_FINDING) or 0])[0] == 1)
        answers[np.ix_(rows, unnamed.nonzero()[:, 0].tolist())] = -1
        if names := [name for name, x in zip(target.classes, unnamed, strict=True) if x]:
            where = (
                f"at {site}"
                if site
                else "in the test set" * all(entries[r].split != "train" for r in rows)
            )
            notes.append(
                f"Never recorded {where or 'here'}, and so not assessed: {format_names(names)}."
            )
    if none := sum(entry.label == NO_FINDING for entry in entries):
        notes.append(
            f"{none:,} images have no finding at all. {NO_FINDING!r} is no class of its own."
        )
    return target.labels_of(answers).numpy(), notes
