"""Step 2: compose conf/ into the default values that a set of group choices gives.

This is the only module that uses Hydra. Later values win: the groups, the method's blocks, its
`by_preset`, `by_model` and `by_backbone` tables, and then the same of each plugin method.
"""

import copy
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.blocks import Tree, merged
from fedltf_core.settings.catalogue import CONF_DIR, choices, hub_name
from fedltf_core.settings.phases import PHASE_KEYS
from fedltf_core.settings.schema import Settings

DEFAULT_METHOD = "fedltf"
_USUAL_MODEL = "usual_model"  # By preset: the model that a method takes unless one is named.
_BY_BACKBONE = "by_backbone"  # By `model.name`: values that were tuned for that one backbone.
_HYDRA_LOCK = threading.Lock()
METHOD_TABLES = ("by_preset", "by_model")
PluginMethods = tuple[tuple[str, str], ...]  # Each method's name and YAML; it can key a cache.


@dataclass(frozen=True)
class Composition:
    """The default values of a run, with the choices and plugin methods that gave them."""

    tree: Tree
    chosen: Mapping[str, str]
    plugins: PluginMethods
    backbone: str | None

    def alternatives(self, group: str) -> dict[str, Tree]:
        """Return the default values that each choice in one group would give."""
        trees = {}
        for choice in _choices(group, self.plugins):
            with suppress(SettingsError):  # Another of the user's methods may be unfinished.
                trees[choice] = _tree({**self.chosen, group: choice}, self.plugins, self.backbone)
        return trees


def compose(
    chosen: Mapping[str, str], config_dir: Path | None = None, backbone: str | None = None
) -> Composition:
    """Compose the chosen file of each group.

    `config_dir` may hold further methods. `backbone` takes the place of the default `model.name`.
    """
    plugins = read_plugin_methods(config_dir)
    for group, choice in chosen.items():
        if choice not in (known := _choices(group, plugins)):
            raise SettingsError(f"There is no {group}={choice}. {suggestion(choice, known)}")
    return Composition(_tree(chosen, plugins, backbone), chosen, plugins, backbone)


def _choices(group: str, plugins: PluginMethods) -> list[str]:
    return [*choices(group), *(name for name, _ in plugins if group == "method")]


def _tree(chosen: Mapping[str, str], plugins: PluginMethods, backbone: str | None) -> Tree:
    method = chosen.get("method", DEFAULT_METHOD)
    if method in dict(plugins):
        tree = _plugin_tree(chosen, method, plugins, backbone)
    else:
        tree = _built_in_tree(chosen, method, backbone)
    # A derived method inherits the blocks of phases that it does not run.
    return {
        key: copy.deepcopy(value)
        for key, value in tree.items()
        if key in tree["phases"] or not (isinstance(value, dict) and "rounds" in value)
    }


def _built_in_tree(chosen: Mapping[str, str], method: str, backbone: str | None) -> Tree:
    groups = _groups(chosen, _method(method), backbone)
    return _without_stale_keys(_with_method(groups, _method(method), groups), explicit={})


def _plugin_tree(
    chosen: Mapping[str, str], method: str, plugins: PluginMethods, backbone: str | None
) -> Tree:
    """What a user's file says wins over the presets of the methods that it derives from."""
    try:
        layers = list(plugin_layers(method, dict(plugins)))
        groups = _groups(chosen, _method(method, plugins), backbone)
        tree, explicit = _with_method(groups, _method(method, plugins), groups), Tree()
        for layer in layers:
            refuse_unknown_choices(layer, method)
            tree = _with_method(tree, layer, groups)
            explicit = _with_method(explicit, layer, groups)
        file_keys = set(map(str, _with_method({}, layers[-1], groups)))
        resolved = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except (HydraException, OmegaConfBaseException, AttributeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"{method}.yaml cannot be used. Correct it: {cause}") from None
    tree = {**cast(Tree, resolved), "method": method}
    require_phases(tree, method, file_keys)
    refuse_group_choices(tree, groups, method)
    return _without_stale_keys(tree, explicit=explicit)


def _groups(chosen: Mapping[str, str], method: Tree, backbone: str | None) -> Tree:
    """Compose every group but the method, so that a sweep composes each method only once."""
    others = {group: choice for group, choice in chosen.items() if group != "method"}
    tree = _hydra_compose("config", tuple(sorted(f"{g}={c}" for g, c in others.items())))
    if "model" not in others and (model := method.get(_USUAL_MODEL, {}).get(tree["preset"])):
        return _groups({**others, "model": model}, method, backbone)
    is_named = backbone and "name" in tree["model"]
    return merged(tree, {"model": {"name": backbone}}) if is_named else tree


def _method(name: str, plugins: PluginMethods = ()) -> Tree:
    return _hydra_compose(None, (f"+method='{name}'",), plugins)


def _with_method(tree: Tree, method: Tree, groups: Tree) -> Tree:
    """Lay a method's blocks over a tree, and then its values for this run's preset and model."""
    tables = (*METHOD_TABLES, _BY_BACKBONE, _USUAL_MODEL)
    blocks = {key: value for key, value in method.items() if key not in tables}
    by_preset = method.get("by_preset", {}).get(groups["preset"], {})
    by_model = method.get("by_model", {}).get(groups["model"]["type"], {})
    backbone = hub_name(str(groups["model"].get("name")))
    by_backbone = method.get(_BY_BACKBONE, {}).get(backbone, {})
    return reduce(merged, [blocks, by_preset, by_model, by_backbone], tree)


def _without_stale_keys(tree: Tree, *, explicit: Tree) -> Tree:
    """Drop the keys that a phase inherits from one of another type.

    Those in `explicit`, which a user wrote, stay so that validation can report them.
    """
    for name in tree["phases"]:
        of_its_type = PHASE_KEYS.get(str(tree[name].get("type"))) or tree[name]
        known = {*explicit.get(name, ()), *of_its_type}
        tree[name] = {key: value for key, value in tree[name].items() if key in known}
    return tree


@cache
def _hydra_compose(
    name: str | None, overrides: tuple[str, ...], plugins: PluginMethods = ()
) -> Tree:
    with _conf_with(plugins) as folder, _isolated_hydra(folder):
        return cast(Tree, OmegaConf.to_container(hydra.compose(name, list(overrides))))


@contextmanager
def _conf_with(plugins: PluginMethods) -> Iterator[Path]:
    """Put a user's methods beside ours. Hydra's search path cannot name every folder."""
    if not plugins:
        yield CONF_DIR
        return
    with TemporaryDirectory(prefix="fedltf-") as scratch:
        folder = shutil.copytree(CONF_DIR, Path(scratch, "conf"), copy_function=shutil.copyfile)
        (folder / "method").chmod(0o700)  # An installed package may be read-only.
        for name, text in plugins:
            (folder / "method" / f"{name}.yaml").write_text(text, encoding="utf-8")
        yield folder


@contextmanager
def _isolated_hydra(folder: Path) -> Iterator[None]:
    # Hydra is one per process, and our caller may be a Hydra application itself.
    with _HYDRA_LOCK:
        callers = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_dir(str(folder), version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = callers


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
