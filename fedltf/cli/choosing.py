"""Show the readings of doubtful data as whole commands, and on a terminal let the user pick one."""

import shlex
import sys
from collections.abc import Callable, Sequence

import typer

from fedltf_core.errors import ChoiceError, DataError, Offer, offers_text
from fedltf_core.events import printable


def with_a_reading(
    command: Sequence[str], overrides: Sequence[str], act: Callable[[Sequence[str]], object]
) -> None:
    """Call `act` with the overrides. `command` is what stands between `fedltf` and them."""
    try:
        act(overrides)
    except ChoiceError as error:
        choices = [_joined(overrides, offer) for offer in error.offers]
        lines = [shlex.join(["fedltf", *command, *each]) for each in choices]
        heading = f"{error.seen}\n\nNothing is trained on a guess. These readings explain the data:"
        text = offers_text(heading, error.offers, lines)
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise DataError(text) from None
        print(printable(f"{text}\n"), file=sys.stderr)
        number = -1
        while not 0 <= number <= len(choices):
            number = typer.prompt("Which one is right? 0 stops", 0, type=int, err=True)
        if not number:
            raise DataError("No reading was chosen.") from None
        act(choices[number - 1])


def _joined(overrides: Sequence[str], offer: Offer) -> list[str]:
    """Drop the user's overrides that the offer replaces, or leaves no use for."""
    idle = ("partition",) * offer.has_sites
    idle += ("data.columns.", "data.encoding") * (offer.reading.get("data") == "sites")
    kept = [each for each in overrides if not each.startswith(idle)]
    return [each for each in kept if each.partition("=")[0] not in offer.reading] + offer.overrides
