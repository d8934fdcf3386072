"""Data for a saved model: what the overrides name, else its run's, preprocessed as it expects."""

from collections.abc import Sequence
from pathlib import Path

from fedltf_core.data.checks import problems_text, too_many_unreadable
from fedltf_core.data.dataset import Dataset
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.models import ModelSpec
from fedltf_core.names import UnknownClassesError, format_names
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings
from server_app.records.run_folder import RunFolder

_FIXED_BY_MODEL = ("data.image_size", "data.channels", "data.fit", "data.classes", "data.holdout")


def settings_for_model(
    model: Path,
    overrides: Sequence[str],
    spec: ModelSpec,
    *,
    verb: str,
    relevant: Sequence[str],
    same_classes: bool = True,
) -> Settings:
    """Return settings that load data with the model's preprocessing, and with no holdout.

    Args:
        model: A model file or a run folder.
        overrides: As typed. Without `data=`, a run folder's own data is taken.
        spec: The model's.
        verb: The command's name, for messages.
        relevant: The blocks of settings that can affect the command; others are refused.
        same_classes: The data must have the model's classes.
    """
    given = split_overrides(overrides)
    for key in given:
        if key in _FIXED_BY_MODEL or key.partition(".")[0] not in relevant:
            raise SettingsError(
                f"{key} cannot affect `fedltf {verb}`: the model is as it was saved. Drop it."
            )
    machine: dict[str, str] = {key: given[key] for key in ("device", "precision") if key in given}
    if "data" in given:
        settings = resolve_settings([*overrides, NO_RUN_FOLDER], base_dir=Path.cwd())
    elif model.is_dir() and given.keys() <= {*machine, "data.test"}:
        settings = RunFolder(model).read_settings()
        resolve_settings([f"{k}={v}" for k, v in machine.items()], base_dir=Path.cwd())  # Typos.
        if test := given.get("data.test"):
            if not settings.data.is_user_data:
                raise SettingsError(
                    f"data={settings.data.type} has its own test set. Drop data.test."
                )
            machine["data.test"] = str(Path(test).expanduser().resolve())
        settings = settings.with_values({**machine, "data.settled": True})
    else:
        raise SettingsError(f"Name the data to {verb}, as in: data=folder data.path=images")
    values: dict[str, object] = {
        "data.channels": spec.channels,
        "data.image_size": spec.image_size,
        "data.interpolation": spec.interpolation,
    }
    if settings.data.is_user_data:
        values |= {"data.fit": spec.fit, "data.holdout": 0, "data.range_is_fixed": True}
        if same_classes:
            values |= {"data.classes": spec.classes, "data.findings": not spec.target.exclusive}
        else:
            values["data.findings"] = False
        for name in ("white_level", "window", "float_range"):
            if f"data.{name}" not in given:
                values[f"data.{name}"] = getattr(spec, name)
        if settings.noise.type == "none":  # Made-up sites would only have less to go on.
            values["partition.sites"] = 1
    return settings.with_values(values)


def refuse_findings(spec: ModelSpec, command: str) -> None:
    if not spec.target.exclusive:
        raise SettingsError(
            f"`fedltf {command}` is only for a model with one class for each image. For findings, "
            "run `fedltf train` on the data, which scores the model and lists the suspects."
        )


def dataset_for_model(settings: Settings, classes: tuple[str, ...] | None) -> Dataset:
    """Read the data. If the model's classes are given, it must have no others."""
    try:
        dataset = load_dataset(settings.data)
        unknown = [] if classes in (None, dataset.classes) else list(dataset.classes)
    except UnknownClassesError as error:
        unknown = list(error.names)
    if unknown:
        raise DataError(
            f"The data has classes that the model does not know: {format_names(unknown)}. "
            f"The model's are {format_names(classes or (), 20)}. Rename them, or name other data."
        )
    if refusal := too_many_unreadable(dataset.remarks):
        raise DataError(refusal)
    if problems := dataset.remarks.problems:
        emit(Event("warning", f"{problems_text(problems)}. `fedltf check` lists them all."))
    return dataset
