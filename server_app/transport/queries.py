"""Ask sites to do a task outside any phase."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import Message
from pydantic import JsonValue

from fedltf_core.wire.protocol import Report, models_record, order_content
from fedltf_core.wire.weights import pack
from server_app.transport.exchange import Exchange, FrozenInputs
from server_app.transport.federation import Federation
from server_app.transport.reply_checks import Expected, RefusedReply, checked_report
from server_app.transport.site_registry import Site


@dataclass
class Answers:
    """By site name: the checked reports, and why the other sites gave none."""

    reports: dict[str, Report] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Query:
    """`with_model` sends the last layer, and names the backbone as the frozen `encoder`."""

    task: str
    timeout: float | None
    with_model: bool = False
    statistics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    options: Mapping[str, JsonValue] = field(default_factory=dict)


def ask(query: Query, sites: Sequence[Site], federation: Federation, exchange: Exchange) -> Answers:
    network, registry = federation.network, federation.registry
    models = models_record({"head": pack(network.head)} if query.with_model else {})
    frozen = FrozenInputs({"encoder": pack(network.backbone)} if query.with_model else {})

    def message(site: Site) -> tuple[str, Message]:
        order = federation.order(query.task, site, options=dict(query.options))
        return site.name, Message(
            order_content(order, models), registry.node_of(site.name), "query"
        )

    answers = Answers()
    replies = exchange.replies(map(message, sites), frozen, query.timeout)
    for site, reply in zip(sites, replies, strict=True):
        try:
            # A site's count is known for good only once it has prepared its data.
            expected = Expected(
                site.trainable if site.data_digest else None, statistics=query.statistics
            )
            answers.reports[site.name] = checked_report(reply, expected)
        except RefusedReply as refusal:
            answers.failures[site.name] = str(refusal)
    return answers
