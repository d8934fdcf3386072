"""Score candidate settings for preset=quick, on images that no reported figure uses.

A trial is the quick preset at half its size: 5 sites of 600 images, and half the rounds. Both
its training and its scoring images are Fashion-MNIST training images outside the bundled sample.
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
from fedltf_core.settings.resolve import resolve_settings
from fedltf_core.settings.schema import DataSettings

_ROWS = {"train": np.arange(50_000, 53_000), "test": np.arange(53_000, 55_000)}
_SETTING = (
    *("data=folder", "partition.sites=5", "noise=symmetric", "seed=7"),
    *("device=cpu", "report.draw=false"),
)


def write_images(data: Path, folder: Path) -> None:
    train = load_dataset(DataSettings(type="fashion_mnist", path=data)).train
    for split, rows in _ROWS.items():
        for row, image, label in zip(rows, train.images[rows], train.labels[rows], strict=True):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).save(folder / split / str(label) / f"{row}.png")


def score(out: Path, trial: str) -> None:
    torch.set_num_threads(1)
    overrides = [*_SETTING, f"data.path={out / 'images'}", *trial.split()]
    folder = out / hashlib.sha256(trial.encode()).hexdigest()[:12]
    try:
        for name, phase in resolve_settings(overrides, base_dir=out).phases.items():
            overrides.append(f"{name}.rounds={math.ceil(phase.rounds / 2)}")
        summary = fedltf.run(*overrides, f"output_dir={folder}", quiet=True).summary
    except fedltf.FedLTFError as error:
        print(f"{trial}: {error}", flush=True)
        return
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    curve = [line["test_accuracy"] for line in lines if line["test_accuracy"] is not None]
    print(
        f"{trial}: last {curve[-1]:.1f}, best {max(curve):.1f} in round "
        f"{np.argmax(curve) + 1} of {len(curve)}, {summary['seconds']:.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", help='overrides, as in "method=fedavg train.lr=0.003"')
    parser.add_argument("--data", type=Path, required=True, help="the folder of Fashion-MNIST")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--jobs", type=int, default=2, help="trials at once, one thread each")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    if not (out / "images").exists():
        write_images(arguments.data, out / "images")
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        list(pool.map(partial(score, out), arguments.trials))


if __name__ == "__main__":
    main()
