"""All that capturing a step asks of CUDA."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

Step = Callable[[], Tensor]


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
