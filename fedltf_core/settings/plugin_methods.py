"""The methods in a user's `config_dir`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from fedltf_core.errors import SettingsError
from fedltf_core.settings.catalogue import choices

PluginMethods = tuple[tuple[str, str], ...]  # Each method's name and YAML; it can key a cache.


def read_plugin_methods(config_dir: Path | None) -> PluginMethods:
    if config_dir is None:
        return ()
    files = sorted(file for file in config_dir.glob("method/*.yaml") if file.name[0] != ".")
    if not files:
        raise SettingsError(
            f"config_dir={config_dir} holds no method/NAME.yaml. Name the folder above method/."
        )
    if taken := [file for file in files if file.stem in choices("method")]:
        raise SettingsError(f"{taken[0]} has the name of a built-in method. Rename it.")
    return tuple((file.stem, _plain_yaml(file)) for file in files)


def _plain_yaml(file: Path) -> str:
    try:
        content = yaml.safe_load(file.read_bytes())  # As bytes, so that any BOM is honoured.
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"{file} cannot be read as YAML. Correct it: {error}") from None
    if not isinstance(content, dict):
        raise SettingsError(f"{file} must hold keys, such as `defaults: [fedavg, _self_]`.")
    return f"# @package _global_\n{yaml.safe_dump(content, sort_keys=False)}"


def plugin_layers(method: str, own: Mapping[str, str]) -> Iterator[dict[Any, Any]]:
    """Yield the content of a user's method, after that of the user's methods it derives from."""
    if method not in own:
        return
    content = OmegaConf.to_container(OmegaConf.create(own[method]))
    assert isinstance(content, dict)
    rest = {name: text for name, text in own.items() if name != method}
    if not isinstance(parents := content.pop("defaults", []), list):
        raise SettingsError(f"{method}.yaml needs a list, as in `defaults: [fedavg, _self_]`.")
    for parent in parents:
        if parent == method or (parent not in (*rest, *choices("method"), "_self_")):
            raise SettingsError(
                f"{method}.yaml derives from {parent}, which is no other method. "
                "`fedltf list` shows the names."
            )
        yield from plugin_layers(parent, rest)
    yield content
