"""Ways to run the one ServerApp against the one ClientApp."""

import shlex
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from fedltf_core.settings.schema import Settings

NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def run_in(settings: Settings, overrides: Sequence[str]) -> None:
    """Run to the end in the runtime that the settings name, whose module has that name."""
    run_config = {"overrides": shlex.join(overrides), "working-dir": str(Path.cwd())}
    import_module(f"{__name__}.{settings.runtime}").run(settings, run_config)
