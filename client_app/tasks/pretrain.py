"""Stage 1: learn features without labels, by the run's objective."""

import torch

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.wire.protocol import Report


def pretrain(job: Job) -> Report:
    settings, ssl = job.phase(PretrainSettings), job.order.settings.ssl
    online = job.loaded(lambda: OnlineNetwork(job.network(), settings, ssl), job.models["online"])
    learner = OBJECTIVES[ssl.type](online, settings, ssl, job.hardware, job.generator("views"))
    learner.recall(job)
    loss = job.train(online, lambda rows: learner.loss(job.pixels(rows)), learner.after_step)
    learner.keep(job)
    spread = torch.stack(learner.spreads).mean().item()
    return job.report({"online": online}, loss=loss, spread=spread)
