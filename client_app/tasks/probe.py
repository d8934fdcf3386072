"""Stage 2: train one linear layer on the frozen encoder's features."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.protocol import Report


def probe(job: Job) -> Report:
    features = job.frozen_outputs("encoder", lambda: job.network().backbone)
    classes = len(job.order.model.classes)
    head = job.loaded(lambda: nn.Linear(features.shape[1], classes), job.models["head"])

    def batch_loss(rows: Tensor) -> Tensor:
        return cross_entropy(head(features[rows]), job.labels(rows), reduction="none")

    loss = job.train(head, batch_loss)
    return job.report({"head": head}, loss=loss)
