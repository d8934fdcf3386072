"""Hydra's part: the default values that a set of group choices gives."""

import copy
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.catalogue import CONF_DIR, choices
from fedltf_core.settings.phases import PHASE_KEYS
from fedltf_core.settings.plugin_methods import PluginMethods, plugin_layers
from fedltf_core.settings.schema import Settings

Tree = dict[str, Any]

DEFAULT_METHOD = "fedltf"
_TABLES = ("by_preset", "by_model")
_USUAL_MODEL = "usual_model"  # By preset: the model that a method takes unless one is named.
_HYDRA_LOCK = threading.Lock()


def defaults_for(chosen: Mapping[str, str], own: PluginMethods = ()) -> Tree:
    """Compose conf/, apply the method's values for the preset and model, and keep its phases."""
    method = chosen.get("method", DEFAULT_METHOD)
    tree = _with_own(chosen, method, own) if method in dict(own) else _built_in(chosen, method)
    # A derived method inherits the blocks of phases that it does not run.
    return {
        key: copy.deepcopy(value)
        for key, value in tree.items()
        if key in tree["phases"] or not (isinstance(value, dict) and "rounds" in value)
    }


def _all_but_method(chosen: Mapping[str, str], method: Tree) -> Tree:
    """Apart, so that a sweep composes each method once, not once for every other choice."""
    groups = {group: choice for group, choice in chosen.items() if group != "method"}
    rest = _composed("config", tuple(sorted(f"{g}={c}" for g, c in groups.items())))
    if "model" not in groups and (model := method.get(_USUAL_MODEL, {}).get(rest["preset"])):
        return _all_but_method({**groups, "model": model}, method)
    return rest


def _built_in(chosen: Mapping[str, str], method: str) -> Tree:
    rest = _all_but_method(chosen, _method(method))
    return _without_stale_keys(_with(rest, _method(method), rest), said={})


def _with_own(chosen: Mapping[str, str], method: str, own: PluginMethods) -> Tree:
    """What a user's file says wins over the presets of the methods that it derives from."""
    try:
        layers = list(plugin_layers(method, dict(own)))
        rest = _all_but_method(chosen, _method(method, own))
        tree = _with(rest, _method(method, own), rest)
        for layer in layers:
            _refuse_unknown_choices(layer, method)
            tree = _with(tree, layer, rest)
        ours = reduce(lambda under, layer: _with(under, layer, rest), layers, Tree())
        said = set(map(str, _with({}, layers[-1], rest)))
        resolved = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except (HydraException, OmegaConfBaseException, AttributeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"{method}.yaml cannot be used. Correct it: {cause}") from None
    tree = {**cast(Tree, resolved), "method": method}
    _require_phases(tree, method, said)
    _refuse_choices(tree, rest, method)
    return _without_stale_keys(tree, said=ours)


def _without_stale_keys(tree: Tree, *, said: Tree) -> Tree:
    """A phase whose type has changed has no use for the keys that it inherits from the old one."""
    for name in tree["phases"]:
        known = {*said.get(name, ()), *(PHASE_KEYS.get(str(tree[name].get("type"))) or tree[name])}
        tree[name] = {key: value for key, value in tree[name].items() if key in known}
    return tree


def _refuse_unknown_choices(layer: Tree, method: str) -> None:
    for table in _TABLES:
        known = choices(table.removeprefix("by_"))
        if wrong := [str(name) for name in layer.get(table, {}) if name not in known]:
            raise SettingsError(
                f"{method}.yaml has {wrong[0]} under {table}. {suggestion(wrong[0], known)}"
            )


def _refuse_choices(tree: Tree, rest: Tree, method: str) -> None:
    for key, usual in rest.items():
        if isinstance(usual, dict):
            same = isinstance(tree[key], dict) and tree[key].get("type") == usual.get("type")
        else:
            same = key != "preset" or tree[key] == usual
        if not same:
            raise SettingsError(
                f"{method}.yaml cannot choose the run's {key}. Take that out, and give it as an "
                "override."
            )


def _with(tree: Tree, method: Tree, run: Tree) -> Tree:
    """Lay a method's blocks over a tree, and then its values for this run's choices."""
    blocks = {key: value for key, value in method.items() if key not in (*_TABLES, _USUAL_MODEL)}
    by_preset = method.get("by_preset", {}).get(run["preset"], {})
    by_model = method.get("by_model", {}).get(run["model"]["type"], {})
    return reduce(_merged, [blocks, by_preset, by_model], tree)


def _merged(under: Tree, over: Tree) -> Tree:
    def value(key: str) -> object:
        both = isinstance(under.get(key), dict) and isinstance(over[key], dict)
        return _merged(under[key], over[key]) if both else over[key]

    return under | {key: value(key) for key in over}


def _method(name: str, own: PluginMethods = ()) -> Tree:
    return _composed(None, (f"+method='{name}'",), own)


@cache
def _composed(name: str | None, overrides: tuple[str, ...], own: PluginMethods = ()) -> Tree:
    with _conf_with(own) as folder, _own_hydra(folder):
        return cast(Tree, OmegaConf.to_container(compose(name, list(overrides))))


def _require_phases(tree: Tree, method: str, said: set[str]) -> None:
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
    if idle := said - {*names, *Settings.model_fields}:
        raise SettingsError(
            f"{method}.yaml has {min(idle)}, which is none of its phases. "
            + suggestion(min(idle), names)
        )


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a tree to its dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= leaves(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@contextmanager
def _conf_with(own: PluginMethods) -> Iterator[Path]:
    """Put a user's methods beside ours. Hydra's search path cannot name every folder."""
    if not own:
        yield CONF_DIR
        return
    with TemporaryDirectory(prefix="fedltf-") as scratch:
        folder = shutil.copytree(CONF_DIR, Path(scratch, "conf"), copy_function=shutil.copyfile)
        (folder / "method").chmod(0o700)  # An installed package may be read-only.
        for name, text in own:
            (folder / "method" / f"{name}.yaml").write_text(text, encoding="utf-8")
        yield folder


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    # Hydra is one per process, and our caller may be a Hydra application itself.
    with _HYDRA_LOCK:
        callers = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(folder), version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = callers
