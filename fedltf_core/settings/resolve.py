"""Turn a user's overrides into checked settings, or into one message that says what is wrong."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import ValidationError

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.blocks import Tree, assign, leaves
from fedltf_core.settings.compose import compose
from fedltf_core.settings.defaults import apply_defaults
from fedltf_core.settings.gpu_memory import memory_keys
from fedltf_core.settings.parse import (
    PATH_KEYS,
    Overrides,
    parse,
    parse_for_resume,
    split_overrides,
)
from fedltf_core.settings.plugin_code import with_code_pinned
from fedltf_core.settings.privacy import with_private_values
from fedltf_core.settings.relevance import refuse_conflicts, refuse_idle_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.settings.start_model import with_its_architecture, with_its_preprocessing

__all__ = ["NO_RUN_FOLDER", "PATH_KEYS", "resolve_settings", "resumed_settings", "split_overrides"]
NO_RUN_FOLDER = f"output_dir={os.devnull}"  # For commands that may start among the images.
_USUAL_PATIENCE_SECONDS = 86400
# By pydantic's type of error: those that only a method's file can cause.
_FAULTS_OF_A_FILE = {
    "missing": "lacks {key}. Add it.",
    "extra_forbidden": "has {key}, which is no setting there. Remove it, or correct its name.",
    "union_tag_not_found": "lacks {key}.type. Add it.",
    "union_tag_invalid": "has an unknown {key}.type. The types are {kinds}.",
}
# By the last part of the key. Counts that only cap what the data offers need no limit.
_MOST = {
    "rounds": 100_000,
    "local_epochs": 10_000,
    "batch_size": 1_000_000_000,
    "sites": 100_000,
    "hidden_width": 32_768,
    "projection_width": 32_768,
    "key_width": 32_768,
    "queue": 1_048_576,
    "workers": 4096,
    "cpus": 4096,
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


def validate(tree: Tree, overrides: Overrides) -> Settings:
    """Return typed settings, or raise a SettingsError that names the first fault.

    A new run also gets the values that follow from checked ones. A resumed run has them already.
    """
    settings = _typed(tree, overrides.texts)
    if settings.deployment:
        settings = _with_a_deployments_defaults(settings)
    refuse_huge_counts(settings)
    if not settings.resumed:
        for name, phase in settings.phases.items():
            if derived := phase.derived_values(name, settings):
                settings = settings.with_values({f"{name}.{k}": v for k, v in derived.items()})
        settings = with_private_values(with_code_pinned(settings))
        if (
            settings.ends_with_folds
            and settings.backbone_is_frozen
            and not settings.fixes("data.holdout")
        ):
            settings = settings.with_values({"data.holdout": 0})
    settings = _with_timeouts_that_win(settings, overrides)
    refuse_conflicts(settings)
    refuse_idle_overrides(overrides.texts, settings)
    return settings


def _with_a_deployments_defaults(settings: Settings) -> Settings:
    if not settings.fixes("privacy.secure_aggregation"):
        settings = settings.with_values({"privacy.secure_aggregation": True})
    if settings.federation.patience is None:
        settings = settings.with_values({"federation.patience": _USUAL_PATIENCE_SECONDS})
    return settings


def _with_timeouts_that_win(settings: Settings, overrides: Overrides) -> Settings:
    """Cut the patience to a timeout that the user names, and let no default timeout cut it."""
    federation = settings.federation
    if not (patience := federation.patience):
        return settings
    if "federation.join_timeout" in overrides.texts:
        return settings.with_values({"federation.patience": min(patience, federation.join_timeout)})
    ever_named = {*overrides.texts, *split_overrides(settings.overrides or ())}
    if "federation.prepare_timeout" not in ever_named:
        longer = max(patience, federation.prepare_timeout)
        return settings.with_values({"federation.prepare_timeout": longer})
    return settings


def _typed(tree: Tree, given: Mapping[str, str]) -> Settings:
    try:
        return Settings.from_written(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        location = [str(part) for part in problem["loc"]]
        if location[0] == "phases":
            location = [location[1], *location[3:]]  # Skips the union's tag.
        if location[0] == "execution":
            location = location[:2]  # Skips the union's member.
        key = ".".join(location)
        if fault := _FAULTS_OF_A_FILE.get(problem["type"]):
            kinds = problem.get("ctx", {}).get("expected_tags", "")
            raise SettingsError(
                f"{tree['method']}.yaml {fault.format(key=key, kinds=kinds)}"
            ) from None
        text = given.get(key, str(problem["input"]))
        if key == "device":
            remedy = "The choices are auto, cpu, cuda, cuda:N and mps; auto takes a GPU if it can."
        elif key == "execution.graphs":
            remedy = "The choices are auto, true and false."
        elif problem["type"] == "value_error":
            remedy = f"{problem['ctx']['error']}."
        elif problem["type"] == "literal_error" and "'" in problem["ctx"]["expected"]:
            remedy = suggestion(text, problem["ctx"]["expected"].split("'")[1::2])
        else:
            remedy = problem["msg"].replace("Input", "It", 1).partition(", unable")[0] + "."
        raise SettingsError(f"{key}={text} is not allowed. {remedy}") from None


def refuse_huge_counts(settings: Settings) -> None:
    """Raise a SettingsError for the first count above its limit. A plugin's own have none."""
    for key, value in leaves(settings.as_written()).items():
        most = _MOST.get(key.partition(".")[2])
        if most and isinstance(value, int) and value > most:
            raise SettingsError(f"{key}={value} is not allowed. It can be at most {most:,}.")
