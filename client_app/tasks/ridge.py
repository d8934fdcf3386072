"""A site's part in the probe of fedltf_plus. `fedltf_core.probe.site` has the arithmetic."""

import torch

from client_app.job import Job
from fedltf_core.probe.site import Question
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.wire.protocol import Report

QUESTIONS = ("moments", "gradient", "calibration", "noise")


@torch.no_grad()
def answer_probe(job: Job) -> Report:
    """Report the sums that the task names. The site's estimate stays in its folder."""
    name, settings = job.order.task.removeprefix("ridge_"), job.phase(RidgeSettings)
    site = job.probe_site(job.frozen.features(), is_sent=True)
    site.estimate = job.folder.estimate()
    site.learn_noise, site.own_noise = settings.learn_noise, settings.weigh_sites
    sent = job.models.tensors("question")
    sums = site.answer(name, Question(**sent) if sent else None)
    if name == "noise" and site.estimate:
        job.folder.keep_estimate(site.estimate)
    return job.report({}, **{key: values.numpy() for key, values in sums.items()})


@torch.no_grad()
def score_as_new_site(job: Job) -> Report:
    """Report the share of its labels that the layer which never saw this site agrees with."""
    layer, labels = job.models.tensors("layer"), job.data.labels
    predicted = (job.frozen.features().cpu() @ layer["weight"].T + layer["bias"]).argmax(dim=1)
    return job.report({}, agreement=float((predicted == labels)[labels >= 0].double().mean()))
