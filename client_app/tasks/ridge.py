"""A site's part in the probe of fedltf_plus. `fedltf_core.probe.site` has the arithmetic."""

import torch

from client_app.job import Job
from client_app.tasks.scoring import fold_logits, least_reported
from fedltf_core.errors import DataError
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.wire.protocol import TaskResult

QUESTIONS = ("moments", "gradient", "calibration", "noise")


@torch.no_grad()
def answer_probe(job: Job) -> TaskResult:
    """Report the sums that the task names. The site's estimate stays in its folder."""
    name, settings = job.order.task.removeprefix("ridge_"), job.phase(RidgeSettings)
    site = job.summing_site(job.frozen.features())
    site.estimate = job.folder.estimate()
    site.learn_noise, site.own_noise = settings.learn_noise, settings.weigh_sites
    sums = site.answer_arrays(name, job.models.tensors("question"))
    if name == "noise" and site.estimate:
        job.folder.keep_estimate(site.estimate)
    return job.result({}, **{key: values.numpy() for key, values in sums.items()})


def count_fold_scores(job: Job) -> TaskResult:
    """Report the curves of the labels in the sums, from which each finding gets its threshold."""
    estimate, rows = job.folder.estimate(), job.summing_site(torch.empty(len(job.data), 0)).rows
    if estimate is None:
        raise DataError("it has lost the probe's estimate. Resume the run, which fits it again")
    logits, labels = fold_logits(job, estimate)[rows], job.data.labels[rows]
    return job.result(
        {}, curves=job.target.curves(logits, labels, None, least_reported(job)).counts
    )


@torch.no_grad()
def score_as_new_site(job: Job) -> TaskResult:
    """Report the share of its labels that the layer which never saw this site agrees with."""
    layer, labels = job.models.tensors("layer"), job.data.labels
    predicted = (job.frozen.features().cpu() @ layer["weight"].T + layer["bias"]).argmax(dim=1)
    return job.result({}, agreement=float((predicted == labels)[labels >= 0].double().mean()))
