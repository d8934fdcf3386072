"""What stays on the device from one simulated site to the next, until the phase or the run ends."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fedltf_core.training.lanes import lane_number
from fedltf_core.training.loop import TrainingStep
from fedltf_core.wire.protocol import Order
from fedltf_core.wire.weights import Weights


class KeptBuffers:
    """Holds a training step for each lane, and one round's global weights."""

    def __init__(self) -> None:
        self._phase: Hashable = None
        self._round: Hashable = None
        self._steps: dict[int, tuple[Hashable, TrainingStep]] = {}
        self._uploaded: dict[str, dict[str, Tensor]] = {}

    def serve(self, order: Order) -> None:
        """Free whatever this order cannot use."""
        if self._phase != (phase := (order.run_id, order.phase)):
            self.free()
        if self._round != (this_round := (order.task, order.round)):
            self._uploaded.clear()
        self._phase, self._round = phase, this_round

    def free(self) -> None:
        self._steps.clear()
        self._uploaded.clear()

    def drop_step(self) -> None:
        """Free the caller's step. Other lanes may be in the middle of theirs."""
        self._steps.pop(lane_number(), None)

    def step(self, key: Hashable, build: Callable[[], TrainingStep]) -> TrainingStep:
        """Return the kept step if it was built for this key, and otherwise replace it."""
        lane = lane_number()
        if lane not in self._steps or self._steps[lane][0] != key:
            self.drop_step()  # First, so that the device never holds both.
            self._steps[lane] = key, build()
        return self._steps[lane][1]

    def uploaded(self, name: str, weights: Weights, device: torch.device) -> dict[str, Tensor]:
        """Return the round's weights on the device. All of a round's sites are sent the same."""
        if name not in self._uploaded:  # The copy blocks, so any lane's stream may then read it.
            self._uploaded[name] = {d: torch.from_numpy(a).to(device) for d, a in weights.items()}
        return self._uploaded[name]
