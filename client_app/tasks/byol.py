"""Stage 1: learn features from two views of each image, without labels."""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from client_app.job import Job
from fedltf_core.augment import random_view
from fedltf_core.hardware import Hardware
from fedltf_core.losses.byol import byol_loss
from fedltf_core.models.byol import OnlineNetwork, follow
from fedltf_core.protocol import Report
from fedltf_core.settings.schema import PretrainSettings
from fedltf_core.weights import pack, unpack


class Byol:
    """An online network, its target, and the step that trains them."""

    def __init__(
        self,
        online: OnlineNetwork,
        settings: PretrainSettings,
        hardware: Hardware,
        generator: torch.Generator,
    ) -> None:
        self.online = online
        # In training mode, so that it keeps BatchNorm statistics of its own.
        self.target = copy.deepcopy(online.encoder).requires_grad_(False).train()
        self.spreads: list[Tensor] = []
        self._settings, self._hardware, self._generator = settings, hardware, generator

    def loss(self, pixels: Tensor) -> Tensor:
        """Have each view predict the target's projection of the other; sum both directions."""
        forward = self._hardware.forward
        views = [random_view(pixels, self._settings.augment, self._generator) for _ in range(2)]
        targets = [forward(self.target, view) for view in views]
        projections = [forward(self.online.encoder, view) for view in views]
        first, second = (forward(self.online.predictor, projection) for projection in projections)
        self.spreads.append(spread(projections[0].detach()))
        return byol_loss(first, targets[1]) + byol_loss(second, targets[0])

    def update_target(self) -> None:
        follow(self.target, self.online.encoder, momentum=self._settings.target_momentum)


def byol(job: Job) -> Report:
    settings = job.phase(PretrainSettings)
    online = job.loaded(lambda: OnlineNetwork(job.network(), settings), job.models["online"])
    learner = Byol(online, settings, job.hardware, job.generator("views"))
    if not settings.reset_target and (kept := job.remembered()) is not None:
        unpack(kept, learner.target)

    loss = job.train(online, lambda rows: learner.loss(job.pixels(rows)), learner.update_target)

    if not settings.reset_target:
        job.remember(pack(learner.target))
    return job.report(
        {"online": online}, loss=loss, spread=torch.stack(learner.spreads).mean().item()
    )


def spread(projections: Tensor) -> Tensor:
    """Measure how much a batch's directions differ: 0 if all are alike, near 1 if unrelated."""
    return normalize(projections, dim=1).std(dim=0).mean() * math.sqrt(projections.shape[1])
