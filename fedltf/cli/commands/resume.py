"""`fedltf resume`: go on with a stopped run."""

from typing import Annotated

import typer

from fedltf.cli.arguments import RunPath
from fedltf.cli.exits import exit_codes


def resume(
    folder: RunPath,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as federation.min_sites=2"),
    ] = None,
) -> None:
    """Go on from a run's last finished round."""
    with exit_codes():
        from fedltf import api

        api.resume(folder, *(overrides or []))
