"""The one round loop. It opens a method, runs its phases in order, and closes it."""

import time
from collections.abc import Container, Iterable, Iterator

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedltf_core.agreement import Agreement
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import FedLTFError, RunError
from fedltf_core.events import Event, emit
from fedltf_core.models import Network
from fedltf_core.names import some
from fedltf_core.protocol import Report
from fedltf_core.settings.schema import Settings
from fedltf_core.weights import pack
from server_app.exchange import Exchange, FrozenInputs
from server_app.narration import closing_text, plan_text
from server_app.preflight import Plan, preflight
from server_app.progress import Progress
from server_app.queries import Query, ask
from server_app.roster import gather_sites
from server_app.run_folder import RunFolder
from server_app.scoring import Scorer
from server_app.strategies import STRATEGIES
from server_app.strategies.base import Federation, Outcome, PhaseStrategy, Round
from server_app.summary import PhaseSummary, Summary


def run_method(grid: Grid, settings: Settings) -> None:
    """Run to the end. However it ends, summary.json says how."""
    started = time.monotonic()
    try:
        Runner(grid, preflight(settings), started).run()
    except OSError as error:
        raise RunError(
            f"The run could not read or write ({error}). Check the space and the permissions "
            f"of {settings.output_dir}, or name another output_dir."
        ) from error
    finally:
        load_dataset.cache_clear()


