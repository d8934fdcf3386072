"""What the objectives share: the views, their projections, and the watch for collapse."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from client_app.job import Job
from fedltf_core.hardware import Hardware
from fedltf_core.images.augment import apply_view, draw_view
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.groups import SslSettings
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.training.learner import Batch, Learner


class Objective(Learner):
    """A learner whose batch has uint8 `images`, and the `views` that `draw` gives."""

    def __init__(
        self,
        online: OnlineNetwork,
        settings: PretrainSettings,
        ssl: SslSettings,
        hardware: Hardware,
    ) -> None:
        super().__init__(online)
        self.online, self.settings, self.ssl, self._hardware = online, settings, ssl, hardware

    @classmethod
    def variant(cls, job: Job) -> int:
        """Return a number that is the same for sites that can share a learner."""
        return 0

    def load_state(self, job: Job) -> None:
        """Replace all that another site left with what this one kept from its last round."""
        return

    def save_state(self, job: Job) -> None:
        """Keep what the next round needs."""
        return

    def draw(self, count: int, channels: int, generator: torch.Generator) -> Batch:
        """Draw the parameters of two views, shape (2, count, parameters)."""
        views = [draw_view(count, channels, self.settings.augment, generator) for _ in range(2)]
        return {"views": torch.stack(views)}

    def views(self, batch: Batch) -> list[Tensor]:
        """Return two random augmentations of the batch."""
        pixels = self._hardware.pixels(batch["images"])
        return [apply_view(pixels, drawn) for drawn in batch["views"]]

    def forward_each(self, module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
        return [self._hardware.forward(module, each) for each in inputs]

    def projections(self, views: list[Tensor]) -> list[Tensor]:
        """Encode each view to shape (batch, width), and note the first's spread."""
        projections = self.forward_each(self.online.encoder, views)
        self.measures["spread"] = spread(projections[0].detach())
        return projections


def spread(projections: Tensor) -> Tensor:
    """Measure how much a batch's directions differ: 0 if all are alike, near 1 if unrelated."""
    return normalize(projections, dim=1).std(dim=0).mean() * math.sqrt(projections.shape[1])
