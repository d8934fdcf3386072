"""Choose a device that works, and the precision and the layout that are fastest there."""

import ctypes
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar, cast

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from fedltf_core.arrays import Pixels
from fedltf_core.errors import SettingsError
from fedltf_core.events import report_progress

ModuleT = TypeVar("ModuleT", bound=nn.Module)
DeviceKind = tuple[Literal["cpu", "mps", "cuda"], bool]  # And whether it is faster in bf16.
_PIXELS_PER_BATCH = 128 * 32 * 32
# PyTorch has a class only for what its CUDA allocator raises.
_OUT_OF_MEMORY = re.compile(
    r"(MPS backend|CUDA error:) out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|^Invalid buffer size"
)
_CUDA_FAULT = re.compile(r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS_")
_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")
_CPUINFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Hardware:
    """A device, and whether forward passes on it use bf16.

    `fallback` says why `device=auto` passed over a GPU, if it did.
    """

    device: torch.device
    bf16: bool
    fallback: str = ""

    def place(self, module: ModuleT) -> ModuleT:
        """Move a module to the device, in the layout that is best there."""
        return module.to(self.device, memory_format=layout_for(self.device))  # type: ignore[call-overload,no-any-return]

    def move(self, values: Tensor) -> Tensor:
        return to_device(values, self.device)

    def pixels(self, images: Tensor) -> Tensor:
        """Move uint8 images of shape (batch, channels, side, side) here, scaled to [0, 1]."""
        return self.move(images).float().div_(255)

    def autocast(self) -> torch.autocast:
        """Use bf16 for a backbone. Losses, the probe, test scores and prediction never do."""
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.bf16)

    def forward(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """Run a module at this precision. The result is fp32, so that losses are too."""
        if inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=layout_for(self.device))
        with self.autocast():
            outputs: Tensor = module(inputs)
        return outputs.float()

    @torch.no_grad()
    def outputs(self, module: nn.Module, images: Pixels) -> Tensor:
        """Run a module in eval mode on uint8 images, a batch at a time.

        No setting governs these batches, so they are halved if a GPU runs out of memory.

        Returns:
            Its logits or features on the CPU, shape (images, outputs, ...).
        """
        module.eval()
        count, results = images.shape[0], torch.empty(0)
        done, size = 0, self.batch_size(images.shape[-1])
        while True:
            report_progress("making features", done / count if count else 0)
            rows = torch.arange(done, min(done + size, count))
            try:
                batch = self.forward(module, self.pixels(torch.from_numpy(images[rows.numpy()])))
            except RuntimeError as error:
                if len(rows) < 2 or not is_out_of_gpu_memory(error):
                    raise
                size = len(rows) // 2
                continue
            if not len(results):
                results = torch.empty(count, *batch.shape[1:])
            results[rows] = batch.cpu()
            if (done := done + len(rows)) == count:
                return results

    def batch_size(self, image_size: int) -> int:
        """Return how many images `outputs` takes at once."""
        # A GPU is waited for once in each batch, and small ones would leave it idle.
        return inference_batch_size(image_size) * (4 if self.device.type == "cuda" else 1)

    @property
    def device_name(self) -> str:
        """The model of the GPU or the processor."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return cpu_name()

    @property
    def kind(self) -> DeviceKind:
        return cast(DeviceKind, (self.device.type, self.bf16 and has_bf16(self.device)))

    def warn_of_fallback(self) -> None:
        """For a process that has no run's summary to warn in."""
        if self.fallback:
            print(f"Warning: {self.fallback}.", file=sys.stderr, flush=True)

    def __str__(self) -> str:
        threads = f", {torch.get_num_threads()} threads" if self.device.type == "cpu" else ""
        return f"{self.device}, {'bf16' if self.bf16 else 'fp32'}{threads}"


def layout_for(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but gave wrong BatchNorm gradients on MPS (PyTorch's 175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. From pinned memory, the CPU need not wait for what a GPU has queued."""
    if device.type == "cuda" and values.device.type == "cpu":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def inference_batch_size(image_size: int) -> int:
    return max(16, min(256, _PIXELS_PER_BATCH // image_size**2))


def choose_hardware(device: str, precision: str) -> Hardware:
    """Resolve the `device` and `precision` settings on this machine."""
    chosen, fallback = choose_device(device)
    bf16 = has_bf16(chosen) if precision == "auto" else precision == "bf16"
    return Hardware(chosen, bf16, fallback)


def total_memory(device: torch.device) -> int:
    """Return the device's memory in bytes. Not the free part, so that runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits(root: Path = Path("/")) -> list[int]:
    """A container, Slurm or systemd may limit our cgroup, or any above it."""
    limits, own = [], root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in (relative := Path(path.lstrip("/")), *relative.parents):
            with suppress(OSError, ValueError):  # It says "max" if there is none.
                limits.append(int((root / "sys/fs/cgroup" / folder / group / name).read_text()))
    return limits


def has_bf16(device: torch.device) -> bool:
    """Say whether the device has bf16 instructions. Emulated, bf16 is slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and cpu_has_bf16()


def keep_freed_memory(keep: bool = True) -> None:
    """Have glibc reuse large blocks from now on, or return them to the kernel again.

    By default it returns each activation to the kernel and faults it in again on the next step.
    Kept blocks of many sizes leave gaps, though, which can double the memory.
    """
    if libc := _glibc():
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        libc.mallopt(m_mmap_max, 0 if keep else 65536)
        libc.mallopt(m_trim_threshold, 2**31 - 1 if keep else 2**28)
        if not keep:
            libc.mallopt(m_mmap_threshold, 2**24)
            libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def choose_device(setting: str) -> tuple[torch.device, str]:
    """Resolve the `device` setting. Also return why `auto` passed over a GPU, or else "".

    PyTorch also lists GPUs that its build or the driver cannot use.
    """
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


def cpu_has_bf16() -> bool:
    # oneDNN's own test also says yes to AVX-512 processors that only emulate it.
    capabilities = _capabilities()
    return any(capabilities.get(name) for name in _BF16_INSTRUCTIONS)


def cpu_name() -> str:
    return str(_capabilities().get("cpu_name") or platform.machine())


def _capabilities() -> Mapping[str, object]:
    ask = getattr(torch.cpu, "get_capabilities", _capabilities_on_older_torch)
    return ask()


@cache
def _capabilities_on_older_torch() -> Mapping[str, object]:
    """Ask the same sources, so that a run resumes at the same precision under either PyTorch."""
    described = {}
    with suppress(OSError):
        lines = (line.partition(":") for line in _CPUINFO.read_text().splitlines())
        described = {key.strip(): value.strip() for key, _, value in lines}
    return {
        "cpu_name": described.get("model name") or _sysctl("machdep.cpu.brand_string"),
        # Not from /proc/cpuinfo, where an old kernel leaves these two out.
        "avx512_bf16": torch.cpu._is_avx512_bf16_supported(),
        "amx_bf16": torch.cpu._is_amx_tile_supported(),  # Every processor with AMX has its bf16.
        "bf16": "bf16" in described.get("Features", "").split()
        or _sysctl("hw.optional.arm.FEAT_BF16") == "1",
    }


def _sysctl(name: str) -> str:
    if platform.system() != "Darwin":
        return ""
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True)
    return answer.stdout.strip()
