"""Train the whole network on the given labels. These methods differ only in their loss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.hardware import Hardware
from fedltf_core.losses.proximal import ParameterDistance
from fedltf_core.losses.symmetric import symmetric_cross_entropy
from fedltf_core.models import Network
from fedltf_core.settings.phases import FedProxSettings, SymmetricSettings
from fedltf_core.training.augmentation import blended, blended_loss, viewed
from fedltf_core.training.inputs import Draw
from fedltf_core.training.learner import Batch, Learner
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult

_plain = partial(cross_entropy, reduction="none")


class _Supervised(Learner):
    def __init__(
        self, network: Network, loss: Callable[[Tensor, Batch], Tensor], hardware: Hardware
    ) -> None:
        super().__init__(network)
        self._loss, self._hardware = loss, hardware

    def loss(self, batch: Batch) -> Tensor:
        pixels = blended(viewed(self._hardware.pixels(batch["images"]), batch), batch)
        return blended_loss(self._loss, self._hardware.forward(self.module, pixels), batch)


def network_learner(job: Job, loss: Callable[[Tensor, Batch], Tensor]) -> Learner:
    """Return the learner for the network that was sent. Its batch must have `images`.

    `loss` takes logits (batch, classes) and the batch, and gives (batch,). The first site's
    function serves all sites and rounds, so it may depend on the settings but on nothing else.
    """
    return job.learner(
        lambda: _Supervised(job.models.empty(job.models.new_network), loss, job.hardware), "network"
    )


def fit_labels(
    job: Job, network: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]
) -> TaskResult:
    """Train in a step that is not replayed, and report. `loss` takes logits and labels."""
    data = job.train_set
    learner = RowLearner(network, lambda rows: loss(data.forward(network, rows), data.labels(rows)))
    return job.result({"network": network}, loss=job.train(learner))


def supervised(job: Job) -> TaskResult:
    """FedAvg's local step: plain cross-entropy."""
    return _fit_by(job, _plain, job.augmentation())


def fedprox(job: Job) -> TaskResult:
    """Add mu / 2 times the squared distance from the global model (Li et al., 2020)."""
    network, mu = job.models.network(), job.phase(FedProxSettings).mu
    drift = ParameterDistance(network)
    return fit_labels(
        job, network, lambda logits, labels: _plain(logits, labels) + mu / 2 * drift.squared()
    )


def symmetric_ce(job: Job) -> TaskResult:
    weights = job.phase(SymmetricSettings).model_dump(include={"alpha", "beta", "log_zero"})
    return _fit_by(job, partial(symmetric_cross_entropy, **weights))


def _fit_by(
    job: Job, loss: Callable[[Tensor, Tensor], Tensor], draw: Draw | None = None
) -> TaskResult:
    learner = network_learner(job, lambda logits, batch: loss(logits, batch["labels"]))
    means = job.fit({"images": job.images(), "labels": job.train_set.all_labels()}, draw=draw)
    return job.result({"network": learner.module}, **means)
