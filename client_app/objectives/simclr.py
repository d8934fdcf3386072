"""SimCLR (Chen et al., 2020). A site keeps nothing."""

from torch import Tensor

from client_app.objectives.base import Objective
from fedltf_core.losses.self_supervised.contrastive import simclr_loss


class SimClr(Objective):
    def loss(self, pixels: Tensor) -> Tensor:
        first, second = self.projections(self.views(pixels))
        return simclr_loss(first, second, temperature=self.ssl.temperature)
