"""Stage 1: learn features without labels, by the run's objective."""

import torch

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.wire.protocol import Report


def pretrain(job: Job) -> Report:
    """Train the online network, and report how far its projections are from collapse."""
    settings, ssl = job.phase(PretrainSettings), job.order.settings.ssl
    online = job.models.load(
        lambda: OnlineNetwork(job.models.new_network(), settings, ssl), job.models.weights["online"]
    )
    learner = OBJECTIVES[ssl.type](online, settings, ssl, job.hardware, job.generator("views"))
    learner.load_state(job)
    loss = job.train(
        online, lambda rows: learner.loss(job.train_set.pixels(rows)), learner.after_step
    )
    learner.save_state(job)
    spread = torch.stack(learner.spreads).mean().item()
    return job.report({"online": online}, loss=loss, spread=spread)
