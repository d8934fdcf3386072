"""Whether flags and estimates are calibrated: clean labels, half wrong, and a rare class."""

import argparse
import sys
from pathlib import Path

import numpy as np
from measure import machine, suspects_in, timed_run, verdict
from PIL import Image

from fedltf_core.data.sample import read_sample

RARE = "Shirt"  # The class that is easiest to take for others.
IMBALANCE = 50


def flagged_share(folder: Path, label: str | None = None) -> float:
    rows = [row for row in suspects_in(folder) if label in (None, row["given_label"])]
    return sum(row["flagged"] == "true" for row in rows) / len(rows)


def write_imbalanced(root: Path) -> None:
    sample = read_sample()
    for label, name in enumerate(sample.classes):
        rows = np.flatnonzero(sample.train.labels == label)
        rows = rows[: len(rows) // IMBALANCE] if name == RARE else rows
        (folder := root / name.replace("/", "-")).mkdir(parents=True)
        for row, image in zip(rows, sample.train.images[rows], strict=True):
            Image.fromarray(image[0]).save(folder / f"{row}.png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs")
    out = parser.parse_args().out
    print(machine(), flush=True)

    sites = timed_run(out / "noisy").summary["sites"]
    errors = [site["estimated_noise_rate"] - site["noise_rate"] for site in sites]
    print(f"Half wrong: estimates are off by {min(errors):+.3f} to {max(errors):+.3f}", flush=True)
    timed_run(out / "clean", "noise=none")
    print(f"Clean: {(clean := flagged_share(out / 'clean')):.2%} flagged", flush=True)
    write_imbalanced(out / "images")
    timed_run(out / "rare", "data=folder", f"data.path={out / 'images'}")
    rare, overall = (flagged_share(out / "rare", label) for label in (RARE, None))
    print(f"{IMBALANCE}:1: {rare:.1%} of the rare class flagged, {overall:.2%} of all")
    return verdict(
        {
            "each estimate within 0.1": max(map(abs, errors)) <= 0.1,
            "at most 5% of clean labels flagged": clean <= 0.05,
            "under half of the rare class flagged": rare < 0.5,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
