"""Turn a user's overrides into checked settings, or into one message that says what is wrong."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.catalogue import GROUPS, choices
from fedltf_core.settings.defaults import Tree, defaults_for, leaves
from fedltf_core.settings.relevance import refuse_conflicts, refuse_idle_overrides
from fedltf_core.settings.schema import Settings, assign

PATH_KEYS = ("output_dir", "data.path", "data.labels", "data.test")
NO_RUN_FOLDER = f"output_dir={os.devnull}"  # For commands that may start among the images.
RESUME_KEYS = (
    *("runtime", "device", "precision"),
    *(
        f"federation.{key}"
        for key in ("min_sites", "round_timeout", "join_timeout", "prepare_timeout")
    ),
    *(f"ray.{key}" for key in ("address", "workers", "cpus", "gpus")),
)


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
    given = split_overrides(overrides)
    _refuse_runtime(given, deployed)
    if deployed:
        given.setdefault("data", "sites")
    chosen = {key: value for key, value in given.items() if key in GROUPS}
    for group, choice in chosen.items():
        if choice not in choices(group):
            raise SettingsError(
                f"There is no {group}={choice}. {suggestion(choice, choices(group))}"
            )

    # Values bypass Hydra's grammar, which rejects ./é and reads the name 1e3 as a number.
    tree = defaults_for(chosen)
    settable = _settable(tree)
    for key, text in given.items():
        if key in GROUPS:
            continue
        if key not in settable:
            raise SettingsError(_why_unknown(key, chosen, settable))
        if text == "null" and settable[key] is not None and not key.endswith(".max_batches"):
            raise SettingsError(f"{key} cannot be null. Leave it out to get {settable[key]}.")
        assign(tree, key, _value(key, text, base_dir))
    if deployed:
        tree |= {"runtime": "deploy", "deployment": deployment}
    if tree["output_dir"] is None:
        tree["output_dir"] = _unused_run_folder(base_dir / "runs", tree["method"])
    if tree["data"]["type"] == "table" and tree["data"]["labels"] and not tree["data"]["path"]:
        tree["data"]["path"] = Path(tree["data"]["labels"]).parent

    settings = _validated({**tree, "named": tuple(given)}, given)
    refuse_conflicts(settings)
    refuse_idle_overrides(given, settings)
    return settings


def resumed_settings(stored: Settings, overrides: Iterable[str], folder: Path) -> Settings:
    """Return a run's settings for going on, in the folder where it is now."""
    given = split_overrides(overrides)
    _refuse_runtime(given, stored.runtime == "deploy")
    tree = {**stored.as_written(), "output_dir": folder, "resumed": True}
    for key, text in given.items():
        if key not in RESUME_KEYS:
            raise SettingsError(
                f"{key} cannot change in a resumed run. {suggestion(key, RESUME_KEYS)}"
            )
        assign(tree, key, None if text == "null" else text)
    settings = _validated(tree, given)
    refuse_conflicts(settings)
    refuse_idle_overrides(given, settings)
    return settings


def _refuse_runtime(given: Mapping[str, str], deployed: bool) -> None:
    if deployed and "runtime" in given:
        raise SettingsError("runtime cannot affect a deployed run. Drop it.")
    if given.get("runtime") == "deploy":
        raise SettingsError("There is no runtime=deploy. Use `fedltf deploy run`.")


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Split each override at its first `=`. A repeated key keeps its last value."""
    given = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        key = key.strip().lstrip("+")  # Hydra's users write +key by habit.
        if not (key and equals and value):
            raise SettingsError(
                f"{override!r} is not an override. Write key=value with no spaces around the "
                "sign, such as noise.rate=0.4."
            )
        given[key] = value
    return given


def _settable(tree: Tree) -> Tree:
    return {
        key: value
        for key, value in leaves(tree).items()
        if key != "phases" and not key.endswith(".type")
    }


def _value(key: str, text: str, base_dir: Path) -> str | None:
    if text == "null":
        return None
    if key not in PATH_KEYS and not (key == "model.name" and _names_a_folder(text, base_dir)):
        return text
    try:
        return str((base_dir / Path(text).expanduser()).resolve())
    except (RuntimeError, ValueError, OSError) as error:
        raise SettingsError(f"{key}={text} is not a usable path: {error}") from error


def _names_a_folder(text: str, base_dir: Path) -> bool:
    return text.startswith((".", "~")) or os.path.isdir(base_dir / text)


def _why_unknown(key: str, chosen: Mapping[str, str], settable: Tree) -> str:
    block = key.partition(".")[0]
    if block in GROUPS and key == f"{block}.type":
        return f"{key} cannot be set. Write {block}=NAME; `fedltf list` shows the names."
    group = block if block in GROUPS else "method"
    by_choice = {c: _settable(defaults_for({**chosen, group: c})) for c in choices(group)}
    if needed := [f"{group}={choice}" for choice, keys in by_choice.items() if key in keys]:
        return (
            f"{key} cannot affect this run: it needs {' or '.join(needed)}. Add that, or drop it."
        )
    if inside := [known for known in settable if known.startswith(f"{key}.")]:
        return f"{key} is a block of settings. Set one of {', '.join(inside)}."
    nearest = suggestion(key, {*GROUPS, *settable}.union(*by_choice.values()), list_all=False)
    return f"There is no setting {key}. {nearest or '`fedltf run --dry-run` shows them all.'}"


def _unused_run_folder(parent: Path, method: str) -> Path:
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{method}"
    candidates = (parent / (name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(folder for folder in candidates if not os.path.lexists(folder))


def _validated(tree: Tree, given: Mapping[str, str]) -> Settings:
    try:
        return Settings.from_written(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        location = [str(part) for part in problem["loc"]]
        if location[0] == "phases":
            location = [location[1], *location[3:]]  # Skips the union's tag.
        key = ".".join(location)
        text = given.get(key, str(problem["input"]))
        if key == "device":
            remedy = "The choices are auto, cpu, cuda, cuda:N and mps; auto takes a GPU if it can."
        elif problem["type"] == "value_error":
            remedy = f"{problem['ctx']['error']}."
        elif problem["type"] == "literal_error" and "'" in problem["ctx"]["expected"]:
            remedy = suggestion(text, problem["ctx"]["expected"].split("'")[1::2])
        else:
            remedy = problem["msg"].replace("Input", "It", 1).partition(", unable")[0] + "."
        raise SettingsError(f"{key}={text} is not allowed. {remedy}") from None
