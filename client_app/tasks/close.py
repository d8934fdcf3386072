"""The task that closes every run."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from client_app.site.report import write_site_report
from client_app.tasks.scoring import shared_logits
from fedltf_core.errors import DataError
from fedltf_core.label_noise.noise_model import NoiseModel
from fedltf_core.label_noise.suspects.ranking import (
    LabelScores,
    score_labels,
    score_labels_by_probe,
    scoring_features,
)
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import build_uninitialised
from fedltf_core.storage.files import read_tensors
from fedltf_core.storage.model_file import MODEL_FILE, save_model
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.suspects import Suspect, suspects_of, write_suspects
from fedltf_core.wire.options import CloseOptions, Comparison
from fedltf_core.wire.protocol import Report


def close(job: Job) -> Report:
    """Leave the site the model, its suspects and its report.

    Only the estimated share of wrong labels goes back, as a rate and a range; -1 if unknown.
    """
    data, spec = job.data, job.order.model
    if job.node:
        network = build_uninitialised(job.models.new_network)
        network.backbone = job.frozen.encoder()
        network.head = job.models.head(network.features)
        save_model(job.folder.root / MODEL_FILE, network, spec)
    scores, logits = _label_scores(job)
    suspects = suspects_of(
        scores, data.paths, data.labels.tolist(), range(len(data)), spec.classes, data.votes
    )
    write_suspects(job.folder.root / "suspects.csv", suspects, data.pixels, owner=job.order.site)
    _write_predictions(job, scores, logits)
    _write_report(job, suspects, scores)
    may_tell = data.labelled >= job.min_images
    report = job.report(
        {},
        noise_rate=scores.noise_rate if may_tell and scores.noise_rate is not None else -1,
        noise_range=scores.noise_range if may_tell and scores.noise_range else (-1, -1),
    )
    job.folder.clear_working_files()
    return report


def _write_predictions(job: Job, scores: LabelScores, logits: Tensor) -> None:
    data, settings = job.data, job.order.settings
    held_out = torch.arange(len(data)) >= data.trainable
    # A spot check scores the model that is handed over, and not the probe or shifted copies.
    logits = logits.float().clone()
    logits[held_out] = shared_logits(job, held_out.nonzero()[:, 0]).float()
    top = logits.nan_to_num().topk(2, dim=1)
    own = job.node and settings.sites_bring_data and job.node.data_settings(settings.data)
    Predictions(
        classes=list(job.order.model.classes),
        source=(own or settings.data).model_dump(mode="json"),
        preprocessing=job.order.model.preprocessing,
        sites=[job.order.site] * len(data),
        paths=data.paths,
        files=list(data.files) or [""] * len(data),
        digests=list(data.digests) or [""] * len(data),
        given=data.reviewed.labels_before.numpy(),
        suggested=scores.suggested.numpy(),
        predicted=top.indices[:, 0].numpy(),
        runner_up=top.indices[:, 1].numpy(),
        scores=scores.scores.float().numpy(),
        gaps=(top.values[:, 0] - top.values[:, 1]).numpy(),
        held_out=held_out.numpy(),
    ).save(job.folder.root)


def _write_report(job: Job, suspects: Sequence[Suspect], scores: LabelScores) -> None:
    rows, classes = job.data.held_out_rows(), job.order.model.classes
    labels, predicted = job.data.labels[rows], shared_logits(job, rows).argmax(dim=1)
    checked = torch.isin(rows, job.data.spot_check_rows())
    held_out = ClassCounts.from_predictions(predicted, labels, len(classes))
    tested = comparison = job.options(CloseOptions).comparison
    if not tested and held_out.accuracy is not None:
        with suppress(DataError):  # The site fitted no probe of its own.
            alone = 100 * (read_tensors(job.folder.alone)[0]["predicted"] == labels).double().mean()
            comparison = Comparison(
                images=len(rows), alone=float(alone), federated=held_out.accuracy
            )
    write_site_report(
        job.folder.root,
        job.order.site,
        classes,
        suspects=suspects,
        noise_range=scores.noise_range,
        held_out=held_out,
        spot_check=ClassCounts.from_predictions(predicted[checked], labels[checked], len(classes)),
        comparison=comparison,
        on_test_set=tested is not None,
    )


def _label_scores(job: Job) -> tuple[LabelScores, Tensor]:
    """Also return the logits that the scores rest on, shape (images, classes)."""
    data, estimate = job.data, ProbeEstimate.load(job.folder)
    trained_on = job.options(CloseOptions).trained_on
    if estimate and estimate.scores_labels:
        probe = NoiseModel(estimate.logits, estimate.transition_matrix)
        scores = score_labels_by_probe(
            probe,
            data.labels,
            lambda: job.frozen.features().cpu(),
            trained_on=trained_on,
            reviewed=data.reviewed,
        )
        return scores, estimate.shared_logits
    if job.order.model.label_free_backbone:
        features = job.frozen.features()  # The probe has computed them already.
    else:
        features = scoring_features(
            job.frozen.encoder(), data.pixels, job.hardware, label_free=False
        )
    with torch.no_grad():
        logits = job.models.head(features.shape[1])(features.to(job.hardware.device))
    scores = score_labels(
        features.cpu(),
        logits.cpu(),
        data.labels,
        trained_on=trained_on,
        seen=data.labelled,
        reviewed=data.reviewed,
    )
    return scores, logits.cpu()
