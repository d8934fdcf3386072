"""Start a run from Python."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedltf.display import Display
from fedltf.runtimes import NO_TELEMETRY, run_in
from fedltf_core.events import listening
from fedltf_core.settings.resolve import resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings


class RunResult(NamedTuple):
    """A completed run: the content of its summary.json, and its folder."""

    summary: dict[str, Any]
    folder: Path


def run(*overrides: str, quiet: bool = False) -> RunResult:
    """Train, as `fedltf run` does.

    Args:
        overrides: One `key=value` each, such as "noise.rate=0.4".
        quiet: Print nothing but warnings.

    Raises:
        SettingsError: The overrides cannot be run. Nothing was trained.
        DataError: The data is missing or damaged. Nothing was trained.
        RunError: The run started and failed.
    """
    os.environ.update(NO_TELEMETRY)  # Flower reads these when it is imported.
    with (
        _with_own_folder(overrides) as settings,
        Display(quiet=quiet) as display,
        listening(display.show),
    ):
        run_in(settings, [*overrides, f"output_dir={settings.output_dir}"])
    from server_app.run_folder import RunFolder  # Late, so that a typo is refused at once.

    summary = RunFolder(settings.output_dir).read_summary()
    assert summary is not None
    return RunResult(summary, settings.output_dir)


@contextmanager
def _with_own_folder(overrides: Sequence[str]) -> Iterator[Settings]:
    """Resolve the settings, and hold a default folder against runs started in the same second."""
    named = split_overrides(overrides).get("output_dir", "null") != "null"
    made: list[Path] | None = None
    while made is None:
        settings = resolve_settings(overrides, base_dir=Path.cwd())
        made = [] if named else _reserve(settings.output_dir)
    try:
        yield settings
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()  # Goes only if the run was refused and left it empty.


def _reserve(folder: Path) -> list[Path] | None:
    """Make the folder, and return the folders made. None means that another run was first."""
    new_parent = [] if os.path.lexists(folder.parent) else [folder.parent]
    try:
        folder.mkdir(parents=True)
    except OSError:
        # If it cannot be made at all, the run itself says so.
        return None if os.path.lexists(folder) else []
    return [folder, *new_parent]
