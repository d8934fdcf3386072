"""`fedltf audit`: rank a data set's suspect labels with a saved model."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fedltf.display import Display
from fedltf.output import refuse_precious, write_out
from fedltf_core.data.dataset import NO_LABEL, Dataset, Selection
from fedltf_core.data.own.survey import LISTERS
from fedltf_core.data.review import problems_text, too_many_unreadable
from fedltf_core.data.shares import deal
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.events import Event, emit, listening
from fedltf_core.hardware import choose_hardware
from fedltf_core.model_file import read_model
from fedltf_core.models import ModelSpec, Network
from fedltf_core.names import UnknownClassesError, some
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.suspects.evidence import ShiftedFeatures
from fedltf_core.suspects.files import Suspect, suspects_csv, suspects_of, suspects_page
from fedltf_core.suspects.ranking import judge
from server_app.run_folder import RunFolder

_MODEL_DECIDES = ("data.image_size", "data.channels", "data.fit", "data.classes", "data.holdout")
_RELEVANT = ("preset", "data", "partition", "noise", "seed", "device", "precision")


def audit_labels(model: Path, overrides: Sequence[str], out: Path) -> None:
    refuse_precious(out, ".csv")
    page = out.with_suffix(".html") if out.name else out
    network, spec = read_model(model)
    settings = _settings(model, overrides, spec)
    if page == out or out.resolve() == settings.data.labels:
        raise DataError(
            f"--out {out} would overwrite the labels or the page. Name a new .csv file."
        )
    with Display(quiet=False) as display, listening(display.show_progress):
        dataset = _dataset(settings, spec)
        suspects = _suspects(dataset, settings, network, spec)
    write_out(out, suspects_csv(suspects))
    flagged = sum(each.flagged for each in suspects)
    said = f"{flagged:,} of {len(suspects):,} images are flagged in {out}"
    if out.is_file():
        images = dataset.train.images
        write_out(
            page,
            suspects_page(
                suspects, lambda row: images[np.array([row])][0], owner=out.stem, table=out.name
            ),
        )
        said += f", and shown in {page}"
    print(said, file=sys.stderr)


def _settings(model: Path, overrides: Sequence[str], spec: ModelSpec) -> Settings:
    """Take the data that the overrides name, else the run's own, as the model wants it."""
    given = split_overrides(overrides)
    for key in given:
        if key in _MODEL_DECIDES or key.partition(".")[0] not in _RELEVANT:
            raise SettingsError(
                f"{key} cannot affect an audit: the model is as it was saved. Drop it."
            )
    machine: dict[str, str] = {key: given[key] for key in ("device", "precision") if key in given}
    if "data" in given:
        settings = resolve_settings([*overrides, NO_RUN_FOLDER], base_dir=Path.cwd())
    elif model.is_dir() and given == machine:
        resolve_settings(overrides, base_dir=Path.cwd())  # Refuses a mistyped value.
        settings = RunFolder(model).read_settings().with_values(machine)
    else:
        raise SettingsError("Name the data to audit, as in: data=folder data.path=images")
    values: dict[str, object] = {"data.channels": spec.channels, "data.image_size": spec.image_size}
    if settings.data.type in LISTERS:
        values |= {"data.fit": spec.fit, "data.classes": spec.classes, "data.holdout": 0}
        if "data.white_level" not in given:
            values["data.white_level"] = spec.white_level
        if settings.noise.type == "none":  # Made-up sites would only have less to go on.
            values["partition.sites"] = 1
    return settings.with_values(values)


def _dataset(settings: Settings, spec: ModelSpec) -> Dataset:
    try:
        dataset = load_dataset.__wrapped__(settings.data)
        unknown = [] if dataset.classes == spec.classes else list(dataset.classes)
    except UnknownClassesError as error:
        unknown = list(error.names)
    if unknown:
        raise DataError(
            f"The data has classes that the model does not know: {some(unknown)}. "
            f"The model's are {some(spec.classes, 20)}. Rename them, or audit other data."
        )
    if refusal := too_many_unreadable(dataset.findings):
        raise DataError(refusal)
    if not len(dataset.train):
        raise DataError("The data has no training image to audit. Check its splits.")
    if problems := dataset.findings.problems:
        emit(Event("warning", f"{problems_text(problems)}. `fedltf check` lists them all."))
    return dataset


def _suspects(
    dataset: Dataset, settings: Settings, network: Network, spec: ModelSpec
) -> list[Suspect]:
    hardware = choose_hardware(settings.device, settings.precision)
    encoder = hardware.place(
        network.backbone if spec.label_free_backbone else ShiftedFeatures(network.backbone)
    )
    train, suspects = dataset.train, list[Suspect]()
    assert train.paths is not None
    trained_on = int((train.labels != NO_LABEL).sum())
    for share in deal(dataset, settings).values():
        emit(Event("tick", "Auditing", len(suspects) / len(train)))
        features = hardware.outputs(encoder, Selection(train.images, share.rows))
        with torch.no_grad():
            logits = network.head(features)
        labels = torch.from_numpy(share.given_labels)
        verdicts = judge(features, logits, labels, trained_on=trained_on)
        suspects += suspects_of(
            verdicts, train.paths[share.rows], labels.tolist(), share.rows.tolist(), spec.classes
        )
    return suspects
