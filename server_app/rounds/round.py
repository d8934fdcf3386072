"""What a strategy declares for each round, and how that round went."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import nn

from fedltf_core.probe.fit import SiteEffect
from fedltf_core.wire.options import AnyOptions
from fedltf_core.wire.protocol import Models, Shapes, Statistics
from server_app.transport.queries import TaskResults
from server_app.transport.site_registry import Participant

INFERENCE_COST = 0.3  # Of a pass without gradients, in supervised epochs.


@dataclass(frozen=True)
class Outputs:
    """What a reply must hold, and how much of it the server needs to see.

    A statistic that is both added up and read by site is named in both.

    Attributes:
        summed: The statistics of which only a weighted sum over the sites is used.
        per_site: The statistics that the strategy reads site by site, in `Outcome.by_site`.
        models: Whether the models that were sent come back, and if so how they are used.
    """

    summed: Shapes = field(default_factory=dict)
    per_site: Shapes = field(default_factory=dict)
    models: Literal["none", "summed", "per_site"] = "none"

    @property
    def statistics(self) -> Shapes:
        return {**self.summed, **self.per_site}


@dataclass
class Outcome:
    """How a round went.

    Attributes:
        counted: The sites whose replies were accepted.
        left_out: Why each of the others was not.
        statistics: The summed outputs, as the round's reducer left them.
        by_site: The per-site outputs.
        judged_noisy: By site, if the method has just decided which sites are noisy.
        site_effect: What the probe found of the sites, and its mean recall over their classes.
        as_new_site: By site, its agreement with a probe that never saw it.
    """

    counted: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    by_site: dict[str, Statistics] = field(default_factory=dict)
    judged_noisy: dict[str, bool] = field(default_factory=dict)
    site_effect: tuple[SiteEffect, float] | None = None
    as_new_site: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    images_asked: int = 0
    images_counted: int = 0

    @property
    def metrics(self) -> dict[str, float]:
        """The statistics that are single numbers. They go into metrics.jsonl."""
        return {name: float(value) for name, value in self.statistics.items() if value.ndim == 0}


class Reducer(Protocol):
    """Combines a round's accepted reports as they come, into new models and summed statistics."""

    def __call__(self, step: "Round", results: TaskResults) -> tuple[Models, Statistics]: ...


@dataclass(frozen=True, kw_only=True)
class Round:
    """One step in the plan of a phase, after which a run can be resumed.

    Attributes:
        number: Counts from 1. A step before the first round has 0.
        task: Its name in client_app.tasks.TASKS.
        title: What progress lines and errors call it.
        models: The modules that are sent. If they come back, they take the reducer's result.
        work: The cost, in supervised epochs; it only serves the estimate of time left.
        reducer: Combines the reports. Without one, their statistics are added up.
        options: Gives what the order says to one site alone.
        conclude: Acts on the outcome once the replies are reduced, and may add warnings to it.
        trains: Whether it is one of the phase's `rounds`, with a line in metrics.jsonl.
        changes_state: Sites keep a new state, although the round does not train.
        place_in_schedule: The round whose learning rate applies, if that is not `number`.
    """

    number: int
    task: str
    title: str
    models: Mapping[str, nn.Module]
    outputs: Outputs
    work: float
    reducer: Reducer | None = None
    options: Callable[[Participant], AnyOptions] | None = None
    conclude: Callable[["Round", Outcome], None] | None = None
    trains: bool = True
    changes_state: bool = False
    place_in_schedule: int | None = None

    @property
    def read_only(self) -> bool:
        """The sites only look at the models, and send none back."""
        return self.outputs.models == "none"
