"""Score the global model, and put the scores into the run's summary."""

from collections.abc import Mapping

import numpy as np
import torch

from fedltf_core.data.dataset import Split
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import Network
from fedltf_core.names import format_names
from fedltf_core.wire.protocol import Report
from server_app.evaluation.scorer import Scorer
from server_app.records.diagnostics import Diagnostics
from server_app.records.recorder import RunRecorder
from server_app.records.summary import PhaseSummary


class Evaluator:
    """Only this sees the test set during a run.

    Args:
        loss_samples: Training images whose loss is recorded in each round, by its name there.
    """

    def __init__(
        self,
        recorder: RunRecorder,
        test: Split,
        loss_samples: Mapping[str, Split],
        device: torch.device,
    ) -> None:
        self._recorder, self._summary = recorder, recorder.summary
        self.test = Scorer(test, device)
        self._samples = {name: Scorer(split, device) for name, split in loss_samples.items()}
        self._latest: ClassCounts | None = None

    def score(self, network: Network, phase: PhaseSummary) -> None:
        """Record the test accuracy, if there is a test set."""
        if (counts := self.test.class_counts(network)) and counts.accuracy is not None:
            phase.add_accuracy(counts.accuracy)
            self._summary.test_accuracy = counts.accuracy
            self._summary.balanced_accuracy = counts.balanced_accuracy
            self._latest = counts

    def score_features(self, network: Network, phase: PhaseSummary) -> None:
        """Record the k-nearest-neighbour accuracy of a phase that has no classifier."""
        phase.neighbour_accuracy = self.test.neighbour_accuracy(network)

    def sample_losses(self, network: Network) -> dict[str, float | None]:
        return {name: scorer.loss(network) for name, scorer in self._samples.items()}

    def add_holdout(self, reports: Mapping[str, Report], phase: PhaseSummary) -> None:
        """Record the sites' agreement with the labels that they held out."""
        counts = {name: report.statistics["agreement"] for name, report in reports.items()}
        for site in self._summary.sites:
            site.holdout_agreement = (
                ClassCounts(counts[site.name]).accuracy if site.name in counts else None
            )
        if counts:
            self._latest = total = ClassCounts(np.sum(list(counts.values()), axis=0))
            self._summary.holdout_agreement = phase.holdout_agreement = total.accuracy
            self._summary.balanced_holdout_agreement = total.balanced_accuracy
            diagnostics = Diagnostics.of(self._recorder.folder)
            diagnostics.holdout = total.counts.tolist()
            diagnostics.write(self._recorder.folder.diagnostics)

    def warn_of_neglected_classes(self) -> None:
        """Warn of classes that the latest scored model never predicts, or was not scored on."""
        if self._latest is None:
            return
        never, unscored = (
            format_names([self._summary.classes[number] for number in numbers])
            for numbers in (self._latest.never_predicted, self._latest.unscored)
        )
        warn = self._recorder.warn
        if never:
            warn(f"The model never predicts {never}. Give it more images, or longer training.")
        if unscored:
            warn(f"No scored image is of the class {unscored}, so the score ignores it.")
