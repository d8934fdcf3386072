"""`fedltf train`: train on a user's own images, with the settings that suit them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.choosing import with_a_reading
from fedltf.cli.commands.run import describe_run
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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the reading and the plan; train nothing.")
    ] = False,
) -> None:
    """Train on your own images, with the settings that suit them."""

    def act(given: Sequence[str]) -> None:
        from fedltf import api

        if dry_run:
            print(describe_run(api.choose_overrides(path, given, from_run), with_settings=False))
        else:
            api.train(path, *given, from_run=from_run)

    options = [*["--from", str(from_run)] * bool(from_run), *["--dry-run"] * dry_run]
    with exit_codes():
        with_a_reading(["train", str(path), *options], overrides or [], act)
