"""Ask every site, and take the sum. Callers do not know whether that is clear or secure."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message

from fedltf_core.errors import DivergedError, RunError
from fedltf_core.names import format_names
from fedltf_core.wire.protocol import Models, Statistics, TaskResult, models_record, order_content
from fedltf_core.wire.weights import Bf16DeltaCodec
from server_app.transport.exchange import Exchange
from server_app.transport.query import Answers, Federation, Query
from server_app.transport.reply_checks import (
    NOT_FINITE,
    Expected,
    RefusedReply,
    by_cause,
    checked_result,
    quorum,
    require_quorum,
)
from server_app.transport.secure_sums import SecureSums, TooFewContributorsError
from server_app.transport.site_registry import Participant

TaskResults = Iterable[tuple[Participant, TaskResult]]

_MINIMUM_CHANGED = "when the run began. Put its min-images back as it was, or start a new run."


def summed(results: TaskResults) -> tuple[Models, Statistics]:
    totals: Statistics = {}
    for _, result in results:
        for name, values in result.statistics.items():
            totals[name] = totals.get(name, 0) + values
    return {}, totals


@dataclass(frozen=True)
class Queries:
    """The server's way to ask the sites, in the clear or by a secure sum.

    `closed` lists the sites that have taken the final model: they count, and are not asked.
    """

    federation: Federation
    exchange: Exchange
    closed: list[str]
    warn: Callable[[str], None]
    sums: SecureSums | None = None

    def add_up(
        self,
        query: Query,
        sites: Sequence[Participant],
        *,
        needed: int | None = None,
        reduce: Callable[[TaskResults], tuple[Models, Statistics]] = summed,
    ) -> Answers:
        """Ask every site, and return the total. Raise RunError if too few of them count.

        Args:
            needed: How many must count. Without it that is the usual quorum, and failures are
                warned of.
            reduce: Takes the checked results as they come, or a secure sum as the only one.
        """
        answers = Answers(query)

        def results() -> Iterator[tuple[Participant, TaskResult]]:
            if self.sums:
                yield from self._secure_total(answers, sites, self.sums)
                return
            yield from self._results(answers, sites, needed)
            self.require_quorum(answers, needed)  # Here, so that nothing is drawn from too few.

        answers.models, answers.statistics = reduce(results())
        return answers

    def ask(
        self, query: Query, sites: Sequence[Participant]
    ) -> tuple[dict[str, TaskResult], Answers]:
        """Return each site's own result, for a task that has no total. No quorum is required."""
        answers = Answers(query)
        return {site.name: result for site, result in self._results(answers, sites)}, answers

    def require_quorum(self, answers: Answers, needed: int | None = None) -> None:
        """Raise RunError if too few sites answered. `needed` is that of `add_up`."""
        failures, doing = answers.failures, answers.query.doing
        counted = len(answers.counted) + len(self.closed)
        if self.sums and failures:
            raise RunError(
                f"Secure sums need every site, and some failed in {doing}. {by_cause(failures)}"
            )
        if needed is None:
            if failures:
                usual = quorum(self.federation.settings, counted + len(failures))
                require_quorum(counted, usual, failures, doing)
                self.warn(f"Failed in {doing}: {by_cause(failures)}")
        elif counted < needed and failures and failures == answers.failed_with(NOT_FINITE):
            who = "Too many sites" if counted else "Every site"
            raise DivergedError(f"{who} failed in {doing}. {by_cause(failures)}")
        else:
            require_quorum(counted, needed, failures, doing)

    def _secure_total(
        self, answers: Answers, sites: Sequence[Participant], sums: SecureSums
    ) -> TaskResults:
        """All the run's sites are asked. Those that are not among `sites` add zeros."""
        query, names = answers.query, [site.name for site in sites]
        if query.phase and not sites:
            return []
        try:
            total = sums.add_up(query, sites)
        except TooFewContributorsError as error:
            if query.phase:
                raise
            self.warn(f"{error} So that total is left out; each site's report has its own scores.")
            return []
        if query.phase and (extra := [name for name in total.contributors if name not in names]):
            raise RunError(
                f"{format_names(extra)} added to {query.doing}, and had too few images for it "
                + _MINIMUM_CHANGED
            )
        if query.averaged and (absent := [x for x in names if x not in total.contributors]):
            raise RunError(
                f"{format_names(absent)} added nothing to {query.doing}, and had enough images "
                f"for it {_MINIMUM_CHANGED}"
            )
        if not query.is_possible(self.federation.sites, total.statistics):
            raise RunError(
                f"Some site failed in {query.doing}: the total of the counts cannot be right. "
                "Check the sites' installations."
            )
        self._warn_of(total.notes)
        answers.counted = names if query.phase else total.contributors
        result = TaskResult(query.images(*sites), total.models, total.statistics)
        return [((sites or self.federation.sites)[0], result)]

    def _results(
        self, answers: Answers, sites: Sequence[Participant], needed: int | None = None
    ) -> Iterator[tuple[Participant, TaskResult]]:
        """Wait until enough sites are there, and yield their checked results one at a time."""
        federation, query, notes = self.federation, answers.query, {}
        if needed is None:
            needed = quorum(federation.settings, len(sites)) - len(self.closed)
        sites = [site for site in sites if site.name not in self.closed]
        federation.registry.await_sites([site.name for site in sites], needed)
        models = models_record(query.models)
        returned = {key: (tuple(x.shape), x.dtype) for key, x in models.items() if query.returned}
        encoded = query.returned if federation.settings.federation.half_precision else {}
        codecs = {name: Bf16DeltaCodec.of(module) for name, module in encoded.items()}

        def message(site: Participant) -> tuple[str, Message]:
            content = order_content(query.order(federation, site, site), models)
            content = self.sums.with_set(content) if self.sums else content
            return site.name, query.message(content, federation.registry.node_of(site.name))

        replies = self.exchange.replies(map(message, sites), query.frozen, query.timeout)
        for site, reply in zip(sites, replies, strict=True):
            query.on_reply()
            # A site's count is known for good only once it has prepared its data.
            images = query.images(site) if query.phase or site.data_digest else None
            try:
                result = checked_result(reply, Expected(images, returned, query.statistics, codecs))
                if not query.is_possible([site], result.statistics):
                    raise RefusedReply("its counts cannot be right; check its installation")
            except RefusedReply as refusal:
                answers.failures[site.name], answers.codes[site.name] = str(refusal), refusal.code
                continue
            answers.counted.append(site.name)
            answers.by_site[site.name] = {name: result.statistics[name] for name in query.by_site}
            notes[site.name] = result.notes
            yield site, result
        self._warn_of(notes)

    def _warn_of(self, notes: Mapping[str, list[str]]) -> None:
        if said := {name: "; ".join(each) for name, each in notes.items() if each}:
            self.warn(by_cause(said))
