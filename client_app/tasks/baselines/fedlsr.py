"""FedLSR: an image and a changed copy of it must agree."""

import torch
from torch import Tensor

from client_app.job import Job
from fedltf_core.images.augment import random_view
from fedltf_core.images.augment.rotation import random_rotation
from fedltf_core.losses.lsr import lsr_loss
from fedltf_core.settings.phases import AugmentSettings, FedLsrSettings
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult

_COLOUR_CHANGES = AugmentSettings(
    min_crop_area=1, flip=0.5, jitter=0.8, jitter_strength=0.8, hue=0.2, greyscale=0.2
)
_GREY_DEGREES = 30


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
