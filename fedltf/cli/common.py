"""What the commands share: their arguments, their exit codes, and the choice of a reading."""

import io
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedltf_core.errors import ChoiceError, DataError, FedLTFError, Offer, offers_text
from fedltf_core.events import printable

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDE]...", help="key=value, such as data=folder data.path=images"),
]
Model = Annotated[Path, typer.Argument(help="A model file or a run folder.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]


@contextmanager
def exit_codes() -> Iterator[None]:
    """Exit with an error's own code, or with 130 on Ctrl-C and SIGTERM, and print no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except FedLTFError as error:
        _print_error(f"Error: {error}", error)
        raise typer.Exit(error.exit_code) from None
    except KeyboardInterrupt as interruption:
        _print_error("Interrupted.", interruption)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_error(text: str, cause: BaseException) -> None:
    print(printable("\n".join([text, *getattr(cause, "__notes__", [])])), file=sys.stderr)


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
