"""Stage 2: train one linear layer on the frozen encoder's features."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.models.standard_scale import adapt_to_raw, adapt_to_standardised
from fedltf_core.training.learner import Batch, Learner
from fedltf_core.wire.options import ProbeOptions
from fedltf_core.wire.protocol import TaskResult


def feature_moments(job: Job) -> TaskResult:
    """Report the features' mean, shape (features,), and their mean square length."""
    features = job.frozen.features()[: len(job.train_set)].cpu().double()
    return job.result(
        {}, mean=features.mean(dim=0).numpy(), square=features.square().sum(dim=1).mean().item()
    )


class _Probe(Learner):
    module: nn.Linear

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.module(batch["features"]), batch["labels"], reduction="none")


def probe(job: Job) -> TaskResult:
    """Train the last layer by cross-entropy. It is sent back for raw features either way."""
    features = job.frozen.features()
    shape = features.shape[1], len(job.order.model.classes)
    head = job.learner(lambda: _Probe(job.models.empty(lambda: nn.Linear(*shape))), "head").module
    options = job.options(ProbeOptions)
    if standardised := options.centre is not None:
        centre, scale = features.new_tensor(options.centre), features.new_tensor(options.scale)
        features = (features - centre) / scale
        adapt_to_standardised(head, centre, scale)
    means = job.fit({"features": features, "labels": job.train_set.all_labels()})
    if standardised:
        adapt_to_raw(head, centre, scale)
    return job.result({"head": head}, **means)
