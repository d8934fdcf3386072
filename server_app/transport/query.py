"""The federation that a run's phases share, what the server asks of its sites, and the answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flwr.app import Message, RecordDict
from torch import nn

from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import AnyOptions, MinimumMet, Models, Order, Shapes, Statistics
from server_app.transport.exchange import FrozenInputs
from server_app.transport.site_registry import Participant, SiteRegistry


@dataclass
class Federation:
    """What the phases of a run share. Each phase takes `network` as the one before left it."""

    settings: Settings
    model: ModelSpec
    network: Network
    sites: list[Participant]
    registry: SiteRegistry
    run_id: str
    sites_are_dealt: bool = False  # From one pool of images, by a simulation.
    minimum_met: MinimumMet | None = None

    @property
    def folder(self) -> Path:
        return self.settings.output_dir

    def set_thresholds(self, thresholds: tuple[float, ...]) -> None:
        self.model = replace(self.model, thresholds=thresholds)
        self.network.target = self.model.target

    def order(self, task: str, site: Participant, **details: Any) -> Order:
        """Address a task to a site. `details` are further fields of the Order."""
        return Order(
            task=task,
            site=site.name,
            settings=self.settings,
            model=self.model,
            run_id=self.run_id,
            code=code_fingerprint(),
            data_digest=site.data_digest,
            minimum_met=self.minimum_met,
            **details,
        )


@dataclass(frozen=True)
class Query:
    """One task for the sites: a round of training, a step of the probe, or a count.

    Attributes:
        doing: What errors call it, as in "failed in ...".
        timeout: In seconds.
        statistics: What each reply must hold.
        by_site: Those of them that are also kept for each site, unless a secure sum hides them.
        phase, round: What it is part of, if anything.
        labelled_only: Whether a site counts only its images that have a label.
        models, frozen: What every site is sent.
        returned: The modules whose weights are in `models`, and come back changed.
        averaged: Whether a site's part counts by its share of the images.
        options: Gives what the order says to one site alone.
        details: Gives further fields of that site's Order.
        is_possible: Says whether these sites' summed statistics could be true.
        on_reply: Is called for each reply, to show the progress.
    """

    task: str
    doing: str
    timeout: float | None
    statistics: Shapes
    by_site: Collection[str] = ()
    phase: str = ""
    round: int = 0
    labelled_only: bool = False
    models: Models = field(default_factory=dict)
    frozen: FrozenInputs = field(default_factory=lambda: FrozenInputs({}))
    returned: Mapping[str, nn.Module] = field(default_factory=dict)
    averaged: bool = False
    options: Callable[[Participant], AnyOptions] | None = None
    details: Callable[[Participant], Mapping[str, Any]] = lambda _: {}
    is_possible: Callable[[Sequence[Participant], Statistics], bool] = lambda _sites, _statistics: (
        True
    )
    on_reply: Callable[[], None] = lambda: None

    def order(self, federation: Federation, site: Participant, options_of: Participant) -> Order:
        return federation.order(
            self.task,
            site,
            phase=self.phase,
            round=self.round,
            labelled_only=self.labelled_only,
            options=self.options(options_of) if self.options else None,
            **self.details(site),
        )

    def message(self, content: RecordDict, node: int) -> Message:
        if not self.phase:
            return Message(content, node, "query")
        return Message(content, node, "train", group_id=f"{self.phase}-{self.round}")

    def images(self, *sites: Participant) -> int:
        return sum(site.images(labelled_only=self.labelled_only) for site in sites)


@dataclass
class Answers:
    """What came of a query. Sites are known by name.

    Attributes:
        models, statistics: The total over the `counted` sites; empty if there is none.
        by_site: The statistics that the query keeps for each site.
        failures: Why the other sites did not count.
        codes: The error codes of those failures that have one.
    """

    query: Query
    models: Models = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    counted: list[str] = field(default_factory=list)
    by_site: dict[str, Statistics] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    codes: dict[str, int | None] = field(default_factory=dict)

    def failed_with(self, code: int) -> dict[str, str]:
        return {name: cause for name, cause in self.failures.items() if self.codes[name] == code}
