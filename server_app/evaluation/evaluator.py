"""Score the global model on the test set, and put the scores into the run's summary."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedltf_core.data.dataset import Split
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import Network
from fedltf_core.storage.feature_cache import FeatureCache
from server_app.evaluation.scorer import Scorer
from server_app.records.diagnostics import Diagnostics
from server_app.records.recorder import RunRecorder
from server_app.records.summary import LeakSummary, PhaseSummary


class Evaluator:
    """Only this sees the test set during a run, and no decision rests on what it finds.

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
