"""List a source and read its files' headers: all that is known before decoding."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import tomli_w

from fedltf_core.data.dataset import Problem, subset_rows
from fedltf_core.data.user_data.cache import FileInfo, ImageCache
from fedltf_core.data.user_data.file_by_file import list_file_by_file
from fedltf_core.data.user_data.findings import spellings_of
from fedltf_core.data.user_data.folders import list_test_folder
from fedltf_core.data.user_data.groups import private_group_warnings, with_groups
from fedltf_core.data.user_data.labels import class_list
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.data.user_data.listing import MAX_UNREADABLE, Entry, Listing, taken_from
from fedltf_core.data.user_data.preprocessing import combined_stats, median_white_level
from fedltf_core.data.user_data.table.reader import list_test_table
from fedltf_core.errors import (
    ChoiceError,
    DataError,
    FedLTFError,
    Offer,
    Reading,
    UnexplainedError,
    offers_text,
    readable_paths,
)
from fedltf_core.images.preprocessing import ImageStats
from fedltf_core.names import class_key, format_names, name_key, naming_files
from fedltf_core.settings.blocks import assign
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.parse import PATH_KEYS

_MOST_TRIALS, _MOST_OFFERS, _MOST_DOUBTS = 60, 20, 4
_SITE_KEYS = {"data.path": "data-path", "data.labels": "labels"}


@dataclass(frozen=True)
class Survey:
    """The images whose headers can be read, in order of path. `tried` counts the others too."""

    train: list[Entry]
    test: list[Entry]
    inspected: dict[str, FileInfo]
    tried: int
    problems: list[Problem]
    notes: list[str]
    warnings: list[str]
    findings: bool
    tables: list[str]
    grouped_by: Reading  # The override that would name the groups that were found.

    def spellings(self, entries: Iterable[Entry]) -> Counter[str]:
        return spellings_of((entry.label for entry in entries), findings=self.findings)

    def stats(self) -> ImageStats:
        """Sum up the training images' size, colour and bit depth."""
        return combined_stats([self.inspected[entry.file].stats for entry in self.train])

    def white_levels_by_site(self) -> dict[str, int]:
        """Return the white level that suits each site's deep images; 0 if it has none."""
        by_site = defaultdict(list)
        for entry in self.train:
            by_site[entry.site].append(self.inspected[entry.file].stats)
        return {site: median_white_level(stats) for site, stats in by_site.items()}


@readable_paths()
def survey_data(settings: DataSettings, cache: ImageCache, site: str = "") -> Survey:
    """List the training and test images, and read their headers.

    With `site`, pass over the test images, and the rows that a table gives to other sites.

    Raises:
        ChoiceError: Something is unexplained. It offers the readings that explain all.
    """

    def tried(other: DataSettings) -> ReadingResult:
        survey = _survey(other, cache, site)
        unreadable = sum(problem.unreadable for problem in survey.problems)
        return ReadingResult(
            survey.train, survey.test, unreadable / max(1, survey.tried), survey.findings
        )

    try:
        return _survey(settings, cache, site)
    except UnexplainedError as doubt:
        raise with_offers(doubt, settings, tried, at_a_site=bool(site)) from None


def _survey(settings: DataSettings, cache: ImageCache, site: str) -> Survey:
    list_images = list_file_by_file if settings.file_by_file else LAYOUTS[settings.type].list_images
    listing = list_images(settings, cache.root) if settings.path else Listing()
    if listing.tables:
        listing.notes.insert(0, f"The labels are from {format_names(listing.tables)}.")
    if site:
        wanted = ("", name_key(site))
        listing.entries = [entry for entry in listing.entries if name_key(entry.site) in wanted]
    train, test = _train_and_test(listing, settings, cache.root)
    listing.findings |= settings.findings is True
    listing.doubts += [] if site else listing.one_class
    _stop_at_a_doubt(listing, settings)
    if site and test:
        listing.problems.append(
            Problem(
                test[0].path,
                "not used, nor the other val and test images: only the server has a test set",
            )
        )
        test = []
    train = [train[row] for row in subset_rows(len(train), settings.train_images, "train_images")]
    if test:
        test = [test[row] for row in subset_rows(len(test), settings.test_images, "test_images")]
    tried = len(train) + len(test) + sum(problem.unreadable for problem in listing.problems)
    found = cache.inspect([entry.file for entry in (*train, *test)])
    inspected = {file: info for file, info in found.items() if isinstance(info, FileInfo)}
    listing.problems += [
        Problem(entry.path, f"unreadable: {found[entry.file]}", unreadable=True)
        for entry in (*train, *test)
        if entry.file not in inspected
    ]
    train, test = ([e for e in part if e.file in inspected] for part in (train, test))
    grouped_by: Reading = {}
    if settings.file_by_file:
        train, test = (
            [replace(e, group=e.group or inspected[e.file].group) for e in part]
            for part in (train, test)
        )
        listing.warnings += private_group_warnings(train, test)
    else:
        train, grouped_by = with_groups(train, test, inspected, listing, settings)
        _stop_at_a_doubt(listing, settings)
    if several := [e.path for e in (*train, *test) if inspected[e.file].frames > 1]:
        listing.notes.append(
            f"Only the first frame is read of {len(several):,} files that have several, such as "
            f"{several[0]}."
        )
    if marks := listing.marks:
        listing.notes.append(
            f"{format_names([repr(mark) for mark in sorted(marks)])} is taken to mean no label, "
            f"{marks.total():,} times. To make it a class, name all the classes in data.classes."
        )
    return Survey(
        train,
        test,
        inspected,
        tried,
        listing.problems,
        listing.notes,
        listing.warnings,
        listing.findings,
        listing.tables,
        grouped_by,
    )


