"""What a phase keeps between its rounds, through a resume, and for the phase after it."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, JsonValue
from torch import nn

from fedltf_core.wire.protocol import KEPT_ROUNDS, Models
from fedltf_core.wire.weights import pack, unpack

_MODEL, _AGGREGATOR = "model-", "aggregator-"  # How a checkpoint's arrays are keyed.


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
