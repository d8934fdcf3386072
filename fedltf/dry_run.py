"""Show what a run would do."""

from collections.abc import Sequence
from pathlib import Path

from fedltf_core.events import printable
from fedltf_core.settings.resolve import resolve_settings


def describe_run(overrides: Sequence[str]) -> str:
    """Make a run's checks, short of a download, and leave no run folder."""
    settings = resolve_settings(overrides, base_dir=Path.cwd())
    from fedltf_core.data.sources import load_dataset, must_fetch
    from server_app.planning.plan_text import phases_text, plan_text
    from server_app.planning.preflight import check_machine, preflight
    from server_app.records.run_folder import settings_yaml

    if fetched := must_fetch(settings):
        check_machine(settings)
        plan = f"{phases_text(settings)}\n\nThe run would download {fetched} first.\n"
    else:
        try:
            ready = preflight(settings)
        finally:
            load_dataset.cache_clear()
        settings = ready.settings
        plan = plan_text(ready) + "".join(f"Warning: {text}\n" for text in ready.warnings)
    return printable(f"{settings_yaml(settings)}\n{plan}\nDry run: nothing was trained.")
