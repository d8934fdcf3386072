"""The tasks that open and close every method."""

from client_app.job import Job
from fedltf_core.files import write_json
from fedltf_core.protocol import Report


def prepare(job: Job) -> Report:
    """Put the site's images in its folder, and note there what it holds."""
    classes = job.order.model.classes
    counts = job.data.labels.bincount(minlength=len(classes)).tolist()
    holdings = {"images": len(job.data), "per_class": dict(zip(classes, counts, strict=True))}
    write_json(job.folder.root / "site.json", {"name": job.order.site, **holdings})
    if job.hardware.device.type != job.order.options["server_device"]:
        job.notes.append(
            f"training runs on {job.hardware.device.type}, not on the server's device. Under "
            "`flwr run`, give sites a GPU with --federation-config 'client-resources-num-gpus=1'"
        )
    return job.report({})


def close(job: Job) -> Report:
    report = job.report({})
    job.folder.clear_working_files()
    return report
