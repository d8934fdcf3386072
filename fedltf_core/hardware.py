"""Where and at what precision a network runs, and the layout that is fastest there."""

import ctypes
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar, cast

import psutil
import torch
from torch import Tensor, nn

from fedltf_core.cpu import cpu_has_bf16, cpu_name
from fedltf_core.devices import choose_device, is_out_of_gpu_memory
from fedltf_core.pixels import Pixels
from fedltf_core.progress import report_progress

ModuleT = TypeVar("ModuleT", bound=nn.Module)
DeviceKind = tuple[Literal["cpu", "mps", "cuda"], bool]  # And whether it is faster in bf16.

_PIXELS_PER_BATCH = 128 * 32 * 32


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
