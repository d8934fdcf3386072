"""`fedltf train`: train on a user's own images, with the settings that suit them."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.exits import exit_codes


def train(
    path: Annotated[Path, typer.Argument(help="A folder of images, or a table of labels.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="key=value, such as data.test=test-images"),
    ] = None,
    from_run: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Take this run's settings and its reviews."),
    ] = None,
) -> None:
    """Train on your own images, with the settings that suit them."""
    with exit_codes():
        from fedltf import api

        api.train(path, *(overrides or []), from_run=from_run)
