"""Read and check the YAML files of plugin methods: those in a user's `config_dir`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.schema import Settings
from fedltf_core.settings.tree import Tree

METHOD_TABLES = ("by_preset", "by_model")
PluginMethods = tuple[tuple[str, str], ...]  # Each method's name and YAML; it can key a cache.


def read_plugin_methods(config_dir: Path | None) -> PluginMethods:
    """Read `config_dir`/method/*.yaml, in a form that Hydra can compose beside ours."""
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


def plugin_layers(method: str, plugins: Mapping[str, str]) -> Iterator[dict[Any, Any]]:
    """Yield the content of a user's method, after that of the user's methods it derives from."""
    if method not in plugins:
        return
    content = OmegaConf.to_container(OmegaConf.create(plugins[method]))
    assert isinstance(content, dict)
    rest = {name: text for name, text in plugins.items() if name != method}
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


def refuse_unknown_choices(layer: Tree, method: str) -> None:
    """Refuse an entry of `by_preset` or `by_model` that names no preset or model."""
    for table in METHOD_TABLES:
        known = choices(table.removeprefix("by_"))
        if wrong := [str(name) for name in layer.get(table, {}) if name not in known]:
            raise SettingsError(
                f"{method}.yaml has {wrong[0]} under {table}. {suggestion(wrong[0], known)}"
            )


def refuse_group_choices(tree: Tree, groups: Tree, method: str) -> None:
    """Refuse a file that changes a choice in `groups`, such as the data or the model."""
    for key, usual in groups.items():
        if isinstance(usual, dict):
            same = isinstance(tree[key], dict) and tree[key].get("type") == usual.get("type")
        else:
            same = key != "preset" or tree[key] == usual
        if not same:
            raise SettingsError(
                f"{method}.yaml cannot choose the run's {key}. Take that out, and give it as an "
                "override."
            )


def require_phases(tree: Tree, method: str, file_keys: set[str]) -> None:
    """Require a block for each listed phase, and a use for each top-level key of the file."""
    names = tree.get("phases")
    if not isinstance(names, list) or not names or len(set(map(str, names))) < len(names):
        raise SettingsError(
            f"{method}.yaml must list its phases, each once, as in `phases: [train]`, or derive "
            "from a method, as in `defaults: [fedavg, _self_]`."
        )
    for name in names:
        if not str(name).isidentifier() or name in Settings.model_fields:
            raise SettingsError(f"{method}.yaml cannot call a phase {name}. Choose another word.")
        if not isinstance(tree.get(name), dict):
            raise SettingsError(f"{method}.yaml has no block for its phase {name}. Add one.")
    if idle := file_keys - {*names, *Settings.model_fields}:
        raise SettingsError(
            f"{method}.yaml has {min(idle)}, which is none of its phases. "
            + suggestion(min(idle), names)
        )
