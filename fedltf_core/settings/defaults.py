"""Hydra's part: the default values that a set of group choices gives."""

import copy
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.catalogue import CONF_DIR
from fedltf_core.settings.own_methods import OwnMethods, own_layers
from fedltf_core.settings.schema import Settings

Tree = dict[str, Any]

_TABLES = ("by_preset", "by_model")
_HYDRA_LOCK = threading.Lock()


def defaults_for(chosen: Mapping[str, str], own: OwnMethods = ()) -> Tree:
    """Compose conf/, apply the method's values for the preset and model, and keep its phases."""
    method = chosen.get("method", "")
    layers = list(own_layers(method, dict(own)))
    try:
        tree, tables = copy.deepcopy(_composed(tuple(chosen.items()), own if layers else ()))
        merged = OmegaConf.merge(tree, *_for_this_run(tables, tree))
        # What a user's file says wins over the presets of the method that it derives from.
        said: set[str] = set()
        for layer in layers:
            tables = {name: layer.pop(name, {}) for name in _TABLES}
            values = [layer, *_for_this_run(tables, tree)]
            merged = OmegaConf.merge(merged, *values, {"method": method})
            said = {str(key) for each in values for key in each}
        tree = cast(Tree, OmegaConf.to_container(merged, resolve=True))
    except (HydraException, OmegaConfBaseException, AttributeError, TypeError, ValueError) as error:
        if not layers:
            raise
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"{method}.yaml cannot be used. Correct it: {cause}") from None
    if layers:
        _require_phases(tree, method, said)
    # A derived method inherits the blocks of phases that it does not run.
    return {
        key: value
        for key, value in tree.items()
        if key in tree["phases"] or not (isinstance(value, dict) and "rounds" in value)
    }


@cache
def _composed(chosen: tuple[tuple[str, str], ...], own: OwnMethods) -> tuple[Tree, Tree]:
    with _conf_with(own) as folder, _own_hydra(folder):
        config = compose("config", [f"{group}='{choice}'" for group, choice in chosen])
        tree = cast(Tree, OmegaConf.to_container(config, resolve=True))
    return tree, {name: tree.pop(name, {}) for name in _TABLES}


def _for_this_run(tables: Tree, tree: Tree) -> list[Tree]:
    by_preset = dict(tables["by_preset"].get(tree["preset"], {}))
    by_ssl = by_preset.pop("by_ssl", {}).get(tree["ssl"]["type"], {})
    return [by_preset, by_ssl, tables["by_model"].get(tree["model"]["type"], {})]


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
def _conf_with(own: OwnMethods) -> Iterator[Path]:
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
