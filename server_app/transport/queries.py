"""Ask the sites to do a task that returns no model: for one sum, or for each site's own answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from flwr.app import Message

from fedltf_core.errors import RunError
from fedltf_core.privacy.sum_layout import SumLayout
from fedltf_core.wire.options import AnyOptions
from fedltf_core.wire.protocol import (
    DATA_CHANGED,
    Models,
    Order,
    Report,
    Shapes,
    Statistics,
    models_record,
    order_content,
)
from server_app.transport.exchange import Exchange, FrozenInputs
from server_app.transport.federation import Federation
from server_app.transport.quorum import by_cause, quorum, require_quorum
from server_app.transport.reply_checks import Expected, RefusedReply, checked_report
from server_app.transport.secure_sums import SecureSums, SumRequest, TooFewContributorsError
from server_app.transport.site_registry import Site


@dataclass(frozen=True)
class Query:
    """One such task.

    Attributes:
        doing: What errors call it, as in "failed in ...".
        timeout: In seconds.
        statistics: What each reply must hold.
        phase: The phase whose one round it is part of, if any. It then counts labelled images.
        models, frozen: What every site is sent.
        options: Gives what the order says to one site alone.
        is_possible: Says whether these sites' summed statistics could be true.
    """

    task: str
    doing: str
    timeout: float | None
    statistics: Shapes
    phase: str = ""
    models: Models = field(default_factory=dict)
    frozen: FrozenInputs = field(default_factory=lambda: FrozenInputs({}))
    options: Callable[[Site], AnyOptions] | None = None
    is_possible: Callable[[Sequence[Site], Statistics], bool] = lambda _sites, _statistics: True


@dataclass
class Answers:
    """What came of a query. Sites are known by name.

    Attributes:
        statistics: Their sum over the `counted` sites, from `add_up`; empty if there is none.
        reports: Each site's own, where they were wanted and no secure sum hides them.
        failures: Why the other sites did not count.
        changed_data: Those of them whose data is not what the run began with.
    """

    query: Query
    statistics: Statistics = field(default_factory=dict)
    counted: list[str] = field(default_factory=list)
    reports: dict[str, Report] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    changed_data: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Queries:
    """`closed` lists the sites that have taken the final model: they count, and are not asked."""

    federation: Federation
    exchange: Exchange
    closed: list[str]
    warn: Callable[[str], None]
    sums: SecureSums | None = None

    def add_up(
        self, query: Query, sites: Sequence[Site], *, needed: int = 0, keep_reports: bool = False
    ) -> Answers:
        """Ask every site, and return the sum. It is secure if the run's sums are.

        A secure sum asks all the run's sites, and the others add zeros. `needed` is how many
        sites to wait for, if that is not the usual quorum.
        """
        if self.sums:
            return self._add_up_securely(query, self.sums)
        answers = Answers(query)
        for site, report in self._reports(answers, sites, needed):
            for name, values in report.statistics.items():
                answers.statistics[name] = answers.statistics.get(name, 0) + values
            if keep_reports:
                answers.reports[site.name] = report
        return answers

    def ask(self, query: Query, sites: Sequence[Site]) -> Answers:
        """Return each site's own report."""
        answers = Answers(query)
        answers.reports = {site.name: report for site, report in self._reports(answers, sites)}
        return answers

    def require_quorum(self, answers: Answers) -> None:
        """Raise RunError if too few sites answered, and otherwise warn of those that failed."""
        if answers.failures:
            counted, doing = len(answers.counted) + len(self.closed), answers.query.doing
            needed = quorum(self.federation.settings, counted + len(answers.failures))
            require_quorum(counted, needed, answers.failures, doing)
            self.warn(f"Failed in {doing}: {by_cause(answers.failures)}")

    def _order(self, query: Query, site: Site) -> Order:
        return self.federation.order(
            query.task,
            site,
            phase=query.phase,
            round=int(bool(query.phase)),
            labelled_only=bool(query.phase),
            options=query.options(site) if query.options else None,
        )

    def _add_up_securely(self, query: Query, sums: SecureSums) -> Answers:
        request = SumRequest(
            layout=SumLayout(statistics=dict(query.statistics)),
            order=lambda site: self._order(query, site),
            models=models_record(query.models),
            frozen=query.frozen,
            doing=query.doing,
            timeout=query.timeout,
            images=lambda site: site.images(labelled_only=bool(query.phase)),
        )
        try:
            total = sums.add_up(request)
        except TooFewContributorsError as error:
            if query.phase:
                raise
            self.warn(f"{error} So that total is left out; each site's report has its own scores.")
            return Answers(query)
        if not query.is_possible(self.federation.sites, total.statistics):
            raise RunError(
                f"Some site failed in {query.doing}: the total of the counts cannot be right. "
                "Check the sites' installations."
            )
        self._warn_of(total.notes)
        return Answers(query, total.statistics, total.contributors)

    def _reports(
        self, answers: Answers, sites: Sequence[Site], needed: int = 0
    ) -> Iterator[tuple[Site, Report]]:
        """Wait until enough sites are there, and yield their checked reports one at a time."""
        federation, query, notes = self.federation, answers.query, {}
        needed = needed or quorum(federation.settings, len(sites)) - len(self.closed)
        sites = [site for site in sites if site.name not in self.closed]
        federation.registry.await_sites([site.name for site in sites], needed)
        models = models_record(query.models)

        def message(site: Site) -> tuple[str, Message]:
            content = order_content(self._order(query, site), models)
            content = self.sums.with_set(content) if self.sums else content
            return site.name, Message(content, federation.registry.node_of(site.name), "query")

        replies = self.exchange.replies(map(message, sites), query.frozen, query.timeout)
        for site, reply in zip(sites, replies, strict=True):
            # A site's count is known for good only once it has prepared its data.
            images = site.images(labelled_only=bool(query.phase)) if site.data_digest else None
            try:
                report = checked_report(reply, Expected(images, statistics=query.statistics))
                if not query.is_possible([site], report.statistics):
                    raise RefusedReply("its counts cannot be right; check its installation")
            except RefusedReply as refusal:
                answers.failures[site.name] = str(refusal)
                if refusal.code == DATA_CHANGED:
                    answers.changed_data.append(site.name)
            else:
                answers.counted.append(site.name)
                notes[site.name] = report.notes
                yield site, report
        self._warn_of(notes)

    def _warn_of(self, notes: dict[str, list[str]]) -> None:
        if said := {name: "; ".join(each) for name, each in notes.items() if each}:
            self.warn(by_cause(said))
