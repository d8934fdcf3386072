"""Try the readings that might explain some data, and offer those that do."""

import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import tomli_w

from fedltf_core.data.user_data.findings import spellings_of
from fedltf_core.data.user_data.labels import class_list
from fedltf_core.data.user_data.listing import MAX_UNREADABLE, Entry
from fedltf_core.errors import (
    ChoiceError,
    DataError,
    FedLTFError,
    Offer,
    Reading,
    UnexplainedError,
    offers_text,
)
from fedltf_core.names import format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.parse import PATH_KEYS
from fedltf_core.settings.tree import assign

_MOST_TRIALS, _MOST_OFFERS, _MOST_DOUBTS = 60, 20, 4
_SITE_KEYS = {"data.path": "data-path", "data.labels": "labels"}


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
