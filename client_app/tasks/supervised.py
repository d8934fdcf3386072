"""Train the whole network on the given labels. These methods differ only in their loss."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.losses.proximal import ParameterDistance
from fedltf_core.losses.symmetric import symmetric_cross_entropy
from fedltf_core.settings.phases import FedProxSettings, SymmetricSettings
from fedltf_core.wire.protocol import Report

_plain = partial(cross_entropy, reduction="none")


def fit_labels(job: Job, network: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> Report:
    """Train and report. `loss` takes logits (batch, classes) and labels, and gives (batch,)."""
    mean = job.train(
        network, lambda rows: loss(job.train_set.forward(network, rows), job.train_set.labels(rows))
    )
    return job.report({"network": network}, loss=mean)


def supervised(job: Job) -> Report:
    """FedAvg's local step: plain cross-entropy."""
    return fit_labels(job, job.models.network(), _plain)


def fedprox(job: Job) -> Report:
    """Add mu / 2 times the squared distance from the global model (Li et al., 2020)."""
    network, mu = job.models.network(), job.phase(FedProxSettings).mu
    drift = ParameterDistance(network)
    return fit_labels(
        job, network, lambda logits, labels: _plain(logits, labels) + mu / 2 * drift.squared()
    )


def symmetric_ce(job: Job) -> Report:
    weights = job.phase(SymmetricSettings).model_dump(include={"alpha", "beta", "log_zero"})
    return fit_labels(job, job.models.network(), partial(symmetric_cross_entropy, **weights))
