"""The errors that a person is meant to read."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

Reading = dict[str, str]  # Overrides of `data` and its keys.


class FedLTFError(Exception):
    """Base of every error whose message names the cause and the remedy."""

    exit_code = 1


class SettingsError(FedLTFError):
    """The settings cannot be run as given."""

    exit_code = 2


class IdleOverrideError(SettingsError):
    """An override cannot affect this run, though it could another."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class DataError(FedLTFError):
    """A data set, an image or a model file is missing or cannot be read."""

    exit_code = 2
    without_names = "its data cannot be used"  # What a site tells the server instead.


class UnexplainedError(DataError):
    """Data can be read in several ways, or the way that was tried leaves some of it unexplained.

    Attributes:
        readings: The overrides of each reading that might explain it. None has been tried.
        fallbacks: Others, which count only if none of those works.
    """

    def __init__(
        self, message: str, readings: Iterable[Reading] = (), fallbacks: Iterable[Reading] = ()
    ) -> None:
        super().__init__(message)
        self.readings, self.fallbacks = readings, fallbacks


class Offer(NamedTuple):
    """A reading that was tried and works: as a person would type it, and its counts in words."""

    reading: Reading
    overrides: list[str]
    counts: str
    has_sites: bool


class ChoiceError(DataError):
    """The user has to choose among `offers`. `seen` says why."""

    def __init__(self, message: str, seen: str = "", offers: Sequence[Offer] = ()) -> None:
        super().__init__(message)
        self.seen, self.offers = seen, offers


class ChangedDataError(DataError):
    without_names = "its data has changed since the run began"


class LaterFormatError(DataError):
    """A file is sound, but from a later release."""


class RefusedError(FedLTFError):
    """A site's policy forbids a run or an order. The message is for both sides."""


class AwaitingApprovalError(FedLTFError):
    """A site's operator has not yet said yes to a run."""


class RunError(FedLTFError):
    """A run started and could not finish. A resume should be given any `overrides`."""

    overrides: Sequence[str] = ()


class GpuMemoryError(RunError):
    """A GPU ran out of memory. The message has the remedy, and none of PyTorch's figures."""


class DivergedError(RunError):
    """Training gave weights that are not finite, so a resume would fail in the same way."""


def suggestion(wrong: str, choices: Iterable[str], *, list_all: bool = True) -> str:
    """Offer the choice nearest to a mistyped name, then the choices themselves."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(wrong.lower(), known, n=1, cutoff=0.5)
    sentences = [f"Did you mean {nearest[0]}?"] if nearest else []
    if list_all:
        sentences.append(f"The choices are {', '.join(known)}.")
    return " ".join(sentences)


def offers_text(heading: str, offers: Sequence[Offer], lines: Iterable[str]) -> str:
    """Number the offers, each with the line that takes it."""
    pairs = enumerate(zip(offers, lines, strict=True), start=1)
    return heading + "".join(f"\n\n{n:2}. {offer.counts}\n    {line}" for n, (offer, line) in pairs)


@contextmanager
def readable_paths() -> Iterator[None]:
    """Turn the system's refusal of a path, such as a missing permission, into a DataError."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{error.filename} cannot be read ({error.strerror}). "
            "Check the path and its permissions."
        ) from error


def import_extra(module: str, extra: str) -> Any:
    """Import a module, or raise SettingsError naming the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"In a clone of FedLTF, run: pip install '.[{extra}]'"
        ) from error
