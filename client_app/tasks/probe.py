"""Stage 2: train one linear layer on the frozen encoder's features."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.models.standard_scale import read_raw_features, read_standard_features
from fedltf_core.wire.protocol import Report


def feature_moments(job: Job) -> Report:
    features = job.frozen_outputs("encoder", job.backbone)[: job.images].cpu().double()
    return job.report(
        {}, mean=features.mean(dim=0).numpy(), square=features.square().sum(dim=1).mean().item()
    )


def probe(job: Job) -> Report:
    features = job.frozen_outputs("encoder", job.backbone)
    head = job.head(features.shape[1])
    if standardised := "centre" in job.order.options:
        centre, scale = (features.new_tensor(job.order.options[key]) for key in ("centre", "scale"))
        features = (features - centre) / scale
        read_standard_features(head, centre, scale)

    def batch_loss(rows: Tensor) -> Tensor:
        return cross_entropy(head(features[rows]), job.labels(rows), reduction="none")

    loss = job.train(head, batch_loss)
    if standardised:
        read_raw_features(head, centre, scale)
    return job.report({"head": head}, loss=loss)
