"""The ServerApp: read the run config, resolve the settings, and hand over to the runner."""

import json
import math
import shlex
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid import HttpGrid

from fedltf_core.errors import FedLTFError, SettingsError
from fedltf_core.events import emit, failure_event, listening, print_encoded, print_plain
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.settings.choices import Given
from fedltf_core.settings.resolve import (
    PATH_KEYS,
    resolve_settings,
    resumed_settings,
    split_overrides,
)
from fedltf_core.settings.schema import Settings
from server_app.launch import Launch, run_method
from server_app.planning.deployed import proposed_settings
from server_app.records.run_folder import RunFolder

# Messages under way at once. More would only queue, each with a copy of the model.
_WINDOW = 64

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run one method.

    `overrides` and `resume` are the public keys of the run config. `fedltf` adds `working-dir`,
    which relative paths start from, `events`, the form in which it wants progress, `window`, and
    for a deployment its folder, the names of its `sites` and `dry-run`.
    """
    config = context.run_config
    if config.get("events") == "direct":
        run_method(grid, _launch(config, deployed=False))
        return
    with listening(print_encoded if config.get("events") == "encoded" else print_plain):
        try:
            run_method(grid, _launch(config, deployed=isinstance(grid, HttpGrid)))
        except FedLTFError as error:
            # `flwr run` exits 0 whatever happens, so the log has to say it.
            emit(failure_event(error))
            raise


def _launch(config: UserConfig, *, deployed: bool) -> Launch:
    """Resolve the settings of a new or resumed run from Flower's run config."""
    text = str(config.get("overrides", ""))
    try:
        overrides = shlex.split(text)
    except ValueError as error:
        raise SettingsError(f"The overrides {text!r} cannot be split: {error}.") from error
    given = None
    if config.get("resume"):
        settings = _resumed(config, overrides, deployed=deployed)
    elif "working-dir" in config:
        deployment = Path(str(config["deployment"])) if deployed else None
        typed = Given(split_overrides(overrides), Path(str(config["working-dir"])), deployment)
        given = typed if deployment and not typed.names_public_data else None
        settings = proposed_settings(given) if given else typed.resolved({})
    else:
        settings = _settings_under_flwr_run(overrides, deployed=deployed)
    sites = tuple(json.loads(str(config.get("sites", "[]"))))
    window = float(config.get("window", math.inf if deployed else _WINDOW))
    return Launch(settings, sites, window, given, dry_run=bool(config.get("dry-run")))


def _resumed(config: UserConfig, overrides: list[str], *, deployed: bool) -> Settings:
    folder = Path(str(config["resume"])).expanduser()
    if not folder.is_absolute() and code_fingerprint(Path.cwd()) != code_fingerprint():
        raise SettingsError(
            f"resume={folder} would start from {Path.cwd()}. Give an absolute path."
        )
    stored = RunFolder(folder).read_settings()
    if deployed != (stored.runtime == "deploy"):
        was = "on a deployment" if stored.runtime == "deploy" else "as a simulation"
        raise SettingsError(f"{folder} began {was}, and can go on only so.")
    if not deployed and "working-dir" not in config:
        overrides = [*overrides, "runtime=ray"]
    return resumed_settings(stored, overrides, folder.resolve())


def _settings_under_flwr_run(overrides: list[str], *, deployed: bool) -> Settings:
    """Resolve paths without knowing where the submitter is.

    Our working directory is that of whoever first started Flower's daemon. It is taken for the
    submitter's only if it is a checkout of this very code.
    """
    given = split_overrides(overrides)
    if given.get("runtime", "ray") != "ray":
        raise SettingsError("runtime cannot affect `flwr run`. Drop it, or use `fedltf run`.")
    if ray_keys := [key for key in given if key.startswith("ray.")]:
        raise SettingsError(
            f"{ray_keys[0]} cannot affect `flwr run`. Use `fedltf run runtime=ray`."
        )
    base_dir = Path.cwd()
    if code_fingerprint(base_dir) != code_fingerprint():
        for key in PATH_KEYS:
            if key in given and not Path(given[key]).expanduser().is_absolute():
                raise SettingsError(
                    f"{key}={given[key]} would start from {base_dir}, where Flower's daemon "
                    "was started, not from your folder. Give an absolute path."
                )
        base_dir = Path.home() / "fedltf"
    runtime = [] if deployed else ["runtime=ray"]
    return resolve_settings([*overrides, *runtime], base_dir=base_dir, deployed=deployed)
