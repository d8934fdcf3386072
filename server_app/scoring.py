"""Scores on the test set. They are reported, and nothing in training depends on them."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedltf_core.agreement import Agreement
from fedltf_core.data.dataset import Split
from fedltf_core.hardware import Hardware
from fedltf_core.models import Network
from fedltf_core.weights import digest, pack

_NEIGHBOURS = 10


class Scorer:
    """Every score is None if there is no test set."""

    def __init__(self, test: Split, device: torch.device) -> None:
        self._images, self._labels = test.images, torch.tensor(test.labels)
        self._hardware = Hardware(device, bf16=False)  # As `predict` does, so that they agree.
        self._features_of: tuple[str, Tensor] | None = None

    @torch.no_grad()
    def agreement(self, network: Network) -> Agreement | None:
        if not len(self._labels):
            return None
        logits = network.head(self._features(network).to(self._hardware.device))
        return Agreement.between(logits.argmax(dim=1).cpu(), self._labels, logits.shape[1])

    def neighbour_accuracy(self, network: Network) -> float | None:
        """Score features that have no classifier: each test image's neighbours vote."""
        neighbours = min(_NEIGHBOURS, len(self._labels) - 1)
        if neighbours < 1:
            return None
        directions = normalize(self._features(network), dim=1)
        votes = []
        for rows in torch.arange(len(directions)).split(1024):
            similarity = directions[rows] @ directions.T
            similarity[torch.arange(len(rows)), rows] = -torch.inf
            nearest = self._labels[similarity.topk(neighbours).indices]
            votes.append(one_hot(nearest).sum(dim=1).argmax(dim=1))
        return Agreement.between(torch.cat(votes), self._labels, network.head.out_features).percent

    def _features(self, network: Network) -> Tensor:
        """Compute the test features, unless the backbone is as it was last time."""
        backbone = digest(pack(network.backbone))
        if self._features_of is None or self._features_of[0] != backbone:
            self._features_of = backbone, self._hardware.outputs(network.backbone, self._images)
        return self._features_of[1]
