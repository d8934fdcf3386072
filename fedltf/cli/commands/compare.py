"""`fedltf compare`: train a grid of runs, and tabulate them."""

from typing import Annotated

import typer

from fedltf.cli.exits import exit_codes


def compare(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as method=fedavg,fedltf seed=0,1,2"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and estimate their time.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="How many runs to train at once.")] = 1,
) -> None:
    """Run every combination of comma lists, or experiment=NAME, and write tables and a report."""
    with exit_codes():
        from fedltf.compare import compare_runs

        compare_runs(overrides or [], dry_run=dry_run, jobs=jobs)
