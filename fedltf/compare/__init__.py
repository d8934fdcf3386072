"""`fedltf compare`: many runs from one command, and their tables and report."""

from collections.abc import Sequence


def compare_runs(overrides: Sequence[str], *, dry_run: bool, jobs: int) -> None:
    from fedltf.compare.grid import read_sweep

    sweep = read_sweep(overrides)  # Before PyTorch is loaded, so that a typo is refused at once.
    from fedltf.compare.command import describe_sweep, run_sweep

    if dry_run:
        describe_sweep(sweep, jobs)
    else:
        run_sweep(sweep, jobs)