def _stop_at_a_doubt(listing: Listing, settings: DataSettings) -> None:
    if listing.doubts and not (settings.settled or settings.file_by_file):
        raise listing.doubts[0]


def _by_group_pattern(listing: Listing, pattern: str) -> Listing:
    if pattern not in ("auto", "none") and listing.entries:
        groups = [class_key(taken_from(entry.path, pattern)) for entry in listing.entries]
        if not any(groups):
            text = "data.group_pattern fits no path, and so makes no group."
            listing.warnings.append(naming_files(text, listing.entries[0].path))
        listing.entries = [
            replace(entry, group=group or entry.group)
            for entry, group in zip(listing.entries, groups, strict=True)
        ]
    return listing


def _train_and_test(
    listing: Listing, settings: DataSettings, cache: Path
) -> tuple[list[Entry], list[Entry]]:
    """Take `data.test` as the test set, or else the test split, or else the val split."""
    splits = defaultdict(list)
    for entry in _by_group_pattern(listing, settings.group_pattern).entries:
        splits[entry.split].append(entry)
    if settings.test:
        named = (list_test_table if settings.test.is_file() else list_test_folder)(settings, cache)
        test, source = _by_group_pattern(named, settings.group_pattern).entries, "data.test"
        test = named.entries = _labelled_as_in(listing, test)
        listing.extend(named)
    else:
        is_scored = (
            settings.file_by_file or not splits["val"] or any(e.label for e in splits["test"])
        )
        source = "test" if splits["test"] and is_scored else "val"
        test = splits[source]  # type: ignore[index]
    tested = {entry.file for entry in test}
    for split in ("val", "test"):
        if unused := sum(entry.file not in tested for entry in splits[split]):
            listing.notes.append(
                f"The {unused:,} {split} images are not used: the test set is {source}."
            )

    if settings.file_by_file:  # Else one test file could decide whether val files are trained on.
        tested |= {entry.file for split in ("val", "test") for entry in splits[split]}
    train = _apart_from(listing, tested, by_group=not settings.file_by_file)
    listing.problems += [
        Problem(entry.path, "skipped: a test image needs a label")
        for entry in test
        if not entry.label
    ]
    return sorted(train, key=_order), sorted((e for e in test if e.label), key=_order)


def _labelled_as_in(listing: Listing, test: list[Entry]) -> list[Entry]:
    """Move the images that a test list names without a label from `listing` to the test set."""
    bare = {entry.file for entry in test if not entry.label}
    moved = {e.file: replace(e, split="test", site="") for e in listing.entries if e.file in bare}
    listing.entries = [entry for entry in listing.entries if entry.file not in moved]
    return [moved.get(entry.file, entry) for entry in test]


def _apart_from(listing: Listing, tested: set[str], *, by_group: bool) -> list[Entry]:
    """Return the training images, without those that are held out or share a group with one."""
    held = {
        e.group for e in listing.entries if e.group and (e.split != "train" or e.file in tested)
    }
    kept = []
    for entry in (each for each in listing.entries if each.split == "train"):
        if entry.file in tested:
            why = "duplicate: it is in the test set too; left out of training"
        elif by_group and entry.group in held:
            why = f"its group {entry.group!r} has val or test images too; left out of training"
        else:
            kept.append(entry)
            continue
        listing.problems.append(Problem(entry.path, why))
    return kept


def _order(entry: Entry) -> tuple[str, str]:
    return entry.path, entry.site


