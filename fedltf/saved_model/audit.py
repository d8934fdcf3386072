"""`fedltf audit`: rank a data set's suspect labels with a saved model."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fedltf.display import Display
from fedltf.saved_model.data import dataset_for_model, refuse_findings, settings_for_model
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.data.dataset import NO_LABEL, Dataset, Selection
from fedltf_core.data.shares import labels_of, split_among_sites
from fedltf_core.errors import DataError
from fedltf_core.events import Event, emit, listening
from fedltf_core.hardware import choose_hardware
from fedltf_core.models import ModelSpec, Network
from fedltf_core.probe.alone import estimate_by_model, scoring_features
from fedltf_core.probe.labels import deal_folds, group_lots
from fedltf_core.probe.site import ProbeSite
from fedltf_core.probe.suspects import score_labels
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import PRIVATE
from fedltf_core.storage.model_file import read_model
from fedltf_core.storage.suspects import Suspect, suspects_of, write_suspects

_RELEVANT = ("preset", "data", "partition", "noise", "seed", "device", "precision")


def audit_labels(model: Path, overrides: Sequence[str], out: Path) -> None:
    """Write the suspects as each site would, into the table `out` and a page beside it."""
    refuse_image_or_model(out, ".csv")
    page = out.with_suffix(".html") if out.name else out
    network, spec = read_model(model)
    refuse_findings(spec, "audit")
    settings = settings_for_model(model, overrides, spec, verb="audit", relevant=_RELEVANT)
    if page == out or out.resolve() == settings.data.labels:
        raise DataError(
            f"--out {out} would overwrite the labels or the page. Name a new .csv file."
        )
    with Display(quiet=False) as display, listening(display.show_progress):
        dataset = dataset_for_model(settings, spec.classes)
        if not len(dataset.train):
            raise DataError("The data has no training image to audit. Check its splits.")
        suspects = _suspects(dataset, settings, network, spec)
    shown = write_suspects(
        out,
        suspects,
        dataset.train.images,
        owner=out.stem,
        reviewable=False,
        write=partial(write_out, mode=PRIVATE),
    )
    flagged = sum(each.flagged for each in suspects)
    said = f"{flagged:,} of {len(suspects):,} images are flagged in {out}"
    print(f"{said}, and shown in {shown}" if shown else said, file=sys.stderr)


def _suspects(
    dataset: Dataset, settings: Settings, network: Network, spec: ModelSpec
) -> list[Suspect]:
    hardware = choose_hardware(settings.device, settings.precision)
    hardware.warn_of_fallback()
    backbone = hardware.place(network.backbone)
    train, suspects = dataset.train, list[Suspect]()
    assert train.paths is not None
    trained_on = int((train.labels != NO_LABEL).sum())
    for share in split_among_sites(dataset, settings).values():
        emit(Event("tick", "Auditing", len(suspects) / len(train)))
        images = Selection(train.images, share.rows)
        features = scoring_features(backbone, images, hardware, label_free=spec.label_free_backbone)
        with torch.no_grad():
            logits = network.head(features)
        labels = labels_of(train, share, np.arange(len(share.rows)))
        lots = group_lots(labels.groups, share.units.tolist())
        folds = deal_folds(labels, lots, trained=len(features))
        site = ProbeSite(features, labels, folds, len(features), len(spec.classes))
        estimate = estimate_by_model(site, logits, trained_on=trained_on)
        suspects += suspects_of(
            [score_labels(estimate, labels, logits)],
            train.paths[share.rows],
            labels.given,
            share.rows.tolist(),
            spec.target,
            () if train.votes is None else train.votes[share.rows].tolist(),
        )
    return suspects
