"""A ResNet-18 BYOL step with the paper's heads: FedLTF's, against a plain fp32 loop.

The plain loop augments image by image with torchvision and leaves PyTorch's defaults alone.
Each side runs in a fresh process, turn about, because ours changes how memory is allocated.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks.measure import HAS_BF16, machine, verdict
from client_app.objectives import Byol
from fedltf_core.hardware import choose_hardware, keep_freed_memory
from fedltf_core.losses import byol_loss
from fedltf_core.models import ModelSpec, Network
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.groups import SslSettings
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.training.learner import Inputs
from fedltf_core.training.loop import TrainingStep

SIDE, BATCH = 32, 128
BYOL = SslSettings(type="byol")


def set_up(
    steps: int, batch_size: int = BATCH
) -> tuple[PretrainSettings, OnlineNetwork, torch.Tensor]:
    """Return the paper's settings, its network, and random uint8 images for so many steps."""
    overrides = ["preset=paper", "pretrain.local_epochs=1", f"pretrain.batch_size={batch_size}"]
    settings = resolve_settings(overrides, base_dir=Path.cwd()).phases["pretrain"]
    assert isinstance(settings, PretrainSettings)
    torch.manual_seed(0)
    network = Network(ModelSpec("resnet18", 3, SIDE, tuple("0123456789")))
    images = torch.randint(256, (steps * settings.batch_size, 3, SIDE, SIDE), dtype=torch.uint8)
    return settings, OnlineNetwork(network, settings, BYOL), images


def plain(steps: int, device: str, step_done: Callable[[], None], batch_size: int) -> None:
    """Train as a typical research script would."""
    settings, online, images = set_up(steps, batch_size)
    online.to(device)
    target = copy.deepcopy(online.encoder).requires_grad_(False)
    optimiser = torch.optim.SGD(online.parameters(), settings.lr, 0.9, weight_decay=5e-4)
    view = transforms.Compose(
        [
            transforms.ToPILImage(),
            transforms.RandomResizedCrop(SIDE),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
            transforms.RandomGrayscale(0.2),
            transforms.ToTensor(),
        ]
    )
    for batch in images.split(settings.batch_size):
        views = [torch.stack([view(image) for image in batch]).to(device) for _ in range(2)]
        first, second = (online.predictor(online.encoder(each)) for each in views)
        loss = byol_loss(first, target(views[1])) + byol_loss(second, target(views[0]))
        optimiser.zero_grad()
        torch.autograd.backward(loss.mean())
        optimiser.step()
        for slow, fast in zip(target.parameters(), online.encoder.parameters(), strict=True):
            slow.data = 0.99 * slow.data + 0.01 * fast.data
        step_done()


def ours(steps: int, device: str, step_done: Callable[[], None], batch_size: int) -> None:
    """Train through FedLTF's own loop and objective."""
    keep_freed_memory()
    settings, online, images = set_up(steps, batch_size)
    hardware, generator = choose_hardware(device, "auto"), torch.Generator()

    class Timed(Byol):
        def after_step(self) -> None:
            super().after_step()
            step_done()

    learner = Timed(hardware.place(online), settings, BYOL, hardware)
    rows = {"images": images.to(hardware.device)}
    inputs = Inputs(len(images), rows, draw=lambda count: learner.draw(count, 3, generator))
    step = TrainingStep(learner, settings, hardware.device)
    step.train(inputs, lr=settings.lr, generator=generator)


def step_seconds(side: str, steps: int, device: str, batch_size: int = BATCH) -> list[float]:
    """Time each step after the first, which warms up."""
    ends = []

    def step_done() -> None:
        if device != "cpu":
            torch.accelerator.synchronize(device)
        ends.append(time.perf_counter())

    {"plain": plain, "ours": ours}[side](steps + 1, device, step_done, batch_size)
    return [end - start for start, end in pairwise(ends)]


def flop_per_image() -> float:
    """Count a step's convolutions and matrix products as the plain loop does them."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        _, online, images = set_up(1)
        for view in (images.float(), images.float()):
            online.predictor(online.encoder(view)).sum().backward()
            with torch.no_grad():
                online.encoder(view)
    return int(counter.get_total_flops()) / len(images)


def peak_flops(device: str) -> float:
    """Return the best rate of a large matrix product, in the precision that training has."""
    dtype = torch.bfloat16 if choose_hardware(device, "auto").bf16 else torch.float32
    side, products = (2048, 1) if device == "cpu" else (8192, 4)  # A GPU needs more to fill it.
    matrix, times = torch.randn(side, side, dtype=dtype, device=device), []
    for _ in range(10):
        began = time.perf_counter()
        results = [matrix @ matrix for _ in range(products)]
        results[-1][0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * products * side**3 / min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per turn")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(machine())
    seconds: dict[str, list[float]] = {"plain": [], "ours": []}
    for side in [*seconds] * arguments.turns:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds[side] += pool.apply(step_seconds, (side, arguments.steps, arguments.device))
    speed = {side: BATCH / statistics.median(times) for side, times in seconds.items()}
    ratio, target = speed["ours"] / speed["plain"], 3 if HAS_BF16 else 1.6
    print(f"plain {speed['plain']:.1f} images/s, ours {speed['ours']:.1f}: {ratio:.2f} times")
    rate, peak = speed["ours"] * flop_per_image(), peak_flops(arguments.device)
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a matrix product's {peak / 1e9:.0f}")
    return verdict({f"at least {target} times the plain loop": ratio >= target})


if __name__ == "__main__":
    sys.exit(main())
