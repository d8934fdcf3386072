"""`fedltf evaluate`: score a saved model, or its encoder by one of the paper's protocols."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedltf.display import Display
from fedltf.saved_model.data import dataset_for_model, refuse_findings, settings_for_model
from fedltf.saved_model.evaluation_protocols import PROTOCOLS, TEACHER_KEYS
from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Rows, Split
from fedltf_core.errors import DataError, SettingsError, suggestion
from fedltf_core.events import Event, emit, format_table, listening, printable
from fedltf_core.hardware import choose_hardware, keep_freed_memory
from fedltf_core.models import ModelSpec, Network, adapt_to_raw, standard_scale
from fedltf_core.seeds import derive_seed, numpy_generator, seeded_initialisation
from fedltf_core.settings.phases import PhaseSettings, ProbeSettings
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings, split_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import FORMAT_VERSION
from fedltf_core.storage.model_file import read_model
from fedltf_core.targets import Target
from fedltf_core.training.loop import RowLearner, train_locally
from server_app.planning.reuse import STAGE1
from server_app.records.run_folder import RunFolder

_RELEVANT = ("data", "device")


def print_evaluation(
    model: Path, overrides: Sequence[str], protocol: str | None, *, as_json: bool
) -> None:
    with Display(quiet=as_json) as display, listening(display.show_progress):
        scores = evaluate(model, overrides, protocol)
    print(json.dumps(scores, indent=2) if as_json else printable(_text(scores)))


def evaluate(model: Path, overrides: Sequence[str], protocol: str | None) -> dict[str, Any]:
    """Return what `--json` prints: accuracies in percent, and the mean cross-entropy in nats."""
    if protocol is not None:
        return _evaluate_encoder(model, overrides, protocol)
    network, spec = read_model(model)
    given = split_overrides(overrides)
    if "data.test" in given and "data" not in given:
        given |= {"data": "folder", "data.path": given.pop("data.test")}
    overrides = [f"{key}={value}" for key, value in given.items()]
    settings = settings_for_model(model, overrides, spec, verb="evaluate", relevant=_RELEVANT)
    if settings.data.is_user_data and "data" not in given:  # Even if its run did not look.
        settings = settings.with_values({"data.near_duplicates": True})
    dataset = dataset_for_model(settings, spec.classes)
    scored = dataset.test
    if not len(scored) and "data" in given:
        scored = _labelled(dataset)
        emit(Event("note", "The data has no test split, so all its labelled images are scored."))
    return _scores(network, _required(scored), spec.target, settings) | {"protocol": None}


def _evaluate_encoder(model: Path, overrides: Sequence[str], protocol: str) -> dict[str, Any]:
    """Train on the run's stage 1 encoder, or else the model's, and score the result."""
    if protocol not in PROTOCOLS:
        raise SettingsError(f"There is no protocol {protocol}. {suggestion(protocol, PROTOCOLS)}")
    stage1 = RunFolder(model).phase_model(STAGE1)
    encoder = stage1 if os.path.isfile(stage1) else model
    network, spec = read_model(encoder)
    refuse_findings(spec, "evaluate --protocol")
    phase = PROTOCOLS[protocol].phase
    training_keys = {"preset", "seed", "precision", phase}
    training_overrides = [
        each for each in overrides if each.split("=")[0].split(".")[0] in training_keys
    ]
    settings = settings_for_model(
        model,
        [each for each in overrides if each not in training_overrides],
        spec,
        verb="evaluate",
        relevant=_RELEVANT,
        same_classes=False,
    )
    training = _training_settings(model, spec, training_overrides).with_values(
        {"device": settings.device}
    )
    dataset = dataset_for_model(settings, None)
    test, train = _required(dataset.test), _labelled(dataset)
    if not len(train):
        raise DataError("The data has no labelled training image. Check its splits.")
    emit(Event("note", f"Judging the encoder in {encoder}."))
    images = train_centrally(network, Dataset(dataset.classes, train, test), protocol, training)
    scores = _scores(network, test, dataset.target, training)
    return scores | {"protocol": protocol, "training_images": images}


def _training_settings(model: Path, spec: ModelSpec, overrides: Sequence[str]) -> Settings:
    """FedLTF's own stages 2 and 3, at the preset, seed and precision of the model's run."""
    run = RunFolder(model).read_settings() if model.is_dir() else None
    inherited = [f"{key}={getattr(run, key)}" for key in ("preset", "seed", "precision") if run]
    for key in split_overrides(overrides):
        if key.rpartition(".")[2] in TEACHER_KEYS:
            raise SettingsError(f"{key} cannot affect a protocol, which has no teacher. Drop it.")
    return resolve_settings(
        [*inherited, f"model={spec.architecture}", *overrides, NO_RUN_FOLDER], base_dir=Path.cwd()
    )


def _labelled(dataset: Dataset) -> Split:
    """Keep the training images that are of some class, by the true label where it is known."""
    split = dataset.train
    truth = split.labels if split.true_labels is None else split.true_labels
    split = replace(split, labels=np.where(truth != NO_LABEL, truth, split.labels))
    chosen = dataset.target.chosen(split.labels).amax(dim=1).numpy()
    usable = (chosen != NO_LABEL) & (chosen < len(dataset.target.choices))
    return split if usable.all() else split.take(np.flatnonzero(usable))


def _required(test: Split) -> Split:
    if not len(test):
        raise DataError(
            "There is no test set to score. Name a folder of classes, as in data.test=images."
        )
    return test


def _scores(network: Network, test: Split, target: Target, settings: Settings) -> dict[str, Any]:
    hardware = choose_hardware(settings.device, "fp32")
    hardware.warn_of_fallback()
    logits, labels = (
        hardware.outputs(hardware.place(network), test.images),
        torch.tensor(test.labels),
    )
    if not logits.isfinite().all():
        raise SettingsError("The model's outputs are not finite. If it was just trained, lower lr.")
    counts = target.counts(predicted := target.decide(logits), labels)
    per_class, curves = (
        counts.of_classes(target.class_choices).per_class(),
        target.curves(logits, labels),
    )
    for number, each in enumerate(per_class):
        each |= {
            "auroc": curves.auroc(number),
            "average_precision": curves.average_precision(number),
        }
    return {
        "format_version": FORMAT_VERSION,
        "images": len(test),
        "test_accuracy": counts.accuracy,
        "balanced_accuracy": counts.balanced_accuracy,
        "loss": round(target.loss(logits, labels), 4),
        "kappa": counts.kappa,
        "mean_error": counts.mean_error,
        "per_class": dict(zip(target.classes, per_class, strict=True)),
        "without_leaks": _without_leaks(predicted, test, target),
    }


def _without_leaks(predicted: Tensor, test: Split, target: Target) -> dict[str, Any] | None:
    """Score the test images that have no near-duplicate in training, if any others do."""
    if test.leaked is None:
        return None
    kept = torch.from_numpy(~test.leaked)
    counts = target.counts(predicted[kept], torch.tensor(test.labels)[kept])
    return {
        "images": int(kept.sum()),
        "test_accuracy": counts.accuracy,
        "balanced_accuracy": counts.balanced_accuracy,
    }


def _text(scores: dict[str, Any]) -> str:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}%"

    rows = [
        [
            name,
            f"{each['images']:,}",
            percent(each["accuracy"]),
            percent(each["precision"]),
            "-" if each["auroc"] is None else f"{each['auroc']:.3f}",
        ]
        for name, each in scores["per_class"].items()
    ]
    how = "" if scores["kappa"] is None else f" The quadratic kappa is {scores['kappa']:.3f}."
    if scores["protocol"]:
        how = f" Protocol {scores['protocol']}, trained on {scores['training_images']:,} images."
    leaks = ""
    if (rest := scores["without_leaks"]) and rest["images"]:
        leaks = (
            f"\nWithout the {scores['images'] - rest['images']:,} that are near-duplicates of "
            f"training images, it is {percent(rest['test_accuracy'])} "
            f"(balanced {percent(rest['balanced_accuracy'])}) on {rest['images']:,} images."
        )
    elif rest:
        leaks = "\nAll are near-duplicates of training images, so this says nothing of new ones."
    return (
        f"{format_table(['Class', 'Images', 'Accuracy', 'Precision', 'AUROC'], rows)}\n\n"
        f"Test accuracy {percent(scores['test_accuracy'])} "
        f"(balanced {percent(scores['balanced_accuracy'])}) "
        f"on {scores['images']:,} images; loss {scores['loss']:.3f}.{how}{leaks}"
    )


def train_centrally(network: Network, dataset: Dataset, protocol: str, settings: Settings) -> int:
    """Give the network a new last layer and train it in place. Return how many images it saw."""
    protocol_spec, train = PROTOCOLS[protocol], dataset.train
    phase, hardware = (
        settings.phases[protocol_spec.phase],
        choose_hardware(settings.device, settings.precision),
    )
    assert isinstance(phase, PhaseSettings)
    if protocol_spec.share < 1:
        generator = numpy_generator(settings.seed, "protocol", protocol)
        train = train.take(balanced_rows(train.labels, protocol_spec.share, generator))
    labels = torch.tensor(train.labels, device=hardware.device)
    keep_freed_memory()

    def fit(module: nn.Module, logits: Callable[[Tensor], Tensor]) -> None:
        for number in range(1, phase.rounds + 1):
            emit(Event("tick", f"Protocol {protocol}", (number - 1) / phase.rounds))
            train_locally(
                RowLearner(
                    module, lambda rows: cross_entropy(logits(rows), labels[rows], reduction="none")
                ),
                images=len(train),
                settings=phase,
                round_number=number,
                generator=torch.Generator().manual_seed(
                    derive_seed(settings.seed, protocol, number)
                ),
            )

    def through_all_layers(rows: Tensor) -> Tensor:
        return hardware.forward(
            network, hardware.pixels(torch.from_numpy(train.images[rows.numpy()]))
        )

    with seeded_initialisation(settings.seed, "protocol", protocol):
        network.head = nn.Linear(network.features, len(dataset.classes))
        hardware.place(network)
        if not isinstance(phase, ProbeSettings):
            fit(network, through_all_layers)
            return len(train)
    features = hardware.outputs(network.backbone, train.images).to(hardware.device)
    if phase.standardise:
        centre = features.mean(dim=0)
        scale = standard_scale(float((features - centre).square().sum(dim=1).mean()))
        features = (features - centre) / scale
    fit(network.head, lambda rows: network.head(features[rows]))
    if phase.standardise:
        adapt_to_raw(network.head, centre, scale)
    return len(train)


def balanced_rows(labels: Labels, fraction: float, generator: np.random.Generator) -> Rows:
    """Draw that fraction of the rows, as many from each class as from any other that has enough."""
    classes = np.unique(labels)
    per_class = max(1, round(fraction * len(labels) / len(classes)))
    drawn = [
        generator.permutation(np.flatnonzero(labels == label))[:per_class] for label in classes
    ]
    return np.sort(np.concatenate(drawn))
