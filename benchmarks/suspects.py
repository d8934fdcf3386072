"""Whether flags and estimates are calibrated: clean labels, half wrong, and a rare class."""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import machine, suspects_in, timed_run, verdict
from fedltf_core.data.public.sample import read_sample

RARE = "Shirt"  # The class that is easiest to take for others.
IMBALANCE = 50


def flagged_share(folder: Path, label: str | None = None) -> float:
    """Return the fraction of a run's labels that is flagged, or of those that say `label`."""
    rows = [row for row in suspects_in(folder) if label in (None, row["given_label"])]
    return sum(row["flagged"] == "true" for row in rows) / len(rows)


def recall_and_precision(folder: Path) -> tuple[float, float]:
    """Return the recall and the precision of the flags, in a run on the sample."""
    sample, rows = read_sample(), suspects_in(folder)
    true = [sample.classes[sample.train.labels[int(Path(row["path"]).name)]] for row in rows]
    wrong = np.array([row["given_label"] for row in rows]) != np.array(true)
    flagged = np.array([row["flagged"] == "true" for row in rows])
    return flagged[wrong].mean(), (flagged & wrong).sum() / max(1, flagged.sum())


def write_imbalanced(root: Path) -> None:
    """Write the sample as class folders, with one class made rare."""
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
    parser.add_argument("--method", default="fedltf_plus")
    arguments = parser.parse_args()
    out, run = arguments.out, (f"method={arguments.method}", "report.draw=false")
    print(machine(), flush=True)

    sites = timed_run(out / "noisy", *run).summary["sites"]
    errors = [(site["estimated_noise_rate"] or 0) - site["noise_rate"] for site in sites]
    print(f"Half wrong: estimates are off by {min(errors):+.3f} to {max(errors):+.3f}", flush=True)
    timed_run(out / "clean", *run, "noise=none")
    print(f"Clean: {(clean := flagged_share(out / 'clean')):.2%} flagged", flush=True)
    timed_run(out / "one-way", *run, "noise=asymmetric")
    print(
        "One way: {:.1%} of the wrong labels flagged; {:.1%} of the flags right".format(
            *recall_and_precision(out / "one-way")
        )
    )
    write_imbalanced(out / "images")
    timed_run(out / "rare", *run, "data=folder", f"data.path={out / 'images'}")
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
