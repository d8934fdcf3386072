"""The task that opens every run."""

from dataclasses import replace

from client_app.job import Job
from client_app.site.data import write_manifest
from client_app.tasks.counts import count_labels
from fedltf_core.storage.files import write_json
from fedltf_core.wire.options import PrepareOptions
from fedltf_core.wire.protocol import TaskResult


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
