"""What the objectives share: the views, their projections, and the watch for collapse."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from client_app.job import Job
from fedltf_core.hardware import Hardware
from fedltf_core.images.augment import random_view
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.settings.schema import SslSettings


class Objective(ABC):
    """One site's learner for one round."""

    def __init__(
        self,
        online: OnlineNetwork,
        settings: PretrainSettings,
        ssl: SslSettings,
        hardware: Hardware,
        generator: torch.Generator,
    ) -> None:
        self.online, self.settings, self.ssl = online, settings, ssl
        self.spreads: list[Tensor] = []
        self._hardware, self._generator = hardware, generator

    @abstractmethod
    def loss(self, pixels: Tensor) -> Tensor:
        """Return one loss per image, shape (batch,), for pixels (batch, channels, side, side)."""

    def after_step(self) -> None:
        """Act after each optimiser step."""
        return

    def load_state(self, job: Job) -> None:
        """Take up what the site kept from its last round."""
        return

    def save_state(self, job: Job) -> None:
        """Keep what the next round needs."""
        return

    def views(self, pixels: Tensor) -> list[Tensor]:
        """Return two random augmentations of the batch."""
        return [random_view(pixels, self.settings.augment, self._generator) for _ in range(2)]

    def forward_each(self, module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
        return [self._hardware.forward(module, each) for each in inputs]

    def projections(self, views: list[Tensor]) -> list[Tensor]:
        """Encode each view to shape (batch, width), and note the first's spread."""
        projections = self.forward_each(self.online.encoder, views)
        self.spreads.append(spread(projections[0].detach()))
        return projections


def spread(projections: Tensor) -> Tensor:
    """Measure how much a batch's directions differ: 0 if all are alike, near 1 if unrelated."""
    return normalize(projections, dim=1).std(dim=0).mean() * math.sqrt(projections.shape[1])
