"""What a strategy plans, how it went, and what is left for the next phase."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import BaseModel, JsonValue
from torch import nn

from fedltf_core.wire.protocol import Statistics

INFERENCE_COST = 0.3  # Of a pass without gradients, in supervised epochs.


@dataclass(frozen=True)
class Round:
    """One exchange with the sites.

    Attributes:
        number: Counts from 1.
        models: The modules that are sent, and that take the aggregate of the replies.
        statistics: The name and shape of every other array that a reply must hold.
        work: The cost, in supervised epochs; it only serves the estimate of time left.
        trains: Whether it is one of the phase's `rounds`, with a line in metrics.jsonl.
        query: The models are only shown to the sites, and do not come back.
        changes_state: Sites keep a new state, although the round does not train.
        place_in_schedule: The round whose learning rate applies, if that is not `number`.
    """

    number: int
    task: str
    models: Mapping[str, nn.Module]
    statistics: Mapping[str, tuple[int, ...]]
    work: float
    trains: bool = True
    query: bool = False
    changes_state: bool = False
    place_in_schedule: int | None = None


@dataclass
class Outcome:
    """How the latest round went. `left_out` gives the reason for each site that it names."""

    counted: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)
    by_site: dict[str, Statistics] = field(default_factory=dict)
    judged_noisy: dict[str, bool] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    images_asked: int = 0
    images_counted: int = 0

    @property
    def metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.statistics.items() if value.ndim == 0}


class Handover(BaseModel):
    """A strategy's `state`, and for each site the phase and round of its latest state."""

    state: dict[str, JsonValue] = {}
    site_states: dict[str, tuple[str, int]] = {}
