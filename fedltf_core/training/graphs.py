"""Replay a training step as a CUDA graph. It is an option, and the loop works without it."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from fedltf_core.errors import SettingsError
from fedltf_core.training.learner import Batch, Learner

Step = Callable[[], Tensor]
_TRIAL_STEPS = 3
# A GPU's sums vary from run to run, so a graph may differ by some times what two plain trials do.
_TIMES_THE_NOISE, _TOLERANCE = 4, 0.01


class CudaGraphs:
    """Records steps on one GPU.

    Graphs that were recorded on one stream share cuBLAS's workspace, and one that is destroyed may
    free it. So each lane records on its own stream, and keeps one graph at a time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def capture_stream(self) -> Iterator[None]:
        """Leave the default stream, which cannot be captured. Warm up and record inside."""
        stream = torch.cuda.current_stream(self.device)
        if stream == torch.cuda.default_stream(self.device):
            stream = _side_stream(stream.device)
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)

    @contextmanager
    def refusing_waits(self) -> Iterator[None]:
        """Raise a RuntimeError where the CPU would wait for the GPU."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def record(self, step: Step) -> Step:
        """Return a function that replays the step's kernels. Its result is always one tensor.

        Autocast's cache of weights does no harm: `Hardware.forward` empties it after each pass.
        """
        gc.collect()  # An earlier graph must go before this one is made.
        stream, graph = torch.cuda.current_stream(self.device), torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[stream.device.index]
        spare = generator.clone_state()
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = step()
        except BaseException:
            # A failed capture can leave the generator's state unfit for plain steps.
            generator.graphsafe_set_state(spare)
            raise

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def graphs_on(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs(device) if device.type == "cuda" else None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replayer:
    """Records a step as a graph, and again when its buffers move. `auto` may give up on that."""

    def __init__(self, device: torch.device, graphs: bool | Literal["auto"]) -> None:
        self.replay: Step | None = None
        self._graphs, self._may_fall_back = graphs_on(device) if graphs else None, graphs == "auto"
        self._reads: Hashable = None

    def record(
        self, step: Step, batch: Batch, learner: Learner, reset_optimiser: Callable[[], None]
    ) -> list[str]:
        """Set `replay`, unless it reads these very buffers. Return why it gave up, if it did."""
        if not self._graphs:
            return []
        reads = tuple((n, each.data_ptr(), each.shape, each.dtype) for n, each in batch.items())
        if reads == self._reads:
            return []
        self.replay = self._reads = None
        try:
            self.replay = captured(
                step, learner, reset_optimiser, self._graphs, check=self._may_fall_back
            )
        except CaptureError as cause:
            if not self._may_fall_back:
                raise SettingsError(
                    f"the step cannot be a CUDA graph, as {cause}; set execution.graphs=auto"
                ) from cause
            return self._fall_back(str(cause))
        except torch.OutOfMemoryError:
            if not self._may_fall_back:
                raise
            return self._fall_back("the GPU has too little memory for one")
        self._reads = reads
        return []

    def _fall_back(self, cause: str) -> list[str]:
        self._graphs = None
        return [f"its step runs without a CUDA graph, as {cause}"]


class CaptureError(Exception):
    """The step cannot be a graph. The text says why, and names no file."""


def captured(
    step: Step,
    learner: Learner,
    reset_optimiser: Callable[[], None],
    graphs: CudaGraphs,
    *,
    check: bool,
) -> Step:
    """Return a function that replays the step. Call this before a round's first step.

    Args:
        check: Compare a few replays with as many plain steps.
    """
    with graphs.capture_stream():
        trials = _Trials(learner, reset_optimiser, graphs.device)
        first = trials.run(step)  # Libraries and the optimiser allocate what they will keep.
        # PyTorch may not recover from a failed capture, so the usual causes are looked for first.
        with _failing_as("it waits for the GPU"), graphs.refusing_waits():
            second = trials.run(step)
        with _failing_as("CUDA could not record it"), trials.undone():
            replay = graphs.record(step)
        if check and not all(map(_agree, first, second, trials.run(replay))):
            raise CaptureError("its replays differ from plain steps")
    return replay


class _Trials:
    """Runs a few steps, each time from the same weights and random state."""

    def __init__(
        self, learner: Learner, reset_optimiser: Callable[[], None], device: torch.device
    ) -> None:
        self._module, self._reset_optimiser, self._device = learner.module, reset_optimiser, device
        trained = [each.detach() for each in self._module.parameters() if each.requires_grad]
        others = [each.detach() for each in (*self._module.buffers(), *learner.other_state())]
        # Apart, so that a large change in one kind cannot hide a fault in another.
        kinds = (
            trained,
            [each for each in others if each.is_floating_point()],
            [each for each in others if not each.is_floating_point()],
        )
        self._kinds = [[(each, each.clone()) for each in kind] for kind in kinds if kind]

    def run(self, step: Step) -> list[Tensor]:
        """Return the steps' results, and how each kind of state changed. All are flat."""
        with self.undone():
            before = torch.get_rng_state()
            results = torch.cat([step().clone() for _ in range(_TRIAL_STEPS)])
            if not torch.equal(before, torch.get_rng_state()) and self._device.type != "cpu":
                raise CaptureError("it draws random numbers on the CPU")
            changes = [
                torch.cat([(now.float() - saved.float()).flatten() for now, saved in kind])
                for kind in self._kinds
            ]
        return [results, *changes]

    @contextmanager
    def undone(self) -> Iterator[None]:
        gpus = [] if self._device.type == "cpu" else [self._device]
        try:
            with torch.random.fork_rng(gpus, device_type=self._device.type):
                yield
        finally:
            for now, saved in (pair for kind in self._kinds for pair in kind):
                now.copy_(saved)
            self._module.zero_grad()
            self._reset_optimiser()


def _agree(first: Tensor, second: Tensor, replayed: Tensor) -> bool:
    allowed = _TIMES_THE_NOISE * (first - second).norm() + _TOLERANCE * second.norm()
    return bool((replayed - second).norm() <= allowed)


@contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(cause) from error
