"""Find the images that belong together, where no column or pattern is named for that."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.cache import FileInfo
from fedltf_core.data.user_data.listing import Entry, Listing, taken_from
from fedltf_core.errors import Reading, UnexplainedError
from fedltf_core.names import class_key
from fedltf_core.probe.labels import FOLDS
from fedltf_core.settings.groups import DataSettings

_PATIENT = r"(?i)(?<![a-z])((?:patient|subject|sub|participant|person|case|slide|lesion)[ _-]?\d+)"
_NO_GROUPS = {"data.group_pattern": "none"}


def with_groups(
    train: list[Entry],
    test: list[Entry],
    inspected: Mapping[str, FileInfo],
    listing: Listing,
    settings: DataSettings,
) -> tuple[list[Entry], Reading]:
    """Group the training images. Also return the override that would name those groups."""
    if any(entry.group for entry in train):
        return train, {}
    if (grouped := _by_patient_id(train, test, inspected, listing)) is not None:
        return grouped, {}
    if settings.group_pattern != "auto" or settings.columns.group:
        return train, {}
    for source, reading, group_of in _sources(train, listing):
        groups = list(map(group_of, train))
        if not _fill_the_folds(train, groups, by_label=not listing.findings):
            continue
        ((key, value),) = reading.items()
        if shared := set(groups) & set(map(group_of, test)) - {""}:
            listing.doubts.append(
                UnexplainedError(
                    f"{source} suggests groups, and {len(shared):,} of them have both training and "
                    "test images. If they are the same patients or things, the score is too high "
                    "unless those are left out of training.",
                    [reading, _NO_GROUPS],
                )
            )
        listing.notes.append(
            f"{source} makes {len(set(groups) - {''}):,} groups, whose images stay together, as "
            f"with {key}={value}. data.group_pattern=none turns that off."
        )
        return [replace(e, group=g) for e, g in zip(train, groups, strict=True)], reading
    listing.warnings += [
        f"The column {name!r} looks like the id of a patient or a lesion, but has too few values "
        "to fill the folds, and so is not the group. The score can then be far too high."
        for name in listing.group_columns[:1]
    ]
    return train, {}


def private_group_warnings(train: Sequence[Entry], test: Sequence[Entry]) -> list[str]:
    """Say what a private run leaves undone for a table's groups, or for DICOM's patients."""
    trained, tested = (Counter(e.group for e in part if e.group) for part in (train, test))
    warnings = []
    if (largest := max(trained.values(), default=0)) > max(len(train) / 2, 1):
        warnings.append(
            f"One group or PatientID has {largest:,} of the {len(train):,} images, and with "
            "privacy.epsilon they count as one. If they are of several patients, give a table "
            "with a group for each."
        )
    if shared := trained.keys() & tested.keys():
        warnings.append(
            f"{len(shared):,} groups have both training and test images, which flatters the score. "
            "A private run leaves none of them out, so put each group on one side."
        )
    return warnings


def _sources(
    train: Sequence[Entry], listing: Listing
) -> Iterator[tuple[str, Reading, Callable[[Entry], str]]]:
    """Yield the ways to group the images, the surest first."""

    def by(pattern: str) -> tuple[Reading, Callable[[Entry], str]]:
        return {"data.group_pattern": pattern}, lambda e: class_key(taken_from(e.path, pattern))

    for name in listing.group_columns[:1]:
        yield f"The column {name!r}", {"data.columns.group": name}, lambda e: e.likely_group
    yield "A patient's or a case's number in the paths", *by(_PATIENT)
    pairs = {(entry.path.rpartition("/")[0], entry.label) for entry in train if entry.label}
    folders = [(folder.split("/"), class_key(label)) for folder, label in pairs if folder]
    by_class = {(entry.site, entry.label) for entry in train if entry.label}
    # From just below the class folders, if the labels have any.
    above = [n for parts, label in folders for n, x in enumerate(parts, 1) if class_key(x) == label]
    for depth in range(
        1 + min(above, default=0), max((len(parts) for parts, _ in folders), default=0) + 1
    ):
        below = {(tuple(parts[:depth]), label) for parts, label in folders if parts[depth - 1 :]}
        # A folder of several classes, or of a site's whole class, is only a part of the set.
        if len(below) == len(dict(below)) > len(by_class):
            yield "The level of folders below the classes", *by(rf"^((?:[^/]+/){{{depth}}})")


def _fill_the_folds(train: Sequence[Entry], groups: Sequence[str], *, by_label: bool) -> bool:
    """Most images must have a group, and at least half the classes one for each fold."""
    named, by_class = [group for group in groups if group], defaultdict(set)
    if not len(set(named)) < len(named) >= len(train) / 2:
        return False
    for entry, group in zip(train, groups, strict=True):
        if entry.label:
            by_class[class_key(entry.label) if by_label else ""].add(group or entry.path)
    return sum(len(own) >= FOLDS for own in by_class.values()) >= len(by_class) / 2 > 0


def _by_patient_id(
    train: list[Entry], test: list[Entry], inspected: Mapping[str, FileInfo], listing: Listing
) -> list[Entry] | None:
    """Make DICOM's PatientID the group. No message may quote it."""
    counts = Counter(inspected[entry.file].group for entry in (*train, *test))
    if not (patients := counts.keys() - {""}):
        return None
    if max(counts[each] for each in patients) > max(counts.total() / 2, 1):
        listing.warnings.append(
            "Most of the DICOM files have the same PatientID, so it is not taken as the group. A "
            "patient's images can then be on both sides of a split. Give a table with a group."
        )
        return None
    listing.notes.append(f"PatientID is the group. There are {len(patients):,} patients.")
    tested = {inspected[entry.file].group for entry in test} - {""}
    listing.problems += [
        Problem(entry.path, "its patient has test images too; left out of training")
        for entry in train
        if inspected[entry.file].group in tested
    ]
    grouped = (replace(entry, group=inspected[entry.file].group) for entry in train)
    return [entry for entry in grouped if entry.group not in tested]
