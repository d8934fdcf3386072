"""fedltf_plus beside FedLTF, and beside baselines that get its network and its time.

Each run has one thread. A run whose folder is there is not made again, so suites can be run in
parts, and side by side.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.measure import machine, timed_run, verdict

PLUS = "fedltf_plus"
_SAME_NETWORK = "model=wavelet_cnn train.rounds={rounds} train.schedule=cosine train.lr=0.07"
_BASELINES = {name: f"method={name} {_SAME_NETWORK}" for name in ("fedavg", "symmetric_ce")}

Means = Mapping[tuple[str, str], float]  # By condition and contender, over the seeds.


@dataclass(frozen=True)
class Suite:
    """Every contender runs in every condition. Both map a name to its overrides."""

    conditions: dict[str, str]
    contenders: dict[str, str]
    seeds: tuple[int, ...] = (0,)


def contenders(rounds: int) -> dict[str, str]:
    """`rounds` gives the baselines about the time that fedltf_plus takes."""
    baselines = {name: text.format(rounds=rounds) for name, text in _BASELINES.items()}
    return {PLUS: f"method={PLUS}", "fedltf": "method=fedltf", **baselines}


_NOISE = {name: f"noise={name}" for name in ("symmetric", "asymmetric", "per_site", "none")}
_DIRICHLET = "partition=dirichlet partition.alpha=0.5"
_HEAVY = "preset=cpu noise.rate=0.7"
SUITES = {
    "quick": Suite({**_NOISE, "dirichlet": _DIRICHLET}, contenders(12), seeds=(0, 1, 2)),
    "cpu": Suite(
        {
            "symmetric": _HEAVY,
            "asymmetric": "preset=cpu noise=asymmetric",
            "dirichlet": f"{_HEAVY} {_DIRICHLET}",
        },
        contenders(10)
        | {
            "fedltf_wavelets": "method=fedltf model=wavelet_cnn pretrain.rounds=0 finetune.rounds=8"
        },
    ),
}


def targets(suite: str, accuracy: Means) -> dict[str, bool]:
    """Return whether each target is met. One whose runs are missing counts as missed."""

    def ours(condition: str) -> float:
        return accuracy.get((condition, PLUS), float("nan"))

    def gain(condition: str) -> float:
        return ours(condition) - accuracy.get((condition, "fedltf"), float("nan"))

    if suite == "cpu":
        return {
            "at least 87% under symmetric 0.7": ours("symmetric") >= 87,
            "at least 89.5% under asymmetric 0.4": ours("asymmetric") >= 89.5,
            "Dirichlet within 1.5 points": ours("dirichlet") >= ours("symmetric") - 1.5,
        }
    floors = dict.fromkeys(SUITES[suite].conditions, -0.5) | {"asymmetric": 4, "dirichlet": 2}
    return {f"{name}: {floor:+} on fedltf": gain(name) >= floor for name, floor in floors.items()}


def run_missing(suite: Suite, out: Path, data: list[str], only: list[str]) -> None:
    """Make the runs that are not there yet. FedLTF's stage 1 is shared where the sites agree."""
    for name, overrides in suite.contenders.items():
        for seed in suite.seeds:
            stage1: list[str] = []
            for condition, setting in suite.conditions.items():
                folder = out / f"{condition}-{name}-{seed}"
                reuses = name == "fedltf" and "partition" not in setting
                wanted = not only or any(folder.match(pattern) for pattern in only)
                if wanted and not folder.exists():
                    timed_run(
                        folder,
                        *(*overrides.split(), *setting.split(), *data, f"seed={seed}"),
                        *("report.draw=false", *(stage1 if reuses else ())),
                        stop_when_trained=name in _BASELINES,  # All their time goes to training.
                    )
                if reuses and (folder / "checkpoints/pretrain.json").exists():
                    stage1 = [f"pretrain.from={folder}"]


def tabulate(suite: Suite, out: Path) -> Means:
    """Print the runs, and return the mean accuracy of those with every seed."""
    accuracy = {}
    print("Last round ± deviation (best round), seconds, runs")
    for condition in suite.conditions:
        for name in suite.contenders:
            runs = [
                json.loads((folder / "summary.json").read_bytes())
                for seed in suite.seeds
                if ((folder := out / f"{condition}-{name}-{seed}") / "model.safetensors").exists()
            ]
            if not runs:
                continue
            last = [run["test_accuracy"] for run in runs]
            best = fmean(max(p["best_test_accuracy"] or 0 for p in run["phases"]) for run in runs)
            took = fmean(
                run["seconds"] + sum(p["seconds"] for p in run["phases"] if p["reused_from"])
                for run in runs
            )
            spread = f" ± {stdev(last):.2f}" if last[1:] else ""
            figures = f"{fmean(last):.2f}{spread} ({best:.2f}), {took:.0f} s, {len(runs)}"
            print(f"{condition} {name}: {figures}")
            if len(runs) == len(suite.seeds):
                accuracy[condition, name] = fmean(last)
    return accuracy


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's folder")
    parser.add_argument("--only", nargs="+", default=[], help="run only these, as in '*-fedavg-0'")
    arguments = parser.parse_args()
    name, path = arguments.suite, arguments.data
    if name == "cpu" and not path:
        parser.error("cpu needs --data")
    data = [f"data.path={path}"] if path else []
    os.environ["OMP_NUM_THREADS"] = "1"
    print(machine(), flush=True)
    out = arguments.out.resolve() / name
    run_missing(SUITES[name], out, data, arguments.only)
    return verdict(targets(name, tabulate(SUITES[name], out)))


if __name__ == "__main__":
    sys.exit(main())
