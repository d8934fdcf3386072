"""The tasks that open a run: fix the site's images, and count their labels."""

from dataclasses import replace

import torch

from client_app.job import Job
from client_app.site.data import write_manifest
from client_app.tasks.scoring import if_enough
from fedltf_core.storage.files import write_json
from fedltf_core.wire.protocol import PrepareOptions, TaskResult


def prepare(job: Job) -> TaskResult:
    """Fix the site's list of images for the run, decode them, and report how many there are.

    `sizes` counts all images, the unlabelled ones that are trained on, and those held out.
    Without secure sums, the counts of `count_labels` go with them.
    """
    manifest = write_manifest(job.order, job.node, job.folder, job.notes)
    write_counts(job)
    data = job.data
    if not job.node and job.hardware.device.type != job.options(PrepareOptions).server_device:
        job.notes.append(
            f"training runs on {job.hardware.device.type}, not on the server's device. Under "
            "`flwr run`, give sites a GPU with --federation-config 'client-resources-num-gpus=1'"
        )
    sizes = [len(data), data.trainable - data.labelled, len(data) - data.trainable]
    result = job.result({}, sizes=sizes, min_images=job.min_images)
    if not job.order.settings.privacy.secure_aggregation:
        result.statistics |= count_labels(job).statistics
    return replace(result, data_digest=manifest.digest(job.order.run_id))


def write_counts(job: Job) -> None:
    """Decode the images, and write their counts into the site's own site.json."""
    held = {"images": len(job.data), "per_class": job.target.per_class(job.data.labels)}
    write_json(job.folder.root / "site.json", {"name": job.order.site, **held})


def count_labels(job: Job) -> TaskResult:
    """Count each class, the reviews and their spot checks, and the look-alikes and their groups.

    A secure total also gets the counts that show where the sites meet the minimum between them.
    """
    data, target = job.data, job.target
    alike = if_enough(job, torch.tensor(data.look_alikes, dtype=torch.long))
    look_alikes = [len(alike), len(data.probe_labels.groups[alike].unique())]
    reviewed, checked = data.reviewed.mask.nonzero()[:, 0], data.spot_check_rows()
    counts = target.per_choice(data.labels)[target.class_choices]
    if job.minimum_met:
        return job.result(
            {},
            per_class=counts,
            reviews=[len(reviewed), len(checked)],
            look_alikes=look_alikes,
            cells=job.summing_site(torch.empty(len(data), 0)).cells(),
            held_out=target.per_choice(data.labels[data.held_out_rows()]),
            checked_labels=(data.reviewed.labels_before[checked] >= 0).sum(),
        )
    reviews = [len(if_enough(job, rows)) for rows in (reviewed, checked)]
    if len(checked) > reviews[1]:
        job.notes.append(f"its spot check is left out, as it has under {job.min_images} images")
    if job.node and ((counts > 0) & (counts < job.min_images)).any():
        counts *= counts >= job.min_images
        job.notes.append(f"its counts leave out the classes with under {job.min_images} images")
    return job.result({}, per_class=counts, reviews=reviews, look_alikes=look_alikes)
