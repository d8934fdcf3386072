"""Step 4: check each value's type and range, and then that the values suit one another."""

from collections.abc import Mapping

from pydantic import ValidationError

from fedltf_core.errors import SettingsError, suggestion
from fedltf_core.settings.limits import refuse_huge_counts
from fedltf_core.settings.parse import Overrides, split_overrides
from fedltf_core.settings.plugins.code import with_code_pinned
from fedltf_core.settings.private_run import with_private_values
from fedltf_core.settings.relevance import refuse_conflicts, refuse_idle_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.settings.tree import Tree

_USUAL_PATIENCE_SECONDS = 86400
# By pydantic's type of error: those that only a method's file can cause.
_FAULTS_OF_A_FILE = {
    "missing": "lacks {key}. Add it.",
    "extra_forbidden": "has {key}, which is no setting there. Remove it, or correct its name.",
    "union_tag_not_found": "lacks {key}.type. Add it.",
    "union_tag_invalid": "has an unknown {key}.type. The types are {kinds}.",
}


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