class Runner:
    def __init__(self, grid: Grid, plan: Plan, started: float) -> None:
        self._grid, self._plan, self._started = grid, plan, started
        self._folder = RunFolder(plan.settings.output_dir)
        self._scorer = Scorer(plan.test, plan.hardware.device)
        self._latest: Agreement | None = None
        self._summary = Summary(
            method=plan.settings.method,
            classes=list(plan.model.classes),
            sites=plan.sites,
            hardware=str(plan.hardware),
        )

    def run(self) -> None:
        self._folder.claim(self._plan.settings)
        try:
            self._save_summary()
            if self._plan.problems:
                self._folder.write_problems(self._plan.problems)
            emit(Event("note", plan_text(self._plan)))
            for warning in self._plan.warnings:
                self._warn(warning)
            self._run_phases()
            self._summary.status = "completed"
        except KeyboardInterrupt:
            self._summary.status = "interrupted"
            raise
        except Exception as error:
            self._summary.status = "failed"
            self._summary.error = str(error) if isinstance(error, FedLTFError) else repr(error)
            raise
        finally:
            self._save_summary()
        emit(Event("note", closing_text(self._summary, self._folder.path)))

    def _run_phases(self) -> None:
        plan, settings = self._plan, self._plan.settings
        sites = gather_sites(self._grid, Exchange(self._grid, self._folder.path), plan.sites)
        network = plan.hardware.place(plan.network)
        federation = Federation(settings, plan.model, network, sites)
        opening = Query("prepare", options={"server_device": plan.hardware.device.type})
        if not self._ask(opening, federation):
            raise RunError(self._summary.warnings.pop())

        strategies = [STRATEGIES[p.type](name, federation) for name, p in settings.phases.items()]
        progress = Progress(sum(step.work for phase in strategies for step in phase.rounds))
        for strategy in strategies:
            self._run_phase(strategy, progress)

        self._folder.save_result(network, plan.model)
        self._close(federation)

    def _close(self, federation: Federation) -> None:
        """The model is saved by now, so the run stands whatever the sites answer."""
        if self._latest and (never := self._latest.never_predicted):
            self._warn(
                f"The model never predicts {some([federation.model.classes[n] for n in never])}. "
                "Such a class needs more images, or longer training."
            )
        if self._latest and (unscored := self._latest.unscored):
            self._warn(
                f"No scored image is of the class {some([federation.model.classes[n] for n in unscored])}, "
                "so the model may never predict it."
            )
        emit(Event("tick", "Listing suspect labels", 1.0))
        trained_on = sum(site.labelled for site in federation.sites)
        query = Query("suspects", True, {"noise_rate": ()}, {"trained_on": trained_on})
        reports = self._ask(query, federation)
        for site in self._summary.sites:
            rate = (
                float(reports[site.name].statistics["noise_rate"]) if site.name in reports else -1
            )
            site.estimated_noise_rate = round(rate, 4) if 0 <= rate <= 1 else None
        self._ask(Query("close"), federation)

    def _run_phase(self, strategy: PhaseStrategy, progress: Progress) -> None:
        began = time.monotonic()
        network = strategy.federation.network
        phase = PhaseSummary(name=strategy.name)
        self._summary.phases.append(phase)
        frozen = FrozenInputs({name: pack(module) for name, module in strategy.frozen().items()})
        exchange = Exchange(self._grid, self._folder.path, frozen)

        for position, step in enumerate(strategy.rounds, start=1):
            round_began = time.monotonic()
            outcome = self._run_round(strategy, position, exchange, progress)
            if step.trains:
                phase.rounds += 1
                if strategy.classifies:
                    self._score(network, phase)
                self._record(phase, outcome, time.monotonic() - round_began)
                progress.announce(_round_line(strategy, step, outcome, phase.test_accuracy))
            phase.bytes_up, phase.bytes_down = exchange.bytes_up, exchange.bytes_down
            phase.seconds = round(time.monotonic() - began, 2)
            self._save_summary()

        if not strategy.classifies:
            phase.neighbour_accuracy = self._scorer.neighbour_accuracy(network)
        else:
            if phase.test_accuracy is None:
                self._score(network, phase)
            self._score_holdout(strategy.federation, phase)
        self._folder.save_phase(strategy.name, network, self._plan.model)
        phase.seconds = round(time.monotonic() - began, 2)

    def _run_round(
        self, strategy: PhaseStrategy, position: int, exchange: Exchange, progress: Progress
    ) -> Outcome:
        step = strategy.rounds[position - 1]
        title = _title(strategy, step)
        messages = strategy.configure_train(
            position, strategy.arrays(position), ConfigRecord(), self._grid
        )

        def counting(replies: Iterable[Message]) -> Iterator[Message]:
            progress.advance(0, title)
            for reply in replies:
                progress.advance(step.work / len(messages), title)
                yield reply

        arrays, _ = strategy.aggregate_train(position, counting(exchange.replies(messages)))
        outcome = strategy.outcome
        if not outcome.counted:
            raise RunError(f"Every site failed in {title}. {_by_cause(outcome.left_out)}")
        if outcome.left_out:
            self._warn(f"Left out of {title}: {_by_cause(outcome.left_out)}")
        for warning in outcome.warnings:
            self._warn(warning)
        if arrays is not None:
            strategy.adopt(position, arrays)
        return outcome

    def _score(self, network: Network, phase: PhaseSummary) -> None:
        if (agreement := self._scorer.agreement(network)) and agreement.percent is not None:
            phase.add_accuracy(agreement.percent)
            self._summary.test_accuracy = agreement.percent
            self._summary.balanced_accuracy = agreement.balanced_percent
            self._latest = agreement

    def _score_holdout(self, federation: Federation, phase: PhaseSummary) -> None:
        holding = {site.name: site for site in self._summary.sites if site.held_out}
        query = Query("holdout", True, {"agreement": (3, len(federation.model.classes))})
        if not holding or not (reports := self._ask(query, federation, only=holding)):
            return
        counts = {name: report.statistics["agreement"] for name, report in reports.items()}
        for name, site in holding.items():
            site.holdout_agreement = Agreement(counts[name]).percent if name in counts else None
        self._latest = total = Agreement(np.sum(list(counts.values()), axis=0))
        self._summary.holdout_agreement = phase.holdout_agreement = total.percent
        self._summary.balanced_holdout_agreement = total.balanced_percent

    def _ask(
        self, query: Query, federation: Federation, only: Container[str] | None = None
    ) -> dict[str, Report]:
        """Return the reports by site. A site that gives none is named in a warning."""
        sites = [site for site in federation.sites if only is None or site.name in only]
        answers = ask(query, sites, federation, self._grid, self._folder.path)
        if notes := {name: "; ".join(r.notes) for name, r in answers.reports.items() if r.notes}:
            self._warn(_by_cause(notes))
        if answers.failures:
            self._warn(f"The task {query.task} failed at {_by_cause(answers.failures)}")
        return answers.reports

    def _record(self, phase: PhaseSummary, outcome: Outcome, seconds: float) -> None:
        self._folder.add_round(
            {
                "phase": phase.name,
                "round": phase.rounds,
                "seconds": round(seconds, 3),
                "sites": outcome.counted,
                "left_out": outcome.left_out,
                **outcome.metrics,
                "test_accuracy": phase.test_accuracy,
            }
        )

    def _warn(self, text: str) -> None:
        self._summary.warnings.append(text)
        emit(Event("warning", text))

    def _save_summary(self) -> None:
        self._summary.seconds = round(time.monotonic() - self._started, 2)
        self._folder.write_summary(self._summary)


def _title(strategy: PhaseStrategy, step: Round) -> str:
    if not step.trains:
        return f"{strategy.name} ({step.task})"
    return f"{strategy.name} round {step.number}/{strategy.settings.rounds}"


def _round_line(
    strategy: PhaseStrategy, step: Round, outcome: Outcome, accuracy: float | None
) -> str:
    parts = [
        _title(strategy, step),
        *(f"{name} {value:.3f}" for name, value in outcome.metrics.items()),
    ]
    return "  ".join(parts if accuracy is None else [*parts, f"accuracy {accuracy:.2f}%"])


def _by_cause(failures: dict[str, str]) -> str:
    sites: dict[str, list[str]] = {}
    for name, cause in failures.items():
        sites.setdefault(cause, []).append(name)
    return " ".join(f"{', '.join(names)}: {cause.rstrip('.')}." for cause, names in sites.items())
