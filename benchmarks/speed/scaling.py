"""Time and heap for ten times the images, and what a second run decodes. Linux only."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks.measure import Measured, machine, timed_run, verdict

FEW, SIDE = 5_000, 128
# Every image passes through every stage, and the cost that does not grow is small.
JOB = (
    "model=lenet5",
    f"data.image_size={SIDE}",
    "pretrain.rounds=1",
    "finetune.rounds=1",
    "finetune.local_epochs=1",
    "probe.rounds=2",
)
PROBE_JOB = (
    "method=fedltf_plus",
    "finetune.rounds=0",
    "partition.sites=1",
    f"data.image_size={SIDE}",
)


def cache_state(cache: Path) -> list[tuple[int, int]]:
    """Return the size and the time of change of each file of decoded images."""
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in cache.rglob("*.uint8")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="50,000 in class folders")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--probe", action="store_true", help="time the probe of fedltf_plus alone")
    arguments = parser.parse_args()
    job = PROBE_JOB if arguments.probe else JOB
    print(machine(), flush=True)

    def run(name: str, count: int) -> Measured:
        os.environ["FEDLTF_CACHE"] = str(arguments.out / f"cache-{count}")
        data = ("data=folder", f"data.path={arguments.images}", f"data.train_images={count}")
        return timed_run(arguments.out / name, *data, *job)

    few = run("few", FEW)
    decoded = cache_state(arguments.out / f"cache-{FEW}")
    run("few-again", FEW)
    many = run("many", 10 * FEW)
    more_pixels = 9 * FEW * 3 * SIDE**2 / 1e9
    growth = many.heap_gb - few.heap_gb
    print(f"{many.seconds / few.seconds:.1f} times the time")
    print(f"{growth:.2f} GB more heap for {more_pixels:.2f} GB more pixels")
    return verdict(
        {
            "at most 11 times the time": many.seconds <= 11 * few.seconds,
            "the heap grows by under a quarter of the pixels": growth < more_pixels / 4,
            "a second run decodes nothing": bool(decoded)
            and decoded == cache_state(arguments.out / f"cache-{FEW}"),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
