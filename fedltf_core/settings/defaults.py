"""Hydra's part: the default values that a set of group choices gives."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from fedltf_core.settings.catalogue import CONF_DIR

Tree = dict[str, Any]

_HYDRA_LOCK = threading.Lock()


def defaults_for(chosen: Mapping[str, str]) -> Tree:
    """Compose conf/, apply the method's values for the preset and model, and keep its phases."""
    return copy.deepcopy(_composed(tuple(f"{group}={choice}" for group, choice in chosen.items())))


@cache
def _composed(choices: tuple[str, ...]) -> Tree:
    with _own_hydra():
        config = compose("config", list(choices))
        tree = cast(Tree, OmegaConf.to_container(config, resolve=True))
    for_preset = tree.pop("by_preset", {}).get(tree["preset"], {})
    for_model = tree.pop("by_model", {}).get(tree["model"]["type"], {})
    tree = cast(Tree, OmegaConf.to_container(OmegaConf.merge(tree, for_preset, for_model)))
    # A derived method inherits the blocks of phases that it does not run.
    return {
        key: value
        for key, value in tree.items()
        if key in tree["phases"] or not (isinstance(value, dict) and "rounds" in value)
    }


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
def _own_hydra() -> Iterator[None]:
    # Hydra is one per process, and our caller may be a Hydra application itself.
    with _HYDRA_LOCK:
        callers = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = callers
