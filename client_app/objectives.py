"""Ways to learn features from two views of each image, by their names in the group `ssl`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from client_app.job import Job
from fedltf_core.hardware import Hardware
from fedltf_core.images.augment import apply_view, draw_view
from fedltf_core.losses import byol_loss, moco_loss, simclr_loss, simsiam_loss
from fedltf_core.models.online import OnlineNetwork, ema_copy, ema_update
from fedltf_core.settings.groups import SslSettings
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.training.learner import Batch, Learner
from fedltf_core.training.winograd import winograd_layers
from fedltf_core.wire.weights import (
    Weights,
    add_prefix,
    pack,
    parameter_masks,
    strip_prefix,
    unpack,
)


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
    """BYOL (Grill et al., 2020, arXiv:2006.07733). Each site keeps its own target."""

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


class FedEma(Byol):
    """FedEMA (Zhuang, Wen and Zhang, 2022): BYOL whose sites take the global weights in part."""

    _scale = 0.0  # Until the site's first distance fixes it.

    def load_state(self, job: Job) -> None:
        kept = job.state.load()
        self._scale = 0.0 if kept is None else float(kept["scale"][0])
        if kept is None or job.order.state_rounds[-1:] != [job.order.round - 1]:
            self.load_target(None)
            return
        self.load_target(strip_prefix(kept, "target"))
        encoder, masks = pack(self.online.encoder), parameter_masks(self.online.encoder)
        changes = [(encoder[d] - kept[f"encoder/{d}"])[mask] for d, mask in masks.items()]
        distance = float(np.linalg.norm(np.concatenate(changes).astype(np.float64)))
        self._scale, share = local_share(distance, self._scale, self.ssl.local_share)
        for name, module in self.online.named_children():
            unpack(blended(strip_prefix(kept, name), pack(module), share), module)

    def save_state(self, job: Job) -> None:
        state: Weights = {"scale": np.array([self._scale])}
        for name, module in (*self.online.named_children(), ("target", self.target)):
            state |= add_prefix(name, pack(module))
        job.state.save(state)


def local_share(distance: float, scale: float, first_share: float) -> tuple[float, float]:
    """Return the site's scale, which its first distance fixes, and the share of itself to keep."""
    if not scale and distance:
        scale = first_share / distance
    return scale, min(scale * distance, 1)


def blended(local: Weights, shared: Weights, share: float) -> Weights:
    """Return share * local + (1 - share) * shared. Integer counters are the shared ones."""
    return {
        dtype: share * local[dtype] + (1 - share) * array if array.dtype.kind == "f" else array
        for dtype, array in shared.items()
    }


class Moco(WithTarget):
    """MoCo (He et al., 2020). The key encoder is new in each round; the queue stays at the site.

    The keys are not shuffled, which would do nothing on one device.
    """

    queue: Tensor  # Recent keys, newest first, shape (length, key_width).

    @classmethod
    def variant(cls, job: Job) -> int:
        """Return the length of the site's queue."""
        return min(job.order.settings.ssl.queue, len(job.train_set))

    def loss(self, batch: Batch) -> Tensor:
        views, temperature = self.views(batch), self.ssl.temperature
        keys = [normalize(each, dim=1) for each in self.forward_each(self.target, views)]
        queue = self.queue.clone()  # The backward pass needs it as it is now.
        first, second = (
            moco_loss(queries, others, queue, temperature=temperature)
            for queries, others in zip(self.projections(views), reversed(keys), strict=True)
        )
        self.queue.copy_(torch.cat([*keys, queue])[: len(queue)])
        return first + second

    def other_state(self) -> list[Tensor]:
        return [*super().other_state(), self.queue]

    def load_state(self, job: Job) -> None:
        self.load_target(None)
        if (kept := job.state.load()) is None:
            shape = self.variant(job), self.ssl.key_width
            queue = normalize(torch.randn(shape, generator=job.generator("queue")), dim=1)
        else:
            queue = torch.from_numpy(kept["queue"])
        if not hasattr(self, "queue"):
            self.queue = torch.empty_like(queue, device=job.hardware.device)
        self.queue.copy_(queue)

    def save_state(self, job: Job) -> None:
        job.state.save({"queue": self.queue.cpu().numpy()})


class SimClr(Objective):
    """SimCLR (Chen et al., 2020). A site keeps nothing."""

    def loss(self, batch: Batch) -> Tensor:
        first, second = self.projections(self.views(batch))
        return simclr_loss(first, second, temperature=self.ssl.temperature)


class SimSiam(Objective):
    """SimSiam (Chen and He, 2021): BYOL with the encoder as its own target, and no state."""

    def loss(self, batch: Batch) -> Tensor:
        projections = self.projections(self.views(batch))
        first, second = self.forward_each(self.online.predictor, projections)
        return simsiam_loss(first, projections[1]) + simsiam_loss(second, projections[0])


OBJECTIVES: dict[str, type[Objective]] = {
    "byol": Byol,
    "simclr": SimClr,
    "simsiam": SimSiam,
    "moco_v1": Moco,
    "moco_v2": Moco,
    "fedema": FedEma,
}