class ReadingResult(NamedTuple):
    """What a reading gives. `unreadable` is a share of the files."""

    train: Sequence[Entry]
    test: Sequence[Entry]
    unreadable: float
    findings: bool


def with_offers(
    doubt: UnexplainedError,
    settings: DataSettings,
    read: Callable[[DataSettings], ReadingResult],
    *,
    at_a_site: bool,
) -> DataError:
    """Return the error to show. A reading that raises a doubt of its own is followed up."""
    trials = iter(range(_MOST_TRIALS))
    found: dict[frozenset[tuple[object, ...]], tuple[Offer, list[str]]] = {}

    def works(reading: Reading, doubts: list[str]) -> bool:
        if reading.get("data") == "sites":
            reading = {key: text for key, text in reading.items() if key != "data.columns.label"}
        is_beyond_a_site = reading.get("data") == "sites" or "data.test" in reading
        if (at_a_site and is_beyond_a_site) or next(trials, None) is None:
            return False
        try:
            outcome = read(other := _with_reading(settings, reading))
            offer = _offer(reading, outcome, other)
        except UnexplainedError as further:
            return len(doubts) < _MOST_DOUBTS and settle(further, reading, doubts)
        except (FedLTFError, OSError):
            return False
        every = (*outcome.train, *outcome.test)
        result = frozenset(
            (e.file, e.label, e.split, e.site, e.group, outcome.findings) for e in every
        )
        if result not in found or len(doubts) < len(found[result][1]):
            found[result] = offer, doubts
        return True

    def settle(error: UnexplainedError, so_far: Reading, doubts: list[str]) -> bool:
        if str(error) in doubts:  # The advice has run in a circle.
            return False
        return any(
            sum(works(so_far | more, [*doubts, str(error)]) for more in readings)
            for readings in (error.readings, error.fallbacks)
        )

    # `fedltf train` must not choose another layout once a key is added.
    kept_as_it_is = {"data": settings.type, "data.columns.label": settings.columns.label}
    start = {} if settings.labels else {key: x for key, x in kept_as_it_is.items() if x}
    if not settle(doubt, start, []):
        return DataError(str(doubt))
    kept = [offer for offer, _ in found.values()][:_MOST_OFFERS]
    seen = "\n".join(next(iter(found.values()))[1])
    if at_a_site:
        return DataError(
            offers_text(f"{seen} Put one of these in site.toml:", kept, map(_as_toml, kept))
        )
    lines = (shlex.join(each.overrides) for each in kept)
    return ChoiceError(offers_text(f"{seen} Add one of these:", kept, lines), seen, kept)


def _with_reading(settings: DataSettings, reading: Reading) -> DataSettings:
    values = settings.model_dump()
    for key, text in reading.items():
        assign(values, "type" if key == "data" else key.removeprefix("data."), text)
    try:
        return DataSettings.model_validate(values)
    except ValueError as error:  # A name that no override can spell.
        raise DataError(str(error)) from error


def _offer(reading: Reading, outcome: ReadingResult, settings: DataSettings) -> Offer:
    """Raise a DataError if a run would refuse what the reading gives."""
    train, test, unreadable, findings = outcome
    spellings, tested = (
        spellings_of((e.label for e in x), findings=findings) for x in (train, test)
    )
    classes = class_list(spellings, tested, settings, fixed=settings.classes)
    labelled = sum(bool(entry.label) for entry in train)
    counts = classes.counts(dict(sorted(spellings.items())))
    if len(counts) < 2 or ("data.test" in reading and not test) or unreadable > MAX_UNREADABLE:
        raise DataError("A run would refuse this reading.")
    kinds = f"with {len(counts):,} findings" if findings else f"in {len(counts):,} classes"
    parts = [
        f"{labelled:,} images {kinds}: "
        + format_names([f"{name} ({count:,})" for name, count in counts.items()], 6)
    ]
    sites, groups = {e.site for e in train} - {""}, {e.group for e in train} - {""}
    others = {
        "without a label": len(train) - labelled,
        "test images": len(test),
        "sites": len(sites),
        "groups": len(groups),
    }
    parts += [f"{count:,} {what}" for what, count in others.items() if count]
    here = os.path.join(Path.cwd(), "")
    typed = [f"{k}={x.removeprefix(here) if k in PATH_KEYS else x}" for k, x in reading.items()]
    return Offer(reading, typed, f"{'; '.join(parts)}; the first is {train[0].path}", bool(sites))


def _as_toml(offer: Offer) -> str:
    pairs = ((_SITE_KEYS.get(key, key), x) for key, x in offer.reading.items() if key != "data")
    return "\n    ".join(key + tomli_w.dumps({"x": text})[1:].rstrip("\n") for key, text in pairs)
