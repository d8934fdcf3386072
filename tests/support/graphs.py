"""What a CUDA graph does, on a CPU: repeat one call's operations, with none of its Python."""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fedltf_core.training import graphs as capture


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
        ):
            raise RuntimeError("this would wait for a GPU")
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result


class CpuGraphs:
    """Stands in for CudaGraphs. A replay reads the very tensors and numbers that were recorded."""

    capture_stream = nullcontext

    def __init__(self):
        self.device, self.recorded, self.replayed = torch.device("cpu"), 0, 0

    @contextmanager
    def refusing_waits(self):
        with Recording():
            yield

    def record(self, step):
        with Recording() as recording:
            result = step()
        self.recorded += 1

        @torch.no_grad()
        def replay():
            self.replayed += 1
            made = {}

            def latest(tensor):
                return made.get(id(tensor), tensor)

            for operation, *given, before in recording.operations:
                args, kwargs = tree_map_only(torch.Tensor, latest, given)
                now = tree_leaves(operation(*args, **kwargs))
                made |= {id(old): new for old, new in zip(tree_leaves(before), now, strict=True)}
            return result.copy_(made[id(result)])

        return replay


def graphs_on_the_cpu(monkeypatch):
    graphs = CpuGraphs()
    monkeypatch.setattr(capture, "graphs_on", lambda _: graphs)
    return graphs
