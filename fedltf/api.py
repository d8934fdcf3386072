"""Start a run from Python."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from fedltf.display import Display
from fedltf.runtimes import NO_TELEMETRY, run_in
from fedltf_core.events import listening
from fedltf_core.settings.resolve import resolve_settings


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
    settings = resolve_settings(overrides, base_dir=Path.cwd())
    os.environ.update(NO_TELEMETRY)  # Flower reads these when it is imported.
    from server_app.run_folder import RunFolder

    with Display(quiet=quiet) as display, listening(display.show):
        run_in(settings, [*overrides, f"output_dir={settings.output_dir}"])
    summary = RunFolder(settings.output_dir).read_summary()
    assert summary is not None
    return RunResult(summary, settings.output_dir)
