"""The tasks that open and close every method."""

from dataclasses import replace

import numpy as np
import torch

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.suspects.evidence import ShiftedFeatures
from fedltf_core.label_noise.suspects.ranking import LabelScores, judge, verdicts_from
from fedltf_core.models import blank
from fedltf_core.storage.files import write_json, write_text
from fedltf_core.storage.model_file import MODEL_FILE, save_model
from fedltf_core.storage.suspects import suspects_csv, suspects_of, suspects_page
from fedltf_core.wire.protocol import Report


def prepare(job: Job) -> Report:
    """Make the site's images ready, and note in its folder what it holds."""
    data_digest = job.write_manifest()
    classes, labels = job.order.model.classes, job.data.labels
    counts = labels[labels >= 0].bincount(minlength=len(classes)).tolist()
    holdings = {"images": len(job.data), "per_class": dict(zip(classes, counts, strict=True))}
    write_json(job.folder.root / "site.json", {"name": job.order.site, **holdings})
    if not job.node and job.hardware.device.type != job.order.options["server_device"]:
        job.notes.append(
            f"training runs on {job.hardware.device.type}, not on the server's device. Under "
            "`flwr run`, give sites a GPU with --federation-config 'client-resources-num-gpus=1'"
        )
    data = job.data
    sizes = [len(data), data.trainable - data.labelled, len(data) - data.trainable]
    report = job.report({}, holdings=sizes, per_class=counts, min_images=job.min_images)
    return replace(report, data_digest=data_digest)


def close(job: Job) -> Report:
    """Leave the site its suspects and the model. Only a noise rate goes back; -1 if unknown."""
    if job.node:
        network = blank(job.network)
        network.backbone = job.frozen("encoder", job.backbone)
        network.head = job.head(network.features)
        save_model(job.folder.root / MODEL_FILE, network, job.order.model)
    rate = _list_suspects(job)
    too_few = job.data.labelled < job.min_images
    report = job.report({}, noise_rate=-1 if rate is None or too_few else rate)
    job.folder.clear_working_files()
    return report


def _verdicts(job: Job) -> LabelScores:
    data, trained_on = job.data, job.order.options["trained_on"]
    assert isinstance(trained_on, int)
    opinion = ProbeEstimate.kept_in(job.folder)
    if opinion and opinion.can_judge:
        return verdicts_from(opinion.chances(data.labels), opinion.logits, data.labels)
    if job.order.model.label_free_backbone:
        features = job.frozen_outputs("encoder", job.backbone)
    else:
        features = job.hardware.outputs(
            ShiftedFeatures(job.frozen("encoder", job.backbone)), data.pixels
        )
    with torch.no_grad():
        logits = job.head(features.shape[1])(features.to(job.hardware.device))
    return judge(
        features.cpu(), logits.cpu(), data.labels, trained_on=trained_on, seen=data.labelled
    )


def _list_suspects(job: Job) -> float | None:
    data, spec, verdicts = job.data, job.order.model, _verdicts(job)
    suspects = suspects_of(
        verdicts, data.paths, data.labels.tolist(), range(len(data)), spec.classes
    )
    write_text(job.folder.root / "suspects.csv", suspects_csv(suspects))
    page = suspects_page(
        suspects,
        lambda row: data.pixels[np.array([row])][0],
        owner=job.order.site,
        table="suspects.csv",
    )
    write_text(job.folder.root / "suspects.html", page)
    return verdicts.noise_rate
