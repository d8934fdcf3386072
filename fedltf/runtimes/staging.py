"""Lay the installed packages out as a Flower app, since a wheel holds no pyproject.toml."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from fedltf.flower_cli import toml_value
from fedltf_core import __version__
from fedltf_core.fingerprint import CODE_ROOT
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import code_file
from fedltf_core.settings.schema import Settings

BUNDLED = ("server_app", "client_app", "fedltf_core", "conf")

_PYPROJECT = """\
[project]
name = "fedltf"
version = "{version}"
description = "FedLTF"
license = "MIT"

[tool.flwr.app]
publisher = "fedltf"

[tool.flwr.app.components]
serverapp = "server_app.app:app"
clientapp = "client_app.app:app"

[tool.flwr.app.config]
{config}
"""


def stage_app(folder: Path, settings: Settings, run_config: Mapping[str, str]) -> Path:
    """Write the app with the run config as its defaults, which spares it any shell quoting."""
    for package in BUNDLED:
        shutil.copytree(
            CODE_ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    for phase in settings.phases.values():
        if isinstance(phase, PluginSettings):
            file = code_file(phase.code, settings.config_dir)
            (folder / "conf" / "method").chmod(0o700)  # An installed package may be read-only.
            (folder / "conf" / "method" / file.name).write_bytes(file.read_bytes())
    lines = [f"{key} = {toml_value(text)}" for key, text in run_config.items()]
    pyproject = _PYPROJECT.format(version=__version__, config="\n".join(lines))
    (folder / "pyproject.toml").write_text(pyproject, encoding="utf-8")
    return folder
