"""The network that a run starts with: random, with a pretrained backbone, or a saved model."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from fedltf_core.data.sources import training_crop
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.models import ModelSpec, Network
from fedltf_core.models.pretrained.fetch import (
    fetch_pretrained,
    processor_interpolation,
    processor_warnings,
)
from fedltf_core.names import class_key, format_names
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.privacy import PrivacyStatement
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.model_file import read_model
from fedltf_core.targets import Target
from server_app.planning.reuse import source_of
from server_app.records.run_folder import RunFolder


@dataclass(frozen=True)
class FirstModel:
    spec: ModelSpec
    network: Network
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def with_interpolation(settings: Settings) -> Settings:
    """Settle `model.interpolation=auto`, and have the decoder resize with the same filter."""
    model = settings.model
    if model.name is None:
        return settings
    if model.interpolation != "auto":
        chosen = model.interpolation
    elif reused := _reused_data(settings):
        chosen = reused.interpolation
    else:
        chosen = processor_interpolation(model.name)
    return settings.with_values({"model.interpolation": chosen, "data.interpolation": chosen})


def first_model(settings: Settings, target: Target, preprocessing: Preprocessing) -> FirstModel:
    """Describe the run's network, and build it with the weights that it starts from."""
    spec = ModelSpec(
        settings.model.type,
        preprocessing.channels,
        preprocessing.image_size,
        target.classes,
        fit=preprocessing.fit,
        white_level=preprocessing.white_level,
        interpolation=preprocessing.interpolation,
        window=preprocessing.window,
        float_range=preprocessing.float_range,
        crop=training_crop(settings.data, preprocessing.image_size),
        label_free_backbone=not any(
            phase.rounds and phase.teaches_backbone_labels for phase in settings.phases.values()
        ),
        privacy=PrivacyStatement.of(settings),
        predicts=target.predicts,
    )
    with seeded_initialisation(settings.seed, "network"):
        if settings.model.source:
            return _from_saved_model(settings.model.source, spec)
        if settings.model.name:
            return _from_pretrained(settings.model.name, spec, settings)
        return FirstModel(spec, Network(spec))


def _from_pretrained(name: str, spec: ModelSpec, settings: Settings) -> FirstModel:
    described, weights = fetch_pretrained(
        name, settings.model.input_size or spec.crop or settings.data.image_size
    )
    spec = replace(spec, pretrained=described)
    network = Network(spec)
    backbone = network.backbone.get_submodule("1") if spec.crop else network.backbone
    backbone.load_state_dict(weights)
    return FirstModel(spec, network, warnings=processor_warnings(name))


def _from_saved_model(source: Path, spec: ModelSpec) -> FirstModel:
    network, saved = read_model(source)
    spec = replace(
        spec,
        crop=saved.crop,
        pretrained=saved.pretrained,
        label_free_backbone=spec.label_free_backbone and saved.label_free_backbone,
    )
    matched = _saved_rows(saved.classes, spec.classes)
    network.head = _head_with_rows(network.head, matched)
    network.target = spec.target
    new = [name for name, row in zip(spec.classes, matched, strict=True) if row is None]
    dropped = [name for row, name in enumerate(saved.classes) if row not in matched]
    note = (
        f"The run starts from {source}, with {'grey' if spec.channels == 1 else 'colour'} images "
        f"of {spec.image_size} px. Its scores are fair only on images that this model has not "
        "trained on."
    )
    if new:
        note += f" New classes: {format_names(new)}."
    forgotten = (
        f"The data lacks classes of model.from, which the new model will never predict: "
        f"{format_names(dropped)}. To keep them, add their images under the same names."
    )
    return FirstModel(spec, network.train(), [note], [forgotten] if dropped else [])


def _saved_rows(saved: tuple[str, ...], classes: tuple[str, ...]) -> list[int | None]:
    """Find each class among the saved ones: by its very name, or else by another spelling."""
    exact = {name: row for row, name in enumerate(saved)}
    free = {class_key(name): row for name, row in exact.items() if name not in classes}
    return [exact[name] if name in exact else free.pop(class_key(name), None) for name in classes]


def _head_with_rows(saved: nn.Linear, rows: list[int | None]) -> nn.Linear:
    """Copy a saved row for each class. A new class gets their mean, and so wins no image yet."""
    head = nn.Linear(saved.in_features, len(rows))
    known = [row for row in rows if row is not None]
    with torch.no_grad():
        for new, old in zip(head.parameters(), saved.parameters(), strict=True):
            mean = old[known].sum(dim=0) / max(1, len(known))
            new.copy_(torch.stack([mean if row is None else old[row] for row in rows]))
    return head


def _reused_data(settings: Settings) -> DataSettings | None:
    """Describe the pixels that the stage 1 of `pretrain.from` learnt from."""
    source = source_of(settings)
    if source and RunFolder(source).holds_a_run:
        return RunFolder(source).read_settings().data
    return None
