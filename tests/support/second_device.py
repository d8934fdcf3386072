"""A make-believe GPU. It computes on the CPU, and refuses to mix devices as CUDA does.

It registers a backend for good, so it needs a process of its own.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from fedltf_core import hardware


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """The CPU's generator serves, and is restored by itself."""


backend_registration._setup_privateuseone_for_python_backend("gpu", _Backend())
torch.autograd.set_multithreading_enabled(False)

GPU, aten = torch.device("gpu", 0), torch.ops.aten
_TAKE_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    operations = 0

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=GPU, **layout
        )
        made.on_cpu = values
        return made

    def tolist(self):
        return self.on_cpu.tolist()

    def data_ptr(self):
        return self.on_cpu.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("NumPy cannot read a tensor on the GPU")
        return self.on_cpu.numpy()

    def __deepcopy__(self, memo):
        copied = memo[id(self)] = GpuTensor(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        copied._is_param = getattr(self, "_is_param", False)
        return copied

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _computed(operation, args, kwargs or {})


def _refuse_mixing(operation, args, tensors):
    if operation.overloadpacket in _TAKE_CPU_INDICES:
        tensors = [args[0], *args[2:3]]
    on_cpu = [each for each in tensors if not isinstance(each, GpuTensor)]
    writes_to_cpu = operation._schema.is_mutable and any(each is args[0] for each in on_cpu)
    if operation is not aten.copy_.default and (writes_to_cpu or any(x.ndim for x in on_cpu)):
        raise RuntimeError(f"{operation} mixes the CPU and the GPU")


def _computed(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    from_gpu = any(isinstance(each, GpuTensor) for each in tensors)
    to_gpu = kwargs["device"].type == GPU.type if kwargs.get("device") else from_gpu
    if not (from_gpu or to_gpu):
        return operation(*args, **kwargs)
    GpuTensor.operations += 1
    if from_gpu:
        _refuse_mixing(operation, args, tensors)
    if to_gpu and kwargs.get("generator"):
        raise RuntimeError(f"{operation} draws on the GPU from the CPU's generator")
    if operation is aten.convolution_overrideable.default:
        operation = aten.convolution.default
    plain, named = tree_map_only(GpuTensor, lambda each: each.on_cpu, (args, kwargs))
    result = operation(*plain, **named | ({"device": "cpu"} if kwargs.get("device") else {}))
    is_view = torch.Tag.inplace_view in operation.tags
    if "out" in kwargs:
        return kwargs["out"]
    if operation._schema.is_mutable and result is plain[0] and not is_view:
        return args[0]
    result = tree_map_only(torch.Tensor, GpuTensor, result) if to_gpu else result
    return return_and_correct_aliasing(operation, args, kwargs, result) if is_view else result


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _computed(operation, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These fill their tensor's memory themselves, so it is made on the CPU and then moved."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], GpuTensor):
            return torch.tensor(args[1], dtype=args[0].dtype).to(GPU)
        is_there = kwargs.get("device") and torch.device(kwargs["device"]).type == GPU.type
        if function in (torch.tensor, torch.as_tensor) and is_there:
            return function(*args, **kwargs | {"device": None}).to(GPU)
        return function(*args, **kwargs)


@contextmanager
def second_device():
    """Have every `device` setting but cpu take it."""

    def choose(setting):
        return torch.device("cpu") if setting == "cpu" else GPU, ""

    with patch.object(hardware, "choose_device", choose), _Constructors(), _Operations():
        yield
