"""Our reading of the FedDual family: a selector, who selects, and on which features."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.label_noise.selectors import cores_sieve, neighbour_vote
from fedltf_core.losses.cores import cores_loss
from fedltf_core.losses.selected import gradient_only, mask_losses
from fedltf_core.models import Network
from fedltf_core.settings.phases import FedDualSettings
from fedltf_core.wire.protocol import Report
from fedltf_core.wire.weights import Weights, add_prefix, pack, strip_prefix

# For the shared network and then the personal one: the position of the network that picks.
_PICKERS = {"global": (0,), "personal": (1, 1), "mutual": (1, 0)}


def feddual(job: Job) -> Report:
    settings, state = job.phase(FedDualSettings), job.remembered() or {"epochs": np.array([0])}
    networks = [job.received()]
    if settings.who != "global":
        networks.append(
            job.loaded(job.network, strip_prefix(state, "personal") or job.models["network"])
        )
    learner = _Learner(job, settings, networks, int(state["epochs"][0]))

    loss = job.train(nn.ModuleList(networks), learner.loss, learner.after_step, learner.next_epoch)

    state = {"epochs": np.array([learner.epochs])}
    job.remember(state | _personal(networks))
    kept = torch.cat(learner.kept).float().mean().item()
    return job.report({"network": networks[0]}, loss=loss, kept=kept)


def _personal(networks: list[Network]) -> Weights:
    return add_prefix("personal", pack(networks[1])) if networks[1:] else {}


class _Learner:
    def __init__(
        self, job: Job, settings: FedDualSettings, networks: list[Network], epochs: int
    ) -> None:
        self.epochs, self.kept = epochs, list[Tensor]()
        self._job, self._settings, self._networks = job, settings, networks
        self._warming_up = job.order.round <= settings.warmup_rounds
        self._shares, self._pickers = job.label_shares(), _PICKERS[settings.who]
        self._votes = [] if self._warming_up or settings.selector != "knn" else self._vote()

    def next_epoch(self, _: int) -> None:
        self.epochs += not self._warming_up

    def loss(self, rows: Tensor) -> Tensor:
        labels, logits = self._job.labels(rows), [self._job.logits(n, rows) for n in self._networks]
        if self._votes:
            masks = [votes[rows] for votes in self._votes]
        elif self._settings.selector == "cores" and not self._warming_up:
            masks = [cores_sieve(logits[picker], labels) for picker in self._pickers]
        else:
            masks = [torch.ones_like(labels, dtype=torch.bool)] * len(logits)
        self.kept.append(masks[0])
        shared, *personal = (
            mask_losses(self._losses(each, labels), mask)
            for each, mask in zip(logits, masks, strict=True)
        )
        return shared + gradient_only(personal[0]) if personal else shared

    def after_step(self) -> None:
        if self._settings.who == "mutual" and not self._warming_up:
            share = self._settings.lr_in_round(self._job.order.round) * self._settings.pull
            pull_together(self._networks[0], self._networks[1], share)

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._warming_up or self._settings.selector == "knn":
            return cross_entropy(logits, labels, reduction="none")
        beta = self._settings.beta_in_epoch(self.epochs)
        return cores_loss(logits, labels, self._shares, beta=beta)

    def _vote(self) -> list[Tensor]:
        """Return, for each network, the images that it trains on in this round."""
        job, settings = self._job, self._settings
        pickers: list[int | None] = list(self._pickers)
        if settings.features == "pretrained":
            pickers[0] = None

        def votes(picker: int | None) -> Tensor:
            if picker is None:
                features = job.frozen_outputs("encoder", job.backbone)[: job.images]
            else:
                features = job.outputs(self._networks[picker].backbone)
            return neighbour_vote(
                features,
                job.given_labels(),
                neighbours=settings.neighbours,
                classes=len(self._shares),
            )

        by_picker = {picker: votes(picker) for picker in dict.fromkeys(pickers)}
        return [by_picker[picker] for picker in pickers]


@torch.no_grad()
def pull_together(first: nn.Module, second: nn.Module, share: float) -> None:
    """Move each towards the other by a share of their difference. At a half they meet."""
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        step = (theirs - ours).mul_(min(share, 0.5))
        ours.add_(step)
        theirs.sub_(step)
