"""Show what a run would do."""

from collections.abc import Sequence
from pathlib import Path

from fedltf_core.settings.resolve import resolve_settings


def describe_run(overrides: Sequence[str]) -> str:
    """Make the checks that a run makes, short of a download, and write nothing."""
    settings = resolve_settings(overrides, base_dir=Path.cwd())
    from fedltf_core.data.sources import must_download
    from server_app.narration import phases_text, plan_text
    from server_app.preflight import check_machine, preflight
    from server_app.run_folder import settings_yaml

    if must_download(settings.data):
        check_machine(settings)
        plan = f"{phases_text(settings)}\n\nThe run would download {settings.data.type} first.\n"
    else:
        plan = plan_text(preflight(settings))
    return f"{settings_yaml(settings)}\n{plan}\nDry run: nothing was trained or written."
