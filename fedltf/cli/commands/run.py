"""`fedltf run`: train with the settings that the overrides give."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.arguments import Overrides
from fedltf.cli.choosing import with_a_reading
from fedltf.cli.exits import exit_codes
from fedltf_core.events import DRY_RUN_ENDED, printable


def run(
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the resolved settings and phases; train nothing."),
    ] = False,
) -> None:
    """Train. With no overrides: FedLTF on the bundled sample, half its labels wrong."""

    def act(given: Sequence[str]) -> None:
        if dry_run:
            print(describe_run(given))
        else:
            from fedltf import api

            api.run(*given)

    with exit_codes():
        with_a_reading(["run", *["--dry-run"] * dry_run], overrides or [], act)


def describe_run(overrides: Sequence[str], *, with_settings: bool = True) -> str:
    """Make a run's checks, short of a download, and leave no run folder."""
    from fedltf_core.settings.resolve import resolve_settings

    # Before PyTorch is loaded, so that a typo is refused at once.
    settings = resolve_settings(overrides, base_dir=Path.cwd())
    from fedltf_core.data.sources import must_fetch
    from fedltf_core.settings.privacy_statement import PrivacyStatement
    from server_app.planning.epsilon import epsilon_warnings_before_download
    from server_app.planning.plan_text import phases_text, plan_text
    from server_app.planning.preflight import check_machine, preflight
    from server_app.records.privacy_text import privacy_line
    from server_app.records.run_folder import settings_yaml

    if fetched := must_fetch(settings):
        check_machine(settings)
        text = f"{phases_text(settings)}\n\nThe run would download {fetched} first.\n"
        if settings.privacy.secure_aggregation or settings.is_private:
            text = f"Privacy  {privacy_line(PrivacyStatement.of(settings))}\n\n{text}"
        text += "".join(f"Warning: {each}\n" for each in epsilon_warnings_before_download(settings))
    else:
        plan = preflight(settings)
        settings = plan.settings
        text = plan_text(plan) + "".join(f"Warning: {each}\n" for each in plan.warnings)
    shown = f"{settings_yaml(settings)}\n" if with_settings else ""
    return printable(f"{shown}{text}\n{DRY_RUN_ENDED}")
