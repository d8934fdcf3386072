"""The time and size of the report of a run with 200 sites and 100 classes.

The classes are made up from the bundled sample: each of its ten, at ten brightnesses.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import machine, timed_run, verdict
from fedltf_core.data.public.sample import read_sample


def write_images(folder: Path) -> None:
    """Write sites/ and test/. Four images at each site keep the run short."""
    sample = read_sample()
    for split, rows in ((sample.train, 800), (sample.test, 2000)):
        for row, label in enumerate(split.labels[:rows].tolist()):
            owner = "test" if split is sample.test else f"sites/site-{row // 4:03}"
            (place := folder / owner / f"class {label}-{row % 10}").mkdir(
                parents=True, exist_ok=True
            )
            pixels = split.images[np.array([row])][0, 0] * (1 - 0.07 * (row % 10))
            Image.fromarray(pixels.astype(np.uint8)).save(place / f"{row}.png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the run")
    out = parser.parse_args().out
    print(machine(), flush=True)
    write_images(out / "images")
    data = ("data=sites", f"data.path={out / 'images/sites'}", f"data.test={out / 'images/test'}")
    rounds = [f"{phase}.rounds=1" for phase in ("pretrain", "probe", "finetune")]
    report = ("report.draw=true", "report.tsne_images=2000")
    run = timed_run(out / "run", "preset=smoke", "noise=symmetric", *data, *rounds, *report)

    (out / "run" / "diagnostics.json").unlink()  # So that the t-SNE is timed too.
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "fedltf", "report", out / "run"], check=True)
    seconds, megabytes = time.monotonic() - started, (out / "run/report.html").stat().st_size / 1e6
    counts = f"{len(run.summary['sites'])} sites, {len(run.summary['classes'])} classes"
    print(f"{counts}: {seconds:.1f} s with start-up and t-SNE, {megabytes:.2f} MB")
    return verdict({"under 30 seconds": seconds < 30, "under 5 MB": megabytes < 5})


if __name__ == "__main__":
    sys.exit(main())
