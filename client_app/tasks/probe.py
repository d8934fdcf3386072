"""Stage 2: train one linear layer on the frozen encoder's features."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.models.standard_scale import adapt_to_raw, adapt_to_standardised
from fedltf_core.wire.options import ProbeOptions
from fedltf_core.wire.protocol import Report


def feature_moments(job: Job) -> Report:
    """Report the features' mean, shape (features,), and their mean square length."""
    features = job.frozen.features()[: len(job.train_set)].cpu().double()
    return job.report(
        {}, mean=features.mean(dim=0).numpy(), square=features.square().sum(dim=1).mean().item()
    )


def probe(job: Job) -> Report:
    """Train the last layer by cross-entropy. It is sent back for raw features either way."""
    features = job.frozen.features()
    head = job.models.head(features.shape[1])
    options = job.options(ProbeOptions)
    if standardised := options.centre is not None:
        centre, scale = features.new_tensor(options.centre), features.new_tensor(options.scale)
        features = (features - centre) / scale
        adapt_to_standardised(head, centre, scale)

    def batch_loss(rows: Tensor) -> Tensor:
        return cross_entropy(head(features[rows]), job.train_set.labels(rows), reduction="none")

    loss = job.train(head, batch_loss)
    if standardised:
        adapt_to_raw(head, centre, scale)
    return job.report({"head": head}, loss=loss)
