"""`fedltf review`: check labels on a page in the browser."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.exits import exit_codes
from fedltf_core.errors import SettingsError
from fedltf_core.events import printable


class Goal(StrEnum):
    LABELS = "labels"
    MODEL = "model"


def review(
    folder: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, or a deployed site's.")
    ],
    goal: Annotated[
        Goal | None,
        typer.Option(
            help="labels, the default, shows the likeliest errors first; model shows the images "
            "that the model is least sure of."
        ),
    ] = None,
    spot_check: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Measure the true accuracy on N held-out images."),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the corrected label table, and serve no page."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --export replace a file that exists.")
    ] = False,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the page's address.")
    ] = False,
) -> None:
    """Check labels on a page in the browser, or measure the true accuracy."""
    with exit_codes():
        options = {"--goal": goal, "--spot-check": spot_check, "--export": export}
        if len(given := [name for name, value in options.items() if value]) > 1:
            raise SettingsError(f"{' and '.join(given)} do different things. Give one at a time.")
        from fedltf.review import command

        if export:
            said = command.export(folder, export.expanduser(), overwrite=overwrite)
            print(printable("\n".join(said)), file=sys.stderr)
        else:
            command.serve(
                folder,
                goal="model" if goal == Goal.MODEL else "labels",
                spot_check=spot_check,
                port=port,
                browser=not no_browser,
            )
