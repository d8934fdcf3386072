"""One round on the server: what it declares, which replies count, and how they are reduced."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol

from pydantic import BaseModel, JsonValue
from torch import nn

from fedltf_core.probe.fit import SiteEffect
from fedltf_core.settings.groups import AggregatorSettings
from fedltf_core.wire.protocol import (
    KEPT_ROUNDS,
    AnyOptions,
    Models,
    Shapes,
    Statistics,
    TaskResult,
)
from fedltf_core.wire.weights import pack, parameter_masks, unpack
from server_app.aggregators import AGGREGATORS, AggregationContext, Aggregator, WeightedMean
from server_app.transport.exchange import SPOOL_PREFIX
from server_app.transport.queries import TaskResults
from server_app.transport.site_registry import Participant

INFERENCE_COST = 0.3  # Of a pass without gradients, in supervised epochs.
_MODEL, _AGGREGATOR = "model-", "aggregator-"  # How a checkpoint's arrays are keyed.
_NEED_ONLY_THE_SUM = ("mean", "momentum", "adam")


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
    """Combines a round's accepted results as they come, into new models and summed statistics."""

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
        reducer: Combines the results. Without one, their statistics are added up.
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


class Handover(BaseModel):
    """A phase's `values`, and for each site the phase and round of its latest state."""

    state: dict[str, JsonValue] = {}
    site_states: dict[str, tuple[str, int]] = {}


class PhaseState:
    """All that one phase needs to go on, apart from the network.

    Attributes:
        values: Whatever the strategy wants to keep, as JSON.
        site_rounds: By site, its latest rounds that counted and left it a state.
        inherited: By site, the phase and round of its last state before this phase.
        aggregator_memory: By model, a server optimiser's moments.
    """

    def __init__(self, phase: str) -> None:
        self._phase = phase
        self.values: dict[str, Any] = {}
        self.site_rounds: dict[str, list[int]] = {}
        self.inherited: dict[str, tuple[str, int]] = {}
        self.aggregator_memory: Models = {}

    def add_round(self, number: int, sites: Iterable[str]) -> None:
        """Note that these sites now go on from the state that this round left them."""
        for site in sites:
            self.site_rounds[site] = [*self.site_rounds.get(site, []), number][-KEPT_ROUNDS:]

    def take_over(self, handed: Handover) -> None:
        """Start from what the phase before handed over."""
        self.values, self.inherited = copy.deepcopy(handed.state), handed.site_states

    def handover(self) -> Handover:
        """Return what a following phase needs to continue this one."""
        latest = {site: (self._phase, rounds[-1]) for site, rounds in self.site_rounds.items()}
        return Handover(state=self.values, site_states=self.inherited | latest)

    def snapshot(self, modules: Mapping[str, nn.Module]) -> tuple[dict[str, Any], Models]:
        """Return the JSON and the arrays for a checkpoint, with those of the phase's `modules`."""
        arrays = {_MODEL + name: pack(module) for name, module in modules.items()}
        arrays |= {_AGGREGATOR + name: kept for name, kept in self.aggregator_memory.items()}
        return {"own": self.values, "counted": self.site_rounds}, arrays

    def restore(
        self, saved: Mapping[str, Any], arrays: Models, modules: Mapping[str, nn.Module]
    ) -> None:
        """Undo `snapshot`."""
        self.values, self.site_rounds = saved["own"], saved["counted"]
        for name, module in modules.items():
            unpack(arrays[_MODEL + name], module)
        self.aggregator_memory = {
            name.removeprefix(_AGGREGATOR): kept
            for name, kept in arrays.items()
            if name.startswith(_AGGREGATOR)
        }


@dataclass(frozen=True)
class Average:
    """Gives the models to the phase's aggregator, and averages the statistics by images.

    Attributes:
        state: Keeps a server optimiser's moments from round to round.
        folder: Where an aggregator may put replies that it needs all at once.
        weight: How much a site's models count.
    """

    aggregator: AggregatorSettings
    state: PhaseState
    folder: Path
    weight: Callable[[Participant, TaskResult], float] = lambda _, result: result.images

    def __call__(self, step: Round, results: TaskResults) -> tuple[Models, Statistics]:
        with self.scratch() as scratch:
            returned = () if step.read_only else step.models
            models = {name: self._aggregator(step, name, Path(scratch)) for name in returned}
            statistics = WeightedMean()
            for site, result in results:
                for name, weights in result.models.items():
                    models[name].add(weights, self.weight(site, result))
                statistics.add(
                    {k: result.statistics[k] for k in step.outputs.summed}, result.images
                )
            return {name: model.result() for name, model in models.items()}, statistics.result()

    @property
    def use_of_models(self) -> Literal["summed", "per_site"]:
        """Only the mean and the server optimisers are known to need no more than the sum."""
        return "summed" if self.aggregator.type in _NEED_ONLY_THE_SUM else "per_site"

    def scratch(self) -> TemporaryDirectory[str]:
        """Make a folder for one round. A resume removes any that a killed run left."""
        return TemporaryDirectory(prefix=SPOOL_PREFIX, dir=self.folder)

    def _aggregator(self, step: Round, model: str, scratch: Path) -> Aggregator:
        if self.aggregator.type == "mean":  # It needs no copy of the model.
            return WeightedMean()
        module, memory = step.models[model], self.state.aggregator_memory.setdefault(model, {})
        (scratch / model).mkdir()
        previous, masks = pack(module), parameter_masks(module)
        return AGGREGATORS[self.aggregator.type](
            AggregationContext(
                self.aggregator, previous, masks, step.trains, memory, scratch / model
            )
        )
