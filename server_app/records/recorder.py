"""Keep a run's summary and metrics current, and say what a person should hear."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import FedLTFError
from fedltf_core.events import Event, emit
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import Network
from fedltf_core.names import format_names
from fedltf_core.wire.protocol import Report
from server_app.planning.plan import Plan
from server_app.planning.plan_text import plan_text
from server_app.planning.reuse import ReusedStage1
from server_app.records.checkpoints import Record
from server_app.records.narration import closing_text
from server_app.records.run_folder import RunFolder
from server_app.records.scoring import Scorer
from server_app.records.summary import PhaseSummary, Summary
from server_app.records.tensorboard_log import TensorBoardLog
from server_app.report.diagnostics import Diagnostics, measure
from server_app.rounds.round import Outcome

NOT_DRAWN = "The report could not be drawn in full"


class RunRecorder:
    def __init__(self, plan: Plan, folder: RunFolder, started: float) -> None:
        self.folder = folder
        self.summary = Summary(
            method=plan.settings.method,
            classes=list(plan.model.classes),
            sites=plan.sites,
            hardware=str(plan.hardware),
        )
        self._plan, self._started = plan, started
        self._scorer = Scorer(plan.test, plan.hardware.device)
        self._watchers = {n: Scorer(each, plan.hardware.device) for n, each in plan.watched.items()}
        self._board: TensorBoardLog | None = None
        self._latest: ClassCounts | None = None
        self._opening_warnings = list(plan.warnings)

    def go_on_from(
        self, record: Record | None, before: Mapping[str, Any], damaged: Sequence[str]
    ) -> None:
        """Take up a checkpoint's summary, keeping what was said after it."""
        if record:
            self.summary = record.summary.model_copy(update={"hardware": self.summary.hardware})
            self.summary.warnings = list(before.get("warnings", record.summary.warnings))
            self._started -= record.summary.seconds
            if record.summary.hardware != self.summary.hardware:
                self._opening_warnings.append(
                    f"The run was on {record.summary.hardware}, and goes on with "
                    f"{self.summary.hardware}, which rounds differently."
                )
        last = self.summary.phases[-1] if self.summary.phases else None
        where = f"after {last.name} round {last.rounds}" if last else "from the start"
        why = before.get("error") or (
            "it was interrupted"
            if before.get("status") == "interrupted"
            else "its process was killed"
        )
        self.summary.resumes = [*before.get("resumes", []), f"Resumed {where}: {why}"]
        emit(Event("note", f"Going on {where}."))
        if damaged:
            self._opening_warnings.append(
                f"{format_names(damaged)} is damaged, so the run goes on {where}."
            )

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Open the books, and close them with how the block ended."""
        try:
            self.save()
            self._plan.inventory.write(self.folder.inventory)
            if self._plan.recipe:
                self._plan.recipe.write(self.folder.recipe)
            if self._plan.settings.tensorboard:
                board = self.folder.path / "tensorboard"
                self._board = TensorBoardLog(board, self.folder.read_metrics())
            if self._plan.problems:
                self.folder.write_problems(self._plan.problems)
            emit(Event("note", plan_text(self._plan)))
            for warning in self._opening_warnings:
                self.warn(warning)
            yield
            self.summary.status = "completed"
            self.save()
        except BaseException as error:
            self.summary.status = "failed" if isinstance(error, Exception) else "interrupted"
            if isinstance(error, Exception):
                self.summary.error = str(error) if isinstance(error, FedLTFError) else repr(error)
            with suppress(OSError):  # A full disk is the likely cause, and is told already.
                self.save()
            raise
        finally:
            if self._board:
                self._board.close()
        self.folder.clear_resume_files()
        if self._plan.settings.report.draw:
            self._draw_report()
        emit(
            Event(
                "note",
                closing_text(
                    self.summary, self.folder.path, deployed=self._plan.settings.runtime == "deploy"
                ),
            )
        )

    def _draw_report(self) -> None:
        """The run is complete on disk by now, so nothing that goes wrong here can cost it."""
        settings = self._plan.settings
        emit(Event("tick", "Drawing the report", 1.0))
        try:
            from server_app.report.run_report import write_report

            try:
                dataset, device = load_dataset(settings.data), self._plan.hardware.device
                predicted = self._scorer.predicted(self._plan.network)
                measure(self.folder, settings, dataset, device, predicted)
            finally:
                write_report(self.folder)
        except Exception as error:
            self.warn(
                f"{NOT_DRAWN} ({error!r:.200}). The model is saved. "
                f"To try again: fedltf report {shlex.quote(str(self.folder.path))}"
            )
            with suppress(OSError):
                self.folder.write_summary(self.summary)

    def save(self) -> None:
        self.summary.seconds = round(time.monotonic() - self._started, 2)
        self.folder.write_summary(self.summary)

    def warn(self, text: str) -> None:
        if text not in self.summary.warnings:  # A resume does some things again.
            self.summary.warnings.append(text)
        emit(Event("warning", text))

    def add_round(
        self, phase: PhaseSummary, outcome: Outcome, began: float, classifier: Network | None
    ) -> None:
        watched = {}
        if classifier:
            self.score(classifier, phase)
            watched = {name: scorer.loss(classifier) for name, scorer in self._watchers.items()}
        self.summary.count_images(phase, outcome.images_counted, outcome.images_asked)
        for site in self.summary.sites:
            site.rounds_missed += site.name in outcome.left_out
        self._add_line(
            {
                "phase": phase.name,
                "round": phase.rounds,
                "seconds": round(time.monotonic() - began, 3),
                "sites": outcome.counted,
                "left_out": outcome.left_out,
                **outcome.metrics,
                "test_accuracy": phase.test_accuracy,
                **watched,
            }
        )

    def add_reused(self, reused: ReusedStage1, network: Network) -> None:
        self.summary.phases.append(reused.phase)
        self.summary.count_images(reused.phase, 0, 0)
        for line in reused.lines:
            self._add_line(line)
        self.score_features(network, reused.phase)
        self.save()  # Once the model is there, a further run may take the stage from this one.
        self.folder.save_phase(reused.phase.name, network, self._plan.model)

    def add_holdings(self, reports: Mapping[str, Report]) -> None:
        counts = {n: r.statistics["per_class"].astype(int).tolist() for n, r in reports.items()}
        Diagnostics(given_counts=counts).write(self.folder.diagnostics)

    def _add_line(self, line: Mapping[str, Any]) -> None:
        self.folder.add_round(line)
        if self._board:
            self._board.add(line)

    def add_judgements(self, noisy: Mapping[str, bool]) -> None:
        for site in self.summary.sites:
            site.judged_noisy = noisy.get(site.name, site.judged_noisy)

    def score(self, network: Network, phase: PhaseSummary) -> None:
        if (agreement := self._scorer.agreement(network)) and agreement.percent is not None:
            phase.add_accuracy(agreement.percent)
            self.summary.test_accuracy = agreement.percent
            self.summary.balanced_accuracy = agreement.balanced_percent
            self._latest = agreement

    def score_features(self, network: Network, phase: PhaseSummary) -> None:
        phase.neighbour_accuracy = self._scorer.neighbour_accuracy(network)

    def add_holdout(self, reports: Mapping[str, Report], phase: PhaseSummary) -> None:
        counts = {name: report.statistics["agreement"] for name, report in reports.items()}
        for site in self.summary.sites:
            site.holdout_agreement = (
                ClassCounts(counts[site.name]).percent if site.name in counts else None
            )
        if counts:
            self._latest = total = ClassCounts(np.sum(list(counts.values()), axis=0))
            self.summary.holdout_agreement = phase.holdout_agreement = total.percent
            self.summary.balanced_holdout_agreement = total.balanced_percent
            found = Diagnostics.of(self.folder)
            found.holdout = total.counts.tolist()
            found.write(self.folder.diagnostics)

    def add_noise_rates(self, reports: Mapping[str, Report]) -> None:
        for site in (each for each in self.summary.sites if each.name in reports):
            rate = float(reports[site.name].statistics["noise_rate"])
            site.estimated_noise_rate = round(rate, 4) if 0 <= rate <= 1 else None

    def warn_of_neglected_classes(self) -> None:
        if self._latest is None:
            return
        never, unscored = (
            format_names([self.summary.classes[number] for number in numbers])
            for numbers in (self._latest.never_predicted, self._latest.unscored)
        )
        if never:
            self.warn(f"The model never predicts {never}. Give it more images, or longer training.")
        if unscored:
            self.warn(f"No scored image is of the class {unscored}, so the score ignores it.")
