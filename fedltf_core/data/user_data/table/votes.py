"""Make one label of all that a table gives an image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import Entry
from fedltf_core.names import class_key, format_names
from fedltf_core.targets import findings_text, read_findings


@dataclass(frozen=True, slots=True)
class Vote:
    """One label for an image. `entry` has it, or none; `rater` is None if the table names none."""

    line: int
    entry: Entry
    rater: str | None


def merge_votes(votes: Sequence[Vote], key: Callable[[str], str], problems: list[Problem]) -> Entry:
    """Take the commonest label, and none on a tie."""
    entry = votes[0].entry
    if len(votes) == 1:
        return entry
    given = [vote for vote in votes if vote.entry.label]
    spelling = {key(vote.entry.label): vote.entry.label for vote in given}
    # A rater whose row is repeated has still one vote.
    cast = dict.fromkeys((vote.rater or vote.line, key(vote.entry.label)) for vote in given)
    ranked = Counter(label for _, label in cast).most_common()
    is_tie = len(ranked) > 1 and ranked[0][1] == ranked[1][1]
    label = "" if is_tie or not ranked else spelling[ranked[0][0]]
    if votes[0].rater is None:
        lines = f"lines {format_names([str(vote.line) for vote in votes])} of the table"
        names = " and ".join(map(repr, spelling.values()))
        used = f"used as {label!r}" if label else "used without a label"
        how = f"{lines} label it {names}; {used}" if ranked[1:] else f"it is on {lines}; used once"
        problems.append(Problem(entry.path, f"duplicate: {how}"))
    shown = votes[0].rater is not None or len(ranked) > 1
    tally = "; ".join(f"{spelling[each]}: {count}" for each, count in ranked) if shown else ""
    ballots = tuple(spelling[each] for each, count in ranked for _ in range(count) if shown)
    return replace(entry, label=label, votes=tally, ballots=ballots)


def merge_findings(votes: Sequence[Vote]) -> Entry:
    """Give a rater the findings of all their rows, and the image those of most of its raters."""
    by_rater = defaultdict(list)
    for vote in votes:
        by_rater[vote.rater].append(vote.entry.label)
    labels = [_joined(own, by_majority=False) for own in by_rater.values()]
    return replace(votes[0].entry, label=_joined(labels, by_majority=True))


def _joined(labels: Sequence[str], *, by_majority: bool) -> str:
    if len(labels) == 1:
        return labels[0]
    spelt = dict[str, str]()
    read = [
        ({spelt.setdefault(class_key(n), n): x for n, x in own.items()}, rest)
        for own, rest in map(read_findings, filter(None, labels))
    ]
    marks = {}
    for name in spelt.values():
        cast = Counter(own.get(name, rest) for own, rest in read)
        if not by_majority or cast[1] != cast[0]:
            marks[name] = int(cast[1] > cast[0] * by_majority)
    # After a tie, the findings that no rater named can no longer be told from the one in doubt.
    is_whole = len(marks) == len(spelt) and any(rest == 0 for _, rest in read)
    return findings_text(marks, is_whole=is_whole)
