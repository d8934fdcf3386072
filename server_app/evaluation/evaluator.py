"""Score the global model by true labels. The scores are reported, and nothing is chosen by them."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from fedltf_core.data.dataset import NO_LABEL, Split
from fedltf_core.data.shares import Share, group_numbers
from fedltf_core.hardware import Hardware
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import Network
from fedltf_core.storage.feature_cache import FeatureCache
from fedltf_core.wire.weights import digest, pack
from server_app.records.recorder import RunRecorder
from server_app.records.run_folder import Diagnostics
from server_app.records.summary import LeakSummary, PhaseSummary

_NEIGHBOURS = 10
_SAMPLE_IMAGES = 256


def loss_samples(train: Split, shares: Mapping[str, Share]) -> dict[str, Split]:
    """Sample the training images with right labels and those with wrong ones, if there are any."""
    if not any(share.noise_rate for share in shares.values()):
        return {}
    rows, given, true, held = (
        np.concatenate([getattr(share, column) for share in shares.values()])
        for column in ("rows", "given_labels", "true_labels", "held_out")
    )
    known, samples = (given != NO_LABEL) & (true != NO_LABEL) & ~held, {}
    for name, chosen in {"clean_loss": given == true, "corrupted_loss": given != true}.items():
        sample = np.random.default_rng(0).permutation(np.flatnonzero(known & chosen))[
            :_SAMPLE_IMAGES
        ]
        samples[name] = replace(train.take(rows[sample]), labels=given[sample])
    return samples


class Scorer:
    """Scores one set of images. Every score is None if it is empty."""

    def __init__(
        self, split: Split, device: torch.device, cache: FeatureCache | None = None
    ) -> None:
        self._cache, self._digests = cache, [] if split.digests is None else list(split.digests)
        self._images, self.labels = split.images, torch.tensor(split.labels)
        self.groups = None if split.groups is None else torch.tensor(group_numbers(split))
        self._hardware = Hardware(device, bf16=False)  # As `predict` does, so that they agree.
        self._features_of: tuple[str, Tensor] | None = None

    def class_counts(self, network: Network) -> ClassCounts | None:
        if (predicted := self.predicted(network)) is None:
            return None
        return network.target.counts(predicted, self.labels, self.groups)

    def predicted(self, network: Network) -> Tensor | None:
        """Return each image's predicted class, shape (images,)."""
        return network.target.decide(self.logits(network)) if len(self.labels) else None

    def loss(self, network: Network) -> float | None:
        """Return the mean cross-entropy; None if it is not finite."""
        if not len(self.labels):
            return None
        loss = network.target.loss(self.logits(network), self.labels)
        return round(loss, 4) if math.isfinite(loss) else None

    def neighbour_accuracy(self, network: Network) -> float | None:
        """Score features that have no classifier: each test image's neighbours vote."""
        neighbours = min(_NEIGHBOURS, len(self.labels) - 1)
        if neighbours < 1 or not network.target.exclusive:
            return None
        directions = normalize(self._features(network), dim=1)
        votes = []
        for rows in torch.arange(len(directions)).split(1024):
            similarity = directions[rows] @ directions.T
            similarity[torch.arange(len(rows)), rows] = -torch.inf
            nearest = self.labels[similarity.topk(neighbours).indices]
            votes.append(one_hot(nearest).sum(dim=1).argmax(dim=1))
        return ClassCounts.from_predictions(
            torch.cat(votes), self.labels, network.head.out_features
        ).accuracy

    @torch.no_grad()
    def logits(self, network: Network, head: nn.Linear | None = None) -> Tensor:
        """Return shape (images, classes), on the CPU. `head` stands in for the network's own."""
        logits: Tensor = (head or network.head)(self._features(network).to(self._hardware.device))
        return logits.cpu()

    def _features(self, network: Network) -> Tensor:
        """Compute the features, unless the backbone is as it was last time."""
        backbone = digest(pack(network.backbone))
        if self._features_of is None or self._features_of[0] != backbone:
            self._features_of = backbone, self._computed(network.backbone, backbone)
        return self._features_of[1]

    def _computed(self, backbone: nn.Module, weights_digest: str) -> Tensor:
        if not (self._cache and self._digests):
            return self._hardware.outputs(backbone, self._images)
        return self._cache.features(
            self._images,
            self._digests,
            backbone=lambda: backbone,
            weights_digest=weights_digest,
            hardware=self._hardware,
        )

    def known_features(self) -> dict[str, Tensor]:
        """Return the features that were last computed, by the digest of their backbone."""
        return dict([self._features_of] if self._features_of else [])


