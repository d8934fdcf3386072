"""The ServerApp: read the run config, resolve the settings, and hand over to the runner."""

import shlex
from pathlib import Path

from flwr.app import Context, UserConfig
from flwr.serverapp import Grid, ServerApp

from fedltf_core.errors import FedLTFError, SettingsError
from fedltf_core.events import Event, emit, listening, print_encoded, print_plain
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.settings.resolve import PATH_KEYS, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings
from server_app.runner import run_method

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run one method.

    `overrides` is the one public key of the run config. `fedltf run` adds `working-dir`, the
    folder that relative paths start from, and `events`, the form in which it wants progress.
    """
    config = context.run_config
    if config.get("events") == "direct":
        run_method(grid, _settings(config))
        return
    with listening(print_encoded if config.get("events") == "encoded" else print_plain):
        try:
            run_method(grid, _settings(config))
        except FedLTFError as error:
            # `flwr run` exits 0 whatever happens, so the log has to say it.
            emit(Event("failure", str(error), exit_code=error.exit_code))
            raise


def _settings(config: UserConfig) -> Settings:
    text = str(config.get("overrides", ""))
    try:
        overrides = shlex.split(text)
    except ValueError as error:
        raise SettingsError(f"The overrides {text!r} cannot be split: {error}.") from error
    if "working-dir" in config:
        return resolve_settings(overrides, base_dir=Path(str(config["working-dir"])))
    return _settings_under_flwr_run(overrides)


def _settings_under_flwr_run(overrides: list[str]) -> Settings:
    """Resolve paths without knowing where the submitter is.

    Our working directory is that of whoever first started Flower's daemon. It is taken for the
    submitter's only if it is a checkout of this very code.
    """
    given = split_overrides(overrides)
    if given.get("runtime", "ray") != "ray":
        raise SettingsError("runtime cannot affect `flwr run`. Drop it, or use `fedltf run`.")
    base_dir = Path.cwd()
    if code_fingerprint(base_dir) != code_fingerprint():
        for key in PATH_KEYS:
            if key in given and not Path(given[key]).expanduser().is_absolute():
                raise SettingsError(
                    f"{key}={given[key]} would start from {base_dir}, where Flower's daemon "
                    "was started, not from your folder. Give an absolute path."
                )
        base_dir = Path.home() / "fedltf"
    return resolve_settings([*overrides, "runtime=ray"], base_dir=base_dir)
