"""Peak memory of whole `fedltf_plus` runs with 1,000 classes, with the suspects and the report."""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import machine, timed_run, verdict

LIMIT_GB = 2
_SIDE, _NOISE_RATE, _TEST_IMAGES = 16, 0.2, 2
RUNS = {
    "one-site": ("partition.sites=1", "probe.balance=false"),
    "balanced": ("partition.sites=2", "probe.balance=true"),
}


def write_images(folder: Path, classes: int, per_class: int) -> None:
    """Make each class a blurred pattern under noise, and file some images under a wrong class."""
    random = np.random.default_rng(0)
    for true in range(classes):
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        pattern = np.asarray(coarse.resize((_SIDE, _SIDE)))
        for number in range(per_class + _TEST_IMAGES):
            split = "train" if number < per_class else "test"
            wrong = split == "train" and random.random() < _NOISE_RATE
            parent = folder / split / f"class{random.integers(classes) if wrong else true}"
            parent.mkdir(parents=True, exist_ok=True)
            pixels = random.normal(pattern, 40).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(parent / f"{true}-{number}.png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--per-class", type=int, default=20, help="training images of each class")
    options = parser.parse_args()
    print(machine(), flush=True)
    write_images(images := options.out / "images", options.classes, options.per_class)
    job = ("method=fedltf_plus", "data=folder", f"data.path={images}", "federation.min_images=1")
    targets = {}
    for name, overrides in RUNS.items():
        run = timed_run(options.out / name, *job, "finetune.rounds=1", *overrides)
        whole = not run.summary["report_error"]
        targets[f"{name} takes at most {LIMIT_GB} GB"] = whole and run.peak_gb <= LIMIT_GB
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