class Evaluator:
    """The scorer of the global model on the test set.

    Only this sees the test set during a run, and no decision rests on what it finds.

    Args:
        loss_samples: Training images whose loss is recorded in each round, by its name there.
        cache: Keeps the features for later runs, if the backbone is frozen.
    """

    def __init__(
        self,
        recorder: RunRecorder,
        test: Split,
        loss_samples: Mapping[str, Split],
        device: torch.device,
        cache: FeatureCache | None = None,
    ) -> None:
        self._folder, self._summary = recorder.folder, recorder.summary
        self.test, self._leaked, self._device = Scorer(test, device, cache), test.leaked, device
        self._sites = np.array([] if test.sites is None else test.sites)
        self.test_sites = set(self._sites.tolist())
        self._samples = {name: Scorer(split, device, cache) for name, split in loss_samples.items()}

    @property
    def test_images(self) -> int:
        return len(self.test.labels)

    def score(self, network: Network, phase: PhaseSummary | None = None) -> ClassCounts | None:
        """Make the model's test accuracy the run's, and the phase's. None without a test set."""
        if not (counts := self.test.class_counts(network)) or counts.accuracy is None:
            return None
        if phase:
            phase.add_accuracy(counts.accuracy)
        self._summary.test_accuracy = counts.accuracy
        self._summary.balanced_accuracy = counts.balanced_accuracy
        self._summary.describe_headline(counts)
        return counts

    def score_result(self, network: Network) -> ClassCounts | None:
        """Score the final model: also by confidence and site, and without images that leaked."""
        if not (counts := self.score(network)):
            return None
        logits, labels = self.test.logits(network), self.test.labels
        diagnostics = Diagnostics.of(self._folder)
        diagnostics.confidences = network.target.confidences(logits, labels).tolist()
        diagnostics.write(self._folder.diagnostics)
        self._summary.describe_curves(network.target.curves(logits, labels))
        for site in (each for each in self._summary.sites if each.name in self.test_sites):
            own = self.site_counts(network, site.name)
            site.test_accuracy, site.test_images = own.accuracy, own.images
        if self._leaked is not None:
            kept = torch.from_numpy(~self._leaked)
            without = network.target.counts(network.target.decide(logits[kept]), labels[kept])
            self._summary.leaks = LeakSummary(
                images=int(self._leaked.sum()),
                test_accuracy_without=without.accuracy,
                interval_without=without.interval,
            )
        return counts

    def site_counts(
        self, network: Network, site: str, head: nn.Linear | None = None
    ) -> ClassCounts:
        """Score the network on one of the `test_sites`. `head` stands in for its last layer."""
        rows, groups = torch.from_numpy(self._sites == site), self.test.groups
        logits = self.test.logits(network, head and head.to(self._device))[rows]
        groups = None if groups is None else groups[rows]
        return network.target.counts(network.target.decide(logits), self.test.labels[rows], groups)

    def score_features(self, network: Network, phase: PhaseSummary) -> None:
        """Record the k-nearest-neighbour accuracy of a phase that has no classifier."""
        phase.neighbour_accuracy = self.test.neighbour_accuracy(network)

    def sample_losses(self, network: Network) -> dict[str, float | None]:
        return {name: scorer.loss(network) for name, scorer in self._samples.items()}
