"""MoCo (He et al., 2020). The key encoder is new in each round; the queue stays at the site."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from client_app.job import Job
from client_app.objectives.byol import WithTarget
from fedltf_core.losses.self_supervised.contrastive import moco_loss


class Moco(WithTarget):
    queue: Tensor  # Recent keys, newest first, shape (length, key_width).

    def loss(self, pixels: Tensor) -> Tensor:
        views, temperature = self.views(pixels), self.ssl.temperature
        keys = [normalize(each, dim=1) for each in self.forward_each(self.target, views)]
        first, second = (
            moco_loss(queries, others, self.queue, temperature=temperature)
            for queries, others in zip(self.projections(views), reversed(keys), strict=True)
        )
        self.queue = torch.cat([*keys, self.queue])[: len(self.queue)]
        return first + second

    def load_state(self, job: Job) -> None:
        if (kept := job.state.load()) is None:
            shape = min(self.ssl.queue, len(job.train_set)), self.ssl.key_width
            queue = normalize(torch.randn(shape, generator=job.generator("queue")), dim=1)
        else:
            queue = torch.from_numpy(kept["queue"])
        self.queue = queue.to(job.hardware.device)

    def save_state(self, job: Job) -> None:
        job.state.save({"queue": self.queue.cpu().numpy()})
