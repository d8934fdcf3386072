"""The keys `execution.*`: how a GPU is kept busy. They change a run's speed, not its method."""

from typing import Annotated, Literal

from pydantic import Field

from fedltf_core.settings.blocks import Block

_STREAMS = 32  # PyTorch has no more for one GPU, and hands them out in turn.


class ExecutionSettings(Block):
    """How a GPU is kept busy. These keys change a run's speed, not its method.

    Attributes:
        graphs: Replay the training step as a CUDA graph. `auto` checks it first, and falls back.
        lanes: How many simulated sites train at once.
    """

    graphs: bool | Literal["auto"] = False
    lanes: Annotated[int, Field(ge=1, le=_STREAMS)] = 1

    def warnings_on(self, device_type: str) -> list[str]:
        """Say which of the keys are on, and gain nothing on this kind of device."""
        on = {"graphs": self.graphs, "lanes": self.lanes > 1}
        return [
            f"execution.{key} gains nothing without a CUDA GPU, and this run is on {device_type}."
            for key, is_on in on.items()
            if is_on and device_type != "cuda"
        ]
