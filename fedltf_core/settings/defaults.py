"""Step 3: give each key the user's value, or else its default."""

import copy
import os
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedltf_core.errors import IdleOverrideError, SettingsError, suggestion
from fedltf_core.settings.blocks import Tree, assign, leaves
from fedltf_core.settings.catalogue import GROUPS
from fedltf_core.settings.compose import Composition
from fedltf_core.settings.parse import Overrides

# Keys for which null has a meaning, though their default may be a number.
_NULLABLE = (".max_batches", "finetune.relabel_above", ".ridge", "finetune.blocks")


def apply_defaults(overrides: Overrides, defaults: Composition, *, base_dir: Path) -> Tree:
    """Return a value for every key of the run. Types and ranges are not checked yet."""
    tree, settable = copy.deepcopy(defaults.tree), _settable(defaults.tree)
    for key, text in overrides.texts.items():
        if key in GROUPS:
            continue
        if key not in settable:
            raise _unknown_key(key, defaults)
        if text == "null" and settable[key] is not None and not key.endswith(_NULLABLE):
            raise SettingsError(f"{key} cannot be null. Leave it out to get {settable[key]}.")
        is_option = key.split(".")[1:2] == ["options"]
        assign(tree, key, _option(key, text, settable[key]) if is_option else overrides.values[key])

    if tree["output_dir"] is None:
        tree["output_dir"] = unused_run_folder(base_dir / "runs", tree["method"])
    if tree["data"]["type"] == "table" and tree["data"]["labels"] and not tree["data"]["path"]:
        tree["data"]["path"] = Path(tree["data"]["labels"]).parent
    tree["named"] = tuple(overrides.texts)
    tree["overrides"] = tuple(
        f"{key}={overrides.values[key] or text}" for key, text in overrides.texts.items()
    )
    return tree


def _settable(tree: Tree) -> Tree:
    return {
        key: value
        for key, value in leaves(tree).items()
        if key != "phases" and not key.endswith(".type")
    }


def _option(key: str, text: str, default: object) -> object:
    """Give an option of a user's method the type of its default, which has no schema."""
    readings: dict[type, list[type]] = {bool: [bool], int: [int, float], float: [float]}
    for kind in readings.get(type(default), [str]):
        with suppress(ValidationError):
            return TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(text)
    raise SettingsError(f"{key}={text} is not allowed. Give a value like {default}.")


def unused_run_folder(parent: Path, method: str) -> Path:
    """Name a folder in `parent` after the time and the method. It is not made."""
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{method}"
    candidates = (parent / (name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(folder for folder in candidates if not os.path.lexists(folder))


def _unknown_key(key: str, defaults: Composition) -> SettingsError:
    """Say which other choice has the key, or else which key was meant."""
    settable = _settable(defaults.tree)
    block = key.partition(".")[0]
    if block in GROUPS and key == f"{block}.type":
        return SettingsError(
            f"{key} cannot be set. Write {block}=NAME; `fedltf list` shows the names."
        )
    if inside := [known for known in settable if known.startswith(f"{key}.")]:
        return SettingsError(f"{key} is a block of settings. Set one of {', '.join(inside)}.")
    group = block if block in GROUPS else "method"
    by_choice = {choice: _settable(tree) for choice, tree in defaults.alternatives(group).items()}
    if needed := [f"{group}={choice}" for choice, keys in by_choice.items() if key in keys]:
        options = " or ".join(needed) if len(needed) < 4 else f"one of {', '.join(needed)}"
        return IdleOverrideError(
            f"{key} cannot affect this run: it needs {options}. Add that, or drop it.", key
        )
    nearest = suggestion(key, {*GROUPS, *settable}.union(*by_choice.values()), list_all=False)
    return SettingsError(
        f"There is no setting {key}. {nearest or '`fedltf run --dry-run` shows them all.'}"
    )
