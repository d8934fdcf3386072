"""The baselines that train in one phase: FedAvg, FedProx, symmetric CE, Co-teaching and FedLSR."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.hardware import Hardware
from fedltf_core.images.augment import random_rotation, random_view
from fedltf_core.losses import (
    ParameterDistance,
    coteaching_losses,
    gradient_only,
    lsr_loss,
    symmetric_cross_entropy,
)
from fedltf_core.models import Network
from fedltf_core.settings.phases import (
    AugmentSettings,
    CoteachingSettings,
    FedLsrSettings,
    FedProxSettings,
    SymmetricSettings,
)
from fedltf_core.training.learner import Batch, Draw, Learner, blended, blended_loss, viewed
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult

_plain = partial(cross_entropy, reduction="none")
_COLOUR_CHANGES = AugmentSettings(
    min_crop_area=1, flip=0.5, jitter=0.8, jitter_strength=0.8, hue=0.2, greyscale=0.2
)
_GREY_DEGREES = 30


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


def coteaching(job: Job) -> TaskResult:
    """Train both networks. The loss that is reported is the first's."""
    settings, network, peer = (
        job.phase(CoteachingSettings),
        job.models.network(),
        job.models.network("peer"),
    )
    assert settings.forget_rate is not None
    forget = settings.forget_rate * settings.ramped(job.order.round, settings.ramp)

    def batch_loss(rows: Tensor) -> Tensor:
        first, second = job.train_set.forward(network, rows), job.train_set.forward(peer, rows)
        first_losses, second_losses = coteaching_losses(
            first,
            second,
            job.train_set.labels(rows),
            forget=forget,
            kept=job.train_set.reviewed[rows],
        )
        return first_losses + gradient_only(second_losses)

    loss = job.train(RowLearner(nn.ModuleList([network, peer]), batch_loss))
    return job.result({"network": network, "peer": peer}, loss=loss)


def fedlsr(job: Job) -> TaskResult:
    settings, network, generator = (
        job.phase(FedLsrSettings),
        job.models.network(),
        job.generator("views"),
    )
    gamma = settings.gamma * settings.ramped(job.order.round, settings.ramp)

    def batch_loss(rows: Tensor) -> Tensor:
        pixels = job.train_set.pixels(rows)
        if pixels.shape[1] == 3:
            changed = random_view(pixels, _COLOUR_CHANGES, generator)
        else:
            changed = random_rotation(pixels, degrees=_GREY_DEGREES, generator=generator)
        return lsr_loss(
            job.hardware.forward(network, pixels),
            job.hardware.forward(network, changed),
            job.train_set.labels(rows),
            blend=torch.rand((), generator=generator).item(),
            gamma=gamma,
            entropy_weight=settings.entropy_weight,
            form=settings.form,
        )

    loss = job.train(RowLearner(network, batch_loss))
    return job.result({"network": network}, loss=loss)
