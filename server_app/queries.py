"""Ask sites to do a task outside any phase."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Message
from flwr.serverapp import Grid
from pydantic import JsonValue

from fedltf_core.protocol import Order, Report, models_record, order_content
from fedltf_core.weights import pack
from server_app.checks import Expected, RefusedReply, checked_report
from server_app.exchange import Exchange, FrozenInputs
from server_app.roster import Site
from server_app.strategies.base import Federation


@dataclass
class Answers:
    """By site name: the checked reports, and why the other sites gave none."""

    reports: dict[str, Report] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Query:
    """`with_model` sends the last layer, and names the backbone as the frozen `encoder`."""

    task: str
    with_model: bool = False
    statistics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    options: Mapping[str, JsonValue] = field(default_factory=dict)


def ask(
    query: Query, sites: Iterable[Site], federation: Federation, grid: Grid, spool: Path
) -> Answers:
    network, sites = federation.network, list(sites)
    models = models_record({"head": pack(network.head)} if query.with_model else {})
    frozen = FrozenInputs({"encoder": pack(network.backbone)} if query.with_model else {})

    def message(site: Site) -> Message:
        order = Order(
            task=query.task,
            site=site.name,
            settings=federation.settings,
            model=federation.model,
            options=dict(query.options),
        )
        return Message(order_content(order, models), site.node_id, "query")

    answers = Answers()
    replies = Exchange(grid, spool, frozen).replies(map(message, sites))
    for site, reply in zip(sites, replies, strict=True):
        try:
            expected = Expected(site.trainable, statistics=query.statistics)
            answers.reports[site.name] = checked_report(reply, expected)
        except RefusedReply as refusal:
            answers.failures[site.name] = str(refusal)
    return answers
