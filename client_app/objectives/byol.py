"""BYOL (Grill et al., 2020, arXiv:2006.07733). Each site keeps its own target."""

from functools import cached_property

from torch import Tensor, nn

from client_app.job import Job
from client_app.objectives.base import Objective
from fedltf_core.losses.self_supervised.byol import byol_loss
from fedltf_core.models.online import ema_copy, ema_update
from fedltf_core.wire.weights import pack, unpack


class WithTarget(Objective):
    """An objective with a slowly following copy of the encoder, made when it is first needed."""

    @cached_property
    def target(self) -> nn.Module:
        return ema_copy(self.online.encoder)

    def after_step(self) -> None:
        ema_update(self.target, self.online.encoder, momentum=self.settings.target_momentum)


class Byol(WithTarget):
    def loss(self, pixels: Tensor) -> Tensor:
        """Have each view predict the target's projection of the other; sum both directions."""
        views = self.views(pixels)
        targets = self.forward_each(self.target, views)
        first, second = self.forward_each(self.online.predictor, self.projections(views))
        return byol_loss(first, targets[1]) + byol_loss(second, targets[0])

    def load_state(self, job: Job) -> None:
        if not self.settings.reset_target and (kept := job.state.load()) is not None:
            unpack(kept, self.target)

    def save_state(self, job: Job) -> None:
        if not self.settings.reset_target:
            job.state.save(pack(self.target))
