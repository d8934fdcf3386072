"""Score candidate settings, on images that no reported figure uses.

A trial trains on Fashion-MNIST training images outside the bundled sample, and is scored on others.
`--size half` is preset=quick at half the sites and half the rounds; `quick` and `cpu` have those
presets' rounds, on 6,000 and 50,000 images.
"""

import argparse
import hashlib
import json
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fedltf
from fedltf_core.data.sources import load_dataset
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.resolve import resolve_settings

# For each size: its overrides, and the rows that it trains and is scored on.
_SIZES = {
    "half": ("partition.sites=5", np.arange(50_000, 53_000), np.arange(53_000, 55_000)),
    "quick": ("preset=quick", np.arange(44_000, 50_000), np.arange(55_000, 60_000)),
    "cpu": ("preset=cpu", np.arange(50_000), np.arange(55_000, 60_000)),
}
_SETTING = ("data=folder", "noise=symmetric", "seed=7", "device=cpu", "report.draw=false")


def write_images(data: Path, folder: Path, size: str) -> None:
    """Write a size's rows of Fashion-MNIST as train/ and test/ folders."""
    train = load_dataset(DataSettings(type="fashion_mnist", path=data)).train
    for split, rows in zip(("train", "test"), _SIZES[size][1:], strict=True):
        for row, image, label in zip(rows, train.images[rows], train.labels[rows], strict=True):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).save(folder / split / str(label) / f"{row}.png")


def score(out: Path, size: str, trial: str) -> None:
    """Run one trial, which is a string of overrides, and print how its accuracy went."""
    torch.set_num_threads(1)
    overrides = [*_SETTING, _SIZES[size][0], f"data.path={out / size}", *trial.split()]
    folder = out / hashlib.sha256(f"{size} {trial}".encode()).hexdigest()[:12]
    try:
        for name, phase in resolve_settings(overrides, base_dir=out).phases.items():
            if size == "half" and phase.rounds > 1:
                overrides.append(f"{name}.rounds={math.ceil(phase.rounds / 2)}")
        summary = fedltf.run(*overrides, f"output_dir={folder}", quiet=True).summary
    except fedltf.FedLTFError as error:
        print(f"{trial}: {error}", flush=True)
        return
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [line["test_accuracy"] for line in lines if line["test_accuracy"] is not None]
    print(
        f"{trial}: first {curve[0]:.1f}, last {curve[-1]:.1f}, best {max(curve):.1f} in round "
        f"{np.argmax(curve) + 1} of {len(curve)}, {summary['seconds']:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", help='overrides, as in "method=fedavg train.lr=0.003"')
    parser.add_argument("--data", type=Path, required=True, help="the folder of Fashion-MNIST")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--jobs", type=int, default=2, help="trials at once, one thread each")
    parser.add_argument("--size", choices=_SIZES, default="half")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    if not (out / arguments.size).exists():
        write_images(arguments.data, out / arguments.size, arguments.size)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        list(pool.map(partial(score, out, arguments.size), arguments.trials))


if __name__ == "__main__":
    main()
