"""Turn a user's overrides into checked settings, or into one message that says what is wrong."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedltf_core.settings.compose import compose
from fedltf_core.settings.defaults import apply_defaults
from fedltf_core.settings.gpu_memory import memory_keys
from fedltf_core.settings.parse import PATH_KEYS, parse, parse_for_resume, split_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.settings.start_model import with_its_architecture, with_its_preprocessing
from fedltf_core.settings.tree import assign
from fedltf_core.settings.validate import validate

__all__ = ["NO_RUN_FOLDER", "PATH_KEYS", "resolve_settings", "resumed_settings", "split_overrides"]

NO_RUN_FOLDER = f"output_dir={os.devnull}"  # For commands that may start among the images.


def resolve_settings(
    overrides: Iterable[str],
    *,
    base_dir: Path,
    deployed: bool = False,
    deployment: Path | None = None,
) -> Settings:
    """Resolve `key=value` overrides. Relative paths start from `base_dir`.

    Deployed sites bring their own data unless `data` is named. `deployment` is the folder that
    `fedltf deploy init` wrote for them, if it did.
    """
    parsed = with_its_architecture(parse(overrides, base_dir=base_dir, deployed=deployed))
    backbone = parsed.values.get("model.from") or parsed.values.get("model.name")
    defaults = compose(parsed.choices, parsed.config_dir, backbone)
    tree = with_its_preprocessing(apply_defaults(parsed, defaults, base_dir=base_dir), parsed)
    if deployed:
        tree |= {"runtime": "deploy", "deployment": deployment}
    return validate(tree, parsed)


def resumed_settings(stored: Settings, overrides: Iterable[str], folder: Path) -> Settings:
    """Return a run's settings for going on, in the folder where it is now.

    The stored settings take the place of conf/, so that no changed default reaches the run.
    """
    parsed = parse_for_resume(overrides, memory_keys(stored), deployed=stored.runtime == "deploy")
    tree = {**stored.as_written(), "output_dir": folder, "resumed": True}
    assign(tree, "data.settled", True)
    for key, value in parsed.values.items():
        assign(tree, key, value)
    return validate(tree, parsed)
