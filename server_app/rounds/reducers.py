"""The usual way to combine a round's reports. It holds one report in memory at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from fedltf_core.settings.groups import AggregatorSettings
from fedltf_core.wire.protocol import Models, Statistics, TaskResult
from fedltf_core.wire.weights import pack, parameter_masks
from server_app.aggregators import AGGREGATORS
from server_app.aggregators.base import AggregationContext, Aggregator, WeightedMean
from server_app.rounds.round import Round
from server_app.rounds.state import PhaseState
from server_app.transport.exchange import SPOOL_PREFIX
from server_app.transport.queries import TaskResults
from server_app.transport.site_registry import Participant

_NEED_ONLY_THE_SUM = ("mean", "momentum", "adam")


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
