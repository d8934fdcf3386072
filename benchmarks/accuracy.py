"""Accuracy, time and memory of the quick and cpu presets, beside FedAvg given the same time."""

import argparse
import sys
from pathlib import Path

from benchmarks.measure import TIME_ALLOWANCE, machine, timed_run, verdict


def fedavg_for(seconds: float, out: Path, *overrides: str) -> None:
    """Run FedAvg for this long. Its learning rate is constant, so a stop costs it nothing."""
    timed_run(out / "fedavg", "method=fedavg", "train.rounds=9999", *overrides, stop_after=seconds)


def quick(out: Path, seed: str) -> dict[str, bool]:
    """Run preset=quick and its two controls, and return whether each target is met."""
    whole = timed_run(out / "fedltf", seed)
    control = timed_run(out / "no-pretraining", seed, "pretrain.rounds=0")
    fedavg_for(whole.seconds, out, seed)
    accuracy = whole.summary["test_accuracy"]
    return {
        f"at most {3 * TIME_ALLOWANCE} minutes": whole.seconds <= 180 * TIME_ALLOWANCE,
        "at most 2 GB": whole.peak_gb <= 2,
        "at least 82%": accuracy >= 82,
        "stage 3 above stage 2": accuracy > whole.phase("probe")["test_accuracy"],
        "worse without stage 1": control.summary["test_accuracy"] < accuracy,
    }


def cpu(out: Path, seed: str, data: Path) -> dict[str, bool]:
    """Run preset=cpu with 70% noise, and return whether each target is met."""
    setting = ("preset=cpu", "data=fashion_mnist", f"data.path={data}", "noise.rate=0.7", seed)
    whole = timed_run(out / "fedltf", *setting)
    fedavg_for(whole.seconds, out, *setting)
    return {
        f"at most {20 * TIME_ALLOWANCE} minutes": whole.seconds <= 1200 * TIME_ALLOWANCE,
        "at least 85%": whole.summary["test_accuracy"] >= 85,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=["quick", "cpu"])
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--data", type=Path, help="the folder of Fashion-MNIST, for cpu")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.preset == "cpu" and arguments.data is None:
        parser.error("cpu needs --data")
    print(machine(), flush=True)
    out, seed = arguments.out, f"seed={arguments.seed}"
    return verdict(
        quick(out, seed) if arguments.preset == "quick" else cpu(out, seed, arguments.data)
    )


if __name__ == "__main__":
    sys.exit(main())
