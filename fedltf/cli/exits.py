"""Turn what ends a command into a message and an exit code."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fedltf_core.errors import FedLTFError
from fedltf_core.events import printable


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
