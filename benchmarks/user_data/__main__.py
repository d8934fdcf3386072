"""Measure `fedltf train` on sets like a user's, beside scikit-learn and cleanlab.

Each result is kept in --out and is not made again, so suites can be run in parts and side by
side. To measure FedLTF anew, delete `ours/` there. It needs the extras `pretrained` and
`benchmarks`.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import machine, verdict
from benchmarks.user_data.features import FeatureCache
from benchmarks.user_data.image_sets import Cifar, ImageSet
from benchmarks.user_data.scores import Figures
from benchmarks.user_data.suites import SUITES, Results, Suite
from fedltf_core.storage.files import write_text


class Bench:
    """Makes the results that are missing from a folder and match one of the `only` patterns."""

    def __init__(self, cifar: Cifar, out: Path, only: Sequence[str]) -> None:
        self._cifar, self._out, self._only = cifar, out, only
        self._features = FeatureCache(out / "features.npz")

    def judge(self, suite: Suite, name: str) -> dict[str, bool]:
        """Print the figures of one set, and return whether each of its floors is met."""
        drawn = {seed: suite.sets[name].draw(self._cifar, seed) for seed in suite.seeds}
        wrong = ", ".join(f"{images.is_wrong.mean():.1%}" for images in drawn.values())
        print(f"\n{name}: {len(drawn[suite.seeds[0]].paths):,} images; wrong: {wrong}", flush=True)
        ours: dict[str, list[Figures]] = {contender: [] for contender in suite.contenders}
        rivals: dict[str, list[Figures]] = {}
        for seed, images in drawn.items():
            for rival, figures in self._rivals(suite, f"{name}-{seed}", images).items():
                rivals.setdefault(rival, []).append(figures)
            for contender, runs in ours.items():
                if figures := self._ours(suite, f"{name}-{seed}", images, contender, seed):
                    runs.append(figures)
        for contender, runs in (ours | rivals).items():
            _print_figures(contender, runs)
        counts = {len(runs) for runs in (ours | rivals).values()}
        if counts != {len(suite.seeds)} or (suite.rivals and not rivals):
            return {f"{name}: all its runs are made": False}
        floors = suite.floors(Results(ours, rivals))
        return {f"{name}: {floor}": met for floor, met in floors.items()}

    def _rivals(self, suite: Suite, name: str, images: ImageSet) -> dict[str, Figures]:
        file = self._out / "rivals" / f"{name}.json"
        if suite.rivals and self._is_due(file):
            write_text(file, json.dumps(suite.rivals(images, self._features), indent=2))
        return _read(file)

    def _ours(
        self, suite: Suite, name: str, images: ImageSet, contender: str, seed: int
    ) -> Figures:
        file = self._out / "ours" / f"{name}-{contender}.json"
        if self._is_due(file):
            folder = file.with_suffix("")
            shutil.rmtree(folder, ignore_errors=True)
            # Seed 0 is the default, and one suite promises to give no override.
            overrides = [*suite.contenders[contender], *([f"seed={seed}"] if seed else [])]
            write_text(file, json.dumps(suite.ours(images, folder, *overrides), indent=2))
        return _read(file)

    def _is_due(self, file: Path) -> bool:
        name = f"{file.parent.name}/{file.stem}"
        return not file.exists() and any(fnmatch(name, pattern) for pattern in self._only)


def _read(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


def _print_figures(contender: str, runs: Sequence[Figures]) -> None:
    """Print each figure's mean, and its value for each seed."""
    print(f"  {contender}{'' if runs else ': not run'}")
    for figure in runs[0] if runs else ():
        values = np.array([run[figure] for run in runs], dtype=float)
        each = f" ({', '.join(f'{value:.4g}' for value in values)})" if runs[1:] else ""
        print(f"    {figure}: {values.mean():.4g}{each}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.user_data", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*SUITES, "all"])
    parser.add_argument("--images", type=Path, required=True, help="CIFAR-10's train/ and test/")
    parser.add_argument(
        "--labels",
        type=Path,
        nargs="+",
        required=True,
        help="cifar10n-worst.csv.gz and cifar10n-random1.csv.gz, or their folder",
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        help="make only these, as in 'rivals/*' 'ours/*-0-*'",
    )
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["FEDLTF_CACHE"] = str(out / "cache")
    print(machine(), flush=True)
    bench = Bench(Cifar(arguments.images, arguments.labels), out, arguments.only)
    floors: dict[str, bool] = {}
    for suite in SUITES if "all" in arguments.suites else arguments.suites:
        for name in SUITES[suite].sets:
            floors |= bench.judge(SUITES[suite], name)
    print()
    return verdict(floors)


if __name__ == "__main__":
    sys.exit(main())
