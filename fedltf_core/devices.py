"""Choose a device that works. PyTorch also lists GPUs that its build or the driver cannot use."""

import re
from functools import cache

import torch
from torch.nn.functional import conv2d

from fedltf_core.errors import SettingsError

# PyTorch has a class only for what its CUDA allocator raises.
_OUT_OF_MEMORY = re.compile(
    r"(MPS backend|CUDA error:) out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|^Invalid buffer size"
)
_CUDA_FAULT = re.compile(r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS_")


def choose_device(setting: str) -> tuple[torch.device, str]:
    """Resolve the `device` setting. Also return why `auto` passed over a GPU, or else ""."""
    present = _present_devices()
    if setting == "auto":
        chosen = next(name for name in present if name != "cuda:0" and not _fault(name))
        if chosen == present[0]:
            return torch.device(chosen), ""
        return torch.device(chosen), f"device=auto takes {chosen}, as {_fault(present[0])}"
    if setting not in present:
        raise SettingsError(
            f"device={setting} is not there: PyTorch finds only {', '.join(present)}. "
            "Use device=auto, or install the PyTorch build and the driver for that device."
        )
    if fault := _fault(setting):
        raise SettingsError(f"device={fault}, or use device=cpu.")
    return torch.device(setting), ""


def forget_device_faults() -> None:
    """Call it as a run begins. Within a run, a device's test holds, so that its results repeat."""
    _fault.cache_clear()


def is_cuda_fault(error: BaseException) -> bool:
    """Say whether the error may have left CUDA unusable for the rest of this process."""
    is_cudas = isinstance(error, RuntimeError) and bool(_CUDA_FAULT.search(str(error)))
    return is_cudas and not isinstance(error, torch.OutOfMemoryError)


def is_out_of_gpu_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def _present_devices() -> list[str]:
    """List the devices, fastest first."""
    # With too old a driver, CUDA is not "available", but its GPUs are counted.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    cuda = ["cuda", *gpus] if gpus or torch.cuda.is_available() else []
    return [*cuda, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


@cache
def _fault(device: str) -> str:
    """Say why a device cannot compute, and what to do; "" if it can."""
    if device == "cpu":
        return ""
    try:
        _try_kernels(device)
    except Exception as error:  # Its class depends on the library that fails.
        # A site passes this on, so it ends before any path.
        cause = re.split(r"\. |\n|\S*[/\\]", str(error).strip())[0].rstrip(" .")
        remedy = (
            "Stop other programs that use that GPU"
            if is_out_of_gpu_memory(error) or "busy" in cause
            else f"Install a PyTorch build that suits that GPU and its driver ({torch.__version__} "
            "is installed)"
        )
        return f"{device} fails a small test ({cause or type(error).__name__:.160}). {remedy}"
    return ""


def _try_kernels(device: str) -> None:
    """Use PyTorch's own kernels, cuDNN and cuBLAS, each of which drops old GPUs in its own time."""
    ones = torch.ones(2, 2, 4, 4, device=device)
    sums = conv2d(ones, ones).flatten(1)
    if (sums @ sums).sum().item() != 8 * 32**2:  # Reading it waits for any error.
        raise RuntimeError("its result is wrong")
