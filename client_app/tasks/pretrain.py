"""Stage 1: learn features without labels, by the run's objective."""

from client_app.job import Job
from client_app.objectives import OBJECTIVES
from client_app.objectives.base import Objective
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.wire.protocol import TaskResult


def pretrain(job: Job) -> TaskResult:
    """Train the online network, and report how far its projections are from collapse."""
    settings, ssl = job.phase(PretrainSettings), job.order.settings.ssl
    objective, generator = OBJECTIVES[ssl.type], job.generator("views")

    def build() -> Objective:
        online = job.models.empty(lambda: OnlineNetwork(job.models.new_network(), settings, ssl))
        return objective(online, settings, ssl, job.hardware)

    learner = job.learner(build, "online", objective.variant(job))
    learner.load_state(job)
    means = job.fit(
        {"images": job.images()},
        draw=lambda count: learner.draw(count, job.order.model.channels, generator),
    )
    learner.save_state(job)
    return job.result({"online": learner.online}, **means)
