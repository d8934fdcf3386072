"""Turn a user's overrides into checked settings, or into one message that says what is wrong."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedltf_core.errors import IdleOverrideError, SettingsError, suggestion
from fedltf_core.settings.catalogue import GROUPS, choices
from fedltf_core.settings.defaults import Tree, defaults_for, leaves
from fedltf_core.settings.phase_rules import with_noise_rate_told
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import pinned_digest
from fedltf_core.settings.plugin_methods import PluginMethods, read_plugin_methods
from fedltf_core.settings.relevance import refuse_conflicts, refuse_idle_overrides
from fedltf_core.settings.schema import Settings, assign

PATH_KEYS = ("output_dir", "data.path", "data.labels", "data.test", "config_dir", "pretrain.from")
NO_RUN_FOLDER = f"output_dir={os.devnull}"  # For commands that may start among the images.
RESUME_KEYS = (
    *("runtime", "device", "precision"),
    *(
        f"federation.{key}"
        for key in ("min_sites", "round_timeout", "join_timeout", "prepare_timeout")
    ),
    *(f"ray.{key}" for key in ("address", "workers", "cpus", "gpus")),
)
_CLEARABLE = (".max_batches", "finetune.relabel_above", ".ridge")
_FAULTS_OF_A_FILE = {
    "missing": "lacks {key}. Add it.",
    "extra_forbidden": "has {key}, which is no setting there. Remove it, or correct its name.",
    "union_tag_not_found": "lacks {key}.type. Add it.",
    "union_tag_invalid": "has an unknown {key}.type. The types are {kinds}.",
}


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
    config_dir = _value("config_dir", given.get("config_dir", "null"), base_dir)
    own = read_plugin_methods(Path(config_dir) if config_dir else None)
    for group, choice in chosen.items():
        if choice not in (known := _choices(group, own)):
            raise SettingsError(f"There is no {group}={choice}. {suggestion(choice, known)}")

    # Values bypass Hydra's grammar, which rejects ./é and reads the name 1e3 as a number.
    tree = defaults_for(chosen, own)
    settable = _settable(tree)
    for key, text in given.items():
        if key in GROUPS:
            continue
        if key not in settable:
            raise _unknown(key, chosen, own, settable)
        if text == "null" and settable[key] is not None and not key.endswith(_CLEARABLE):
            raise SettingsError(f"{key} cannot be null. Leave it out to get {settable[key]}.")
        is_option = key.split(".")[1:2] == ["options"]
        assign(
            tree,
            key,
            _option(key, text, settable[key]) if is_option else _value(key, text, base_dir),
        )
    if deployed:
        tree |= {"runtime": "deploy", "deployment": deployment}
    if tree["output_dir"] is None:
        tree["output_dir"] = _unused_run_folder(base_dir / "runs", tree["method"])
    if tree["data"]["type"] == "table" and tree["data"]["labels"] and not tree["data"]["path"]:
        tree["data"]["path"] = Path(tree["data"]["labels"]).parent

    typed = tuple(f"{key}={_value(key, text, base_dir) or text}" for key, text in given.items())
    settings = _validated({**tree, "named": tuple(given), "overrides": typed}, given)
    settings = _with_code_pinned(with_noise_rate_told(settings))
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


def _choices(group: str, own: PluginMethods) -> list[str]:
    return [*choices(group), *(name for name, _ in own if group == "method")]


def _with_code_pinned(settings: Settings) -> Settings:
    for name, phase in settings.phases.items():
        if isinstance(phase, PluginSettings):
            digest = pinned_digest(phase.code, settings.config_dir)
            settings = settings.with_values({f"{name}.digest": digest})
    return settings


def _option(key: str, text: str, default: object) -> object:
    """Give an option of a user's method the type of its default, which has no schema."""
    readings: dict[type, list[type]] = {bool: [bool], int: [int, float], float: [float]}
    for kind in readings.get(type(default), [str]):
        with suppress(ValidationError):
            return TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python(text)
    raise SettingsError(f"{key}={text} is not allowed. Give a value like {default}.")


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


def _unknown(
    key: str, chosen: Mapping[str, str], own: PluginMethods, settable: Tree
) -> SettingsError:
    block = key.partition(".")[0]
    if block in GROUPS and key == f"{block}.type":
        return SettingsError(
            f"{key} cannot be set. Write {block}=NAME; `fedltf list` shows the names."
        )
    if inside := [known for known in settable if known.startswith(f"{key}.")]:
        return SettingsError(f"{key} is a block of settings. Set one of {', '.join(inside)}.")
    group, by_choice = block if block in GROUPS else "method", {}
    for choice in _choices(group, own):
        with suppress(SettingsError):  # Another of the user's methods may be unfinished.
            by_choice[choice] = _settable(defaults_for({**chosen, group: choice}, own))
    if needed := [f"{group}={choice}" for choice, keys in by_choice.items() if key in keys]:
        options = " or ".join(needed) if len(needed) < 4 else f"one of {', '.join(needed)}"
        return IdleOverrideError(
            f"{key} cannot affect this run: it needs {options}. Add that, or drop it.", key
        )
    nearest = suggestion(key, {*GROUPS, *settable}.union(*by_choice.values()), list_all=False)
    return SettingsError(
        f"There is no setting {key}. {nearest or '`fedltf run --dry-run` shows them all.'}"
    )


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
        if fault := _FAULTS_OF_A_FILE.get(problem["type"]):
            kinds = problem.get("ctx", {}).get("expected_tags", "")
            raise SettingsError(
                f"{tree['method']}.yaml {fault.format(key=key, kinds=kinds)}"
            ) from None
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
