"""The task that closes every run."""

import torch

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.suspects.ranking import (
    LabelScores,
    score_labels,
    scores_from_probs,
    scoring_features,
)
from fedltf_core.models import build_uninitialised
from fedltf_core.storage.model_file import MODEL_FILE, save_model
from fedltf_core.storage.suspects import suspects_of, write_suspects
from fedltf_core.wire.options import CloseOptions
from fedltf_core.wire.protocol import Report


def close(job: Job) -> Report:
    """Leave the site its suspects and the model. Only a noise rate goes back; -1 if unknown."""
    data, spec = job.data, job.order.model
    if job.node:
        network = build_uninitialised(job.models.new_network)
        network.backbone = job.frozen.encoder()
        network.head = job.models.head(network.features)
        save_model(job.folder.root / MODEL_FILE, network, spec)
    scores = _label_scores(job)
    suspects = suspects_of(scores, data.paths, data.labels.tolist(), range(len(data)), spec.classes)
    write_suspects(job.folder.root / "suspects.csv", suspects, data.pixels, owner=job.order.site)
    rate = scores.noise_rate if data.labelled >= job.min_images else None
    report = job.report({}, noise_rate=-1 if rate is None else rate)
    job.folder.clear_working_files()
    return report


def _label_scores(job: Job) -> LabelScores:
    data, estimate = job.data, ProbeEstimate.load(job.folder)
    if estimate and estimate.scores_labels:
        return scores_from_probs(estimate.probs(data.labels), estimate.logits, data.labels)
    if job.order.model.label_free_backbone:
        features = job.frozen.features()  # The probe has computed them already.
    else:
        features = scoring_features(
            job.frozen.encoder(), data.pixels, job.hardware, label_free=False
        )
    with torch.no_grad():
        logits = job.models.head(features.shape[1])(features.to(job.hardware.device))
    trained_on = job.options(CloseOptions).trained_on
    return score_labels(
        features.cpu(), logits.cpu(), data.labels, trained_on=trained_on, seen=data.labelled
    )
