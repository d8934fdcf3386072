"""Train the whole network on the given labels with cross-entropy."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.protocol import Report


def supervised(job: Job) -> Report:
    network = job.loaded(job.network, job.models["network"])

    def batch_loss(rows: Tensor) -> Tensor:
        logits = job.hardware.forward(network, job.pixels(rows))
        return cross_entropy(logits, job.labels(rows), reduction="none")

    loss = job.train(network, batch_loss)
    return job.report({"network": network}, loss=loss)
