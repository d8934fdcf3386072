"""GPUs that are listed, and the errors that real ones raise."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fedltf_core import hardware

NO_KERNEL = RuntimeError(
    "CUDA error: no kernel image is available for execution on the device\nFor debugging..."
)
CUDA_FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 392.00 MiB.")
MPS_FULL = RuntimeError("MPS backend out of memory (MPS allocated: 8.92 GB)")


@contextmanager
def gpus(**faults):
    """List each device that is named, whose small test raises its value. Yield what is tried."""
    tried = []

    def try_kernels(device):
        tried.append(device)
        if fault := faults.get(device, faults[device.partition(":")[0]]):
            raise fault

    # Only `devices` sees them. The rest of PyTorch would go on to call the driver.
    seen = SimpleNamespace(**vars(torch))
    has_cuda = "cuda" in faults
    seen.cuda = SimpleNamespace(
        is_available=lambda: has_cuda, device_count=lambda: has_cuda + ("cuda:1" in faults)
    )
    seen.backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: "mps" in faults))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "torch", seen)
        patch.setattr(hardware, "_try_kernels", try_kernels)
        hardware._fault.cache_clear()
        try:
            yield tried
        finally:
            hardware._fault.cache_clear()
