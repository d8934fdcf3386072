"""How fast each way of running is: the paper's BYOL step alone, and the rounds of its whole run."""

import statistics
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.accelerator.runs import fallbacks_of, quiet_run, rounds_of
from benchmarks.speed.byol_step import BYOL, SIDE, set_up, step_seconds
from client_app.objectives import Byol
from fedltf_core.hardware import choose_hardware
from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.training.lanes import Lanes, lane_number
from fedltf_core.training.learner import Inputs
from fedltf_core.training.loop import TrainingStep
from server_app.runner import Runner

_PAPERS_SITES, _CLASSES, _TRAIN_FOR_EACH_TEST = 20, 10, 5


@dataclass(frozen=True)
class Size:
    """The timed `steps` and their `batch`, and a site's `images`. `overrides` shrink the runs."""

    steps: int = 60
    batch: int = 128
    images: int = 2500
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mode:
    """A way to run our step."""

    name: str
    graphs: bool = False
    lanes: int = 1

    @property
    def sites(self) -> int:
        return max(2, self.lanes)

    @property
    def overrides(self) -> list[str]:
        graphs = "auto" if self.graphs else "false"
        return [f"execution.graphs={graphs}", f"execution.lanes={self.lanes}"]


@dataclass(frozen=True)
class Projection:
    """The images a second in a whole round of stage 1, and the minutes of the paper's run."""

    stage1_rate: float
    minutes: float


def plain_rate(size: Size, device: str) -> float:
    """Return the images a second of a typical research script."""
    seconds = step_seconds("plain", max(1, size.steps // 4), device, size.batch)
    return size.batch / statistics.median(seconds)


def step_rate(mode: Mode, size: Size, device: str) -> float:
    """Return the images a second of our step, over all lanes, after a round that warms up."""
    hardware, steps = choose_hardware(device, "auto"), dict[int, tuple[TrainingStep, Inputs]]()
    generator = torch.Generator()

    def train() -> None:
        if lane_number() not in steps:
            settings, online, images = set_up(size.steps, size.batch)
            learner = Byol(hardware.place(online), settings, BYOL, hardware)
            draw = partial(learner.draw, channels=3, generator=generator)
            steps[lane_number()] = (
                TrainingStep(learner, settings, hardware.device, mode.graphs),
                Inputs(len(images), {"images": images.to(hardware.device)}, draw=draw),
            )
        step, inputs = steps[lane_number()]
        step.train(inputs, lr=0.03, generator=generator)

    with closing(Lanes[None](mode.lanes, hardware.device)) as lanes:
        for _ in range(2):
            began, work = time.perf_counter(), {str(n): train for n in range(mode.lanes)}
            for key in list(work):
                lanes.result(key, work)
                del work[key]
            seconds = time.perf_counter() - began
        steps.clear()
    return mode.lanes * size.steps * size.batch / seconds


def write_images(folder: Path, sites: int, size: Size) -> None:
    """Write random images of CIFAR-10's shape, and a test set in its proportion."""
    draws, train = np.random.default_rng(0), sites * size.images
    for split, count in (("train", train), ("test", train // _TRAIN_FOR_EACH_TEST)):
        for number in range(count):
            (parent := folder / split / str(number % _CLASSES)).mkdir(parents=True, exist_ok=True)
            pixels = draws.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(parent / f"{number}.png", compress_level=0)


def projection(mode: Mode, size: Size, device: str, images: Path, out: Path) -> Projection:
    """Run two rounds of each stage at a few sites, and scale the second to the paper's run."""
    paper = resolve_settings(["preset=paper"], base_dir=Path.cwd()).phases
    train, checkpoints = mode.sites * size.images, defaultdict[str, list[float]](list)
    honest = Runner._checkpoint_round

    def timed(runner: Runner, strategy: Any, frozen: Any) -> None:
        began = time.perf_counter()
        honest(runner, strategy, frozen)
        checkpoints[strategy.name].append(time.perf_counter() - began)

    with patch.object(Runner, "_checkpoint_round", timed):
        run = quiet_run(
            out / f"paper-{mode.name}",
            *("preset=paper", f"device={device}", f"partition.sites={mode.sites}"),
            *("data=folder", f"data.path={images / 'train'}", f"data.test={images / 'test'}"),
            *(f"data.image_size={SIDE}", f"data.train_images={train}"),
            f"data.test_images={train // _TRAIN_FOR_EACH_TEST}",
            *(f"{name}.rounds=2" for name in paper),
            *mode.overrides,
            *size.overrides,
        )
    if fallbacks := fallbacks_of(run):
        raise RuntimeError(fallbacks[0])
    second = {line["phase"]: line["seconds"] for line in rounds_of(run) if line["round"] == 2}
    scale = _PAPERS_SITES / mode.sites
    # What happens once, such as recording a graph, is counted as it was. A checkpoint is one file.
    seconds = run.summary["seconds"] + sum(
        phase.rounds * scale * second[name]
        - 2 * second[name]
        + (phase.rounds - 2) * statistics.median(checkpoints[name])
        for name, phase in paper.items()
    )
    epochs = paper["pretrain"].total_epochs / paper["pretrain"].rounds
    return Projection(train * epochs / second["pretrain"], seconds / 60)
