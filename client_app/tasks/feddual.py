"""Our reading of the FedDual family: a selector, who selects, and on which features."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.label_noise import cores_sieve, knn_vote_mask
from fedltf_core.losses import cores_loss, gradient_only, mask_losses
from fedltf_core.models import Network
from fedltf_core.settings.phases import FedDualSettings
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult
from fedltf_core.wire.weights import Weights, add_prefix, pack, strip_prefix

# For the shared network and then the personal one: the position of the network that selects.
_SELECTING_NETWORK = {"global": (0,), "personal": (1, 1), "mutual": (1, 0)}


def feddual(job: Job) -> TaskResult:
    """Train the shared network, and a personal one that stays here if the variant has it."""
    settings, state = job.phase(FedDualSettings), job.state.load() or {"epochs": np.array([0])}
    networks = [job.models.network()]
    if settings.who != "global":
        networks.append(
            job.models.load(
                job.models.new_network,
                strip_prefix(state, "personal") or job.models.weights["network"],
            )
        )
    learner = _Learner(job, settings, networks, int(state["epochs"][0]))

    loss = job.train(learner)

    state = {"epochs": np.array([learner.epochs])}
    job.state.save(state | _personal(networks))
    kept = torch.cat(learner.kept).float().mean().item()
    return job.result({"network": networks[0]}, loss=loss, kept=kept)


def _personal(networks: list[Network]) -> Weights:
    return add_prefix("personal", pack(networks[1])) if networks[1:] else {}


class _Learner(RowLearner):
    """One site's round. `networks` holds the shared one, and then any personal one."""

    def __init__(
        self, job: Job, settings: FedDualSettings, networks: list[Network], epochs: int
    ) -> None:
        super().__init__(nn.ModuleList(networks), self._loss_of)
        self.epochs, self.kept = epochs, list[Tensor]()
        self._job, self._settings, self._networks = job, settings, networks
        self._warming_up = job.order.round <= settings.warmup_rounds
        self._shares, self._selectors = (
            job.train_set.class_prior(),
            _SELECTING_NETWORK[settings.who],
        )
        self._votes = [] if self._warming_up or settings.selector != "knn" else self._vote()

    def before_epoch(self) -> None:
        self.epochs += not self._warming_up

    def _loss_of(self, rows: Tensor) -> Tensor:
        labels, logits = (
            self._job.train_set.labels(rows),
            [self._job.train_set.forward(n, rows) for n in self._networks],
        )
        if self._votes:
            masks = [votes[rows] for votes in self._votes]
        elif self._settings.selector == "cores" and not self._warming_up:
            masks = [cores_sieve(logits[selector], labels) for selector in self._selectors]
        else:
            masks = [torch.ones_like(labels, dtype=torch.bool)] * len(logits)
        masks = [mask | self._job.train_set.reviewed[rows] for mask in masks]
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
        selectors: list[int | None] = list(self._selectors)
        if settings.features == "pretrained":
            selectors[0] = None

        def votes(selector: int | None) -> Tensor:
            if selector is None:
                features = job.frozen.features()[: len(job.train_set)]
            else:
                features = job.train_set.outputs(self._networks[selector].backbone)
            return knn_vote_mask(
                features,
                job.train_set.all_labels(),
                neighbours=settings.neighbours,
                classes=len(self._shares),
            )

        by_selector = {selector: votes(selector) for selector in dict.fromkeys(selectors)}
        return [by_selector[selector] for selector in selectors]


@torch.no_grad()
def pull_together(first: nn.Module, second: nn.Module, share: float) -> None:
    """Move each towards the other by a share of their difference. At a half they meet."""
    for left, right in zip(first.parameters(), second.parameters(), strict=True):
        step = (right - left).mul_(min(share, 0.5))
        left.add_(step)
        right.sub_(step)
