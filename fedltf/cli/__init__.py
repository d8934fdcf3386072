"""The command line: the app, and its table of commands. Importing it loads no PyTorch."""

import atexit
import gc
from collections.abc import Callable
from typing import Annotated

import typer

from fedltf.cli import check, commands, deploy
from fedltf_core import __version__

# In the order of --help. A function's docstring is its help text.
COMMANDS: dict[str, Callable[..., None]] = {
    "train": commands.train,
    "review": commands.review,
    "run": commands.run,
    "resume": commands.resume,
    "list": commands.list_choices,
    "predict": commands.predict,
    "check": check.check,
    "audit": commands.audit,
    "compare": commands.compare,
    "evaluate": commands.evaluate,
    "report": commands.report,
    "export": commands.export,
}

# With Rich installed, Typer 0.20 escapes brackets even in plain help, and prints the backslashes.
typer.core.HAS_RICH = False

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(deploy.app, name="deploy")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedltf {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train one image classifier across sites whose labels are often wrong."""
    atexit.register(gc.freeze)  # Else collecting PyTorch's objects delays the exit by a second.
