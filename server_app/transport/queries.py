"""Ask sites to do a task outside any phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from flwr.app import Message

from fedltf_core.wire.options import AnyOptions
from fedltf_core.wire.protocol import (
    DATA_CHANGED,
    Report,
    Shapes,
    Statistics,
    models_record,
    order_content,
)
from fedltf_core.wire.weights import pack
from server_app.transport.exchange import Exchange, FrozenInputs
from server_app.transport.federation import Federation
from server_app.transport.quorum import by_cause, quorum, require_quorum
from server_app.transport.reply_checks import Expected, RefusedReply, checked_report
from server_app.transport.site_registry import Site


@dataclass(frozen=True)
class Query:
    """One such task.

    Attributes:
        doing: What errors call it, as in "failed in ...".
        timeout: In seconds.
        statistics: What each reply must hold. The server reads them site by site.
        with_model: Send the last layer, and name the backbone as the frozen `encoder`.
        options: Gives what the order says to one site alone.
        is_possible: Says whether a reply's statistics could be true. If not, it is refused.
    """

    task: str
    doing: str
    timeout: float | None
    statistics: Shapes
    with_model: bool = False
    options: Callable[[Site], AnyOptions] | None = None
    is_possible: Callable[[Site, Statistics], bool] = lambda _site, _statistics: True


@dataclass
class Answers:
    """By site name: the checked reports, and why the other sites gave none.

    `changed_data` names those of the others whose data is not what the run began with.
    """

    query: Query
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

    def ask(self, query: Query, sites: Sequence[Site]) -> Answers:
        """Wait until enough of the sites are there, ask them, and warn of their notes."""
        needed = quorum(self.federation.settings, len(sites)) - len(self.closed)
        sites = [site for site in sites if site.name not in self.closed]
        self.federation.registry.await_sites([site.name for site in sites], needed)
        answers = self._exchange(query, sites)
        if notes := {name: "; ".join(r.notes) for name, r in answers.reports.items() if r.notes}:
            self.warn(by_cause(notes))
        return answers

    def require_quorum(self, answers: Answers) -> None:
        """Raise RunError if too few sites answered, and otherwise warn of those that failed."""
        counted, doing = len(answers.reports) + len(self.closed), answers.query.doing
        needed = quorum(self.federation.settings, counted + len(answers.failures))
        require_quorum(counted, needed, answers.failures, doing)
        if answers.failures:
            self.warn(f"Failed in {doing}: {by_cause(answers.failures)}")

    def _exchange(self, query: Query, sites: Sequence[Site]) -> Answers:
        federation, network = self.federation, self.federation.network
        models = models_record({"head": pack(network.head)} if query.with_model else {})
        frozen = FrozenInputs({"encoder": pack(network.backbone)} if query.with_model else {})

        def message(site: Site) -> tuple[str, Message]:
            options = query.options(site) if query.options else None
            content = order_content(federation.order(query.task, site, options=options), models)
            return site.name, Message(content, federation.registry.node_of(site.name), "query")

        answers = Answers(query)
        replies = self.exchange.replies(map(message, sites), frozen, query.timeout)
        for site, reply in zip(sites, replies, strict=True):
            # A site's count is known for good only once it has prepared its data.
            images = site.trainable if site.data_digest else None
            try:
                expected = Expected(images, statistics=query.statistics)
                report = checked_report(reply, expected)
                if not query.is_possible(site, report.statistics):
                    raise RefusedReply("its counts cannot be right; check its installation")
                answers.reports[site.name] = report
            except RefusedReply as refusal:
                answers.failures[site.name] = str(refusal)
                if refusal.code == DATA_CHANGED:
                    answers.changed_data.append(site.name)
        return answers
