"""Peak memory as sites grow. In-process, so it is the server's and one site's together."""

import argparse
import sys
from pathlib import Path

from benchmarks.measure import machine, timed_run, verdict

RESNET = (
    *("preset=smoke", "method=fedavg", "model=resnet18", "data.image_size=8", "train.rounds=1"),
    *("train.batch_size=8", "train.max_batches=1", "data.train_images=800", "data.test_images=50"),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out
    print(machine(), flush=True)

    def peak(name: str, sites: int, *job: str) -> float:
        return timed_run(out / f"{name}-{sites}", f"partition.sites={sites}", *job).peak_gb

    few, many = (peak("fedltf", sites, "preset=smoke") for sites in (20, 200))
    resnet = [peak("resnet18", sites, *RESNET) for sites in (5, 20, 80)]
    print(f"200 sites against 20: {many / few:.2f} times")
    return verdict(
        {
            "200 sites take at most 1.5 times the memory of 20": many <= 1.5 * few,
            "with ResNet-18, 80 sites take at most 1.15 times that of 5": resnet[2]
            <= 1.15 * resnet[0],
        }
    )


if __name__ == "__main__":
    sys.exit(main())
