"""BYOL (Grill et al., 2020, arXiv:2006.07733). Each site keeps its own target."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor, nn

from client_app.job import Job
from client_app.objectives.base import Objective
from fedltf_core.losses.self_supervised.byol import byol_loss
from fedltf_core.models.online import ema_copy, ema_update
from fedltf_core.training.learner import Batch
from fedltf_core.training.winograd import winograd_layers
from fedltf_core.wire.weights import Weights, pack, unpack


class WithTarget(Objective):
    """An objective with a slowly following copy of the encoder."""

    @cached_property
    def target(self) -> nn.Module:
        return ema_copy(self.online.encoder)

    def load_target(self, kept: Weights | None) -> None:
        """Take up the site's own target, or start one from the encoder."""
        if kept is None:
            self.target.load_state_dict(self.online.encoder.state_dict())
        else:
            unpack(kept, self.target)

    def after_step(self) -> None:
        ema_update(self.target, self.online.encoder, momentum=self.settings.target_momentum)

    def other_state(self) -> list[Tensor]:
        return [*self.target.parameters(), *self.target.buffers()]

    @contextmanager
    def training(self) -> Iterator[None]:
        with super().training(), winograd_layers(self.target):
            yield


class Byol(WithTarget):
    def loss(self, batch: Batch) -> Tensor:
        """Have each view predict the target's projection of the other; sum both directions."""
        views = self.views(batch)
        targets = self.forward_each(self.target, views)
        first, second = self.forward_each(self.online.predictor, self.projections(views))
        return byol_loss(first, targets[1]) + byol_loss(second, targets[0])

    def load_state(self, job: Job) -> None:
        self.load_target(None if self.settings.reset_target else job.state.load())

    def save_state(self, job: Job) -> None:
        if not self.settings.reset_target:
            job.state.save(pack(self.target))
