"""Run `fedltf train` on real sets, beside an earlier checkout and scikit-learn.

All three have the same cached features. Every result is kept in --out and is not made again, so
several commands with different --seeds can share the work.
"""

import argparse
import copy
import json
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from benchmarks.measure import machine, verdict
from benchmarks.probe.cases import CASES, COMPARED, SKEWED, Case, Draw
from benchmarks.probe.contenders import Checkout, Result, scikit_learn
from fedltf_core.storage.files import write_text

HERE = Path(__file__).resolve().parents[2]
VARIANTS = {
    "ours": (),
    "blind": ("probe.weigh_sites=false",),
    "no-look-alikes": ("data.look_alikes=false",),
    "secure": ("privacy.secure_aggregation=true",),
}

Floors = dict[str, bool]


class Bench:
    """A contender is `earlier`, `scikit-learn` or one of VARIANTS."""

    def __init__(self, data: Path, earlier: Path, out: Path, seeds: Sequence[int]) -> None:
        self._data, self._earlier, self._out, self._seeds = data, earlier, out, seeds
        self._checkout = cache(partial(Checkout, cache=out / "cache"))

    def with_seeds(self, count: int) -> "Bench":
        """Return the same bench with only its first seeds."""
        fewer = copy.copy(self)
        fewer._seeds = self._seeds[:count]
        return fewer

    def results(self, name: str, contender: str = "ours") -> list[Result]:
        """Return one for each seed."""
        files = [self._out / contender / f"{name}-{seed}.json" for seed in self._seeds]
        for seed, file in zip(self._seeds, files, strict=True):
            if not file.exists():
                case = CASES[name](Draw(self._data, seed))
                write_text(file, json.dumps(self._run(case, contender, file.with_suffix(""))))
        return [json.loads(file.read_bytes()) for file in files]

    def mean(self, name: str, figure: str, contender: str = "ours") -> float:
        """Average a figure of the results, or else of the runs' summaries."""
        results = self.results(name, contender)
        return fmean(
            each[figure] if figure in each else each["summary"][figure] for each in results
        )

    def count(self, name: str, holds: Callable[[Result], bool]) -> tuple[str, bool]:
        """Say for how many seeds something holds, and whether for all."""
        held = sum(map(holds, self.results(name)))
        return f"{held} of {len(self._seeds)}", held == len(self._seeds)

    def _run(self, case: Case, contender: str, scratch: Path) -> Result:
        if contender == "scikit-learn":
            return scikit_learn(case, self._out / "cache")
        checkout = self._checkout(self._earlier if contender == "earlier" else HERE)
        return checkout.train(case, scratch, *VARIANTS.get(contender, ()))


def _noise_range(result: Result) -> tuple[float, float]:
    """Return the federation's, as the run's last lines give it."""
    sites = result["summary"]["sites"]
    sizes = [site["images"] for site in sites]
    low, high = (fmean([s["estimated_noise_range"][end] for s in sites], sizes) for end in (0, 1))
    return low, high


def compared(bench: Bench) -> Floors:
    print("Balanced accuracy (wrong among the top suspects): ours, earlier, scikit-learn; reported")
    accuracy, top = (dict[str, list[float]]() for _ in range(2))
    for name in COMPARED:
        accuracy[name] = [
            bench.mean(name, "accuracy", c) for c in ("ours", "earlier", "scikit-learn")
        ]
        if bench.mean(name, "wrong"):
            top[name] = [bench.mean(name, "top", each) for each in ("ours", "earlier")]
        reported = bench.mean(name, "balanced_holdout_agreement")
        print(
            f"  {name:14} {_listed(accuracy[name])}  ({_listed(top.get(name, []))})  {reported:.1f}"
        )
    means, tops = (
        [fmean(column) for column in zip(*x.values(), strict=True)] for x in (accuracy, top)
    )
    print(f"  {'mean':14} {_listed(means)}  ({_listed(tops)})", flush=True)
    least, worst = min((ours - earlier, name) for name, (ours, earlier, _) in accuracy.items())
    lead, ranking = means[0] - means[1], tops[0] - tops[1]
    return {
        f"the mean accuracy is 0.5 above the earlier release: {lead:+.2f}": lead >= 0.5,
        f"no case is more than 2 below it: {least:+.2f} in {worst}": least >= -2,
        f"the top suspects are as often wrong: {ranking:+.2f}": ranking >= 0,
    }


def flags(bench: Bench) -> Floors:
    floors = {}
    for name in ("cifar", "pacs", "4x25", "10x40"):
        flagged = bench.mean(name, "flagged")
        seeds, always = bench.count(name, lambda result: _noise_range(result)[0] < 0.005)
        floors[f"clean {name}: at most 2% flagged: {flagged:.2f}%"] = flagged <= 2
        floors[f"clean {name}: the range holds 0: {seeds}"] = always
    for name in ("4x25-wrong", "10x40-wrong", "tiles-wrong", "whole-tiles-wrong"):
        flagged, found = (bench.mean(name, figure) for figure in ("flagged", "found"))
        print(f"{name}: {flagged:.1f}% of all labels flagged, and {found:.1f}% of the wrong ones")
    name = "whole-tiles-wrong"
    seeds, always = bench.count(
        name, lambda r: _noise_range(r)[0] <= r["wrong"] <= _noise_range(r)[1]
    )
    auroc = bench.mean(name, "auroc")
    return floors | {
        f"tiles wrong as a whole: the range holds the truth: {seeds}": always,
        f"tiles wrong as a whole: the AUROC is at least 0.78: {auroc:.3f}": auroc >= 0.78,
    }


def scores(bench: Bench) -> Floors:
    reported = partial(bench.mean, figure="balanced_holdout_agreement")
    without, given = reported("tiles-ungrouped"), reported("tiles")
    floors = {
        f"tiles without groups score within 8: {without:.1f}, {given:.1f}": abs(without - given)
        <= 8
    }
    for name in ("pacs", "cifar"):
        cost = reported(name, contender="no-look-alikes") - reported(name)
        floors[f"look-alikes cost {name} at most 1: {cost:.2f}"] = cost <= 1

    def holds_chance(result: Result) -> bool:
        low, high = result["summary"]["balanced_interval"]
        return bool(low <= 100 / len(result["summary"]["classes"]) <= high)

    for name in ("shuffled", "shuffled-tiles"):
        seeds, always = bench.count(name, holds_chance)
        floors[f"{name}: the interval holds chance: {seeds}"] = always
    for name in ("pacs-bad-site", "worst-600"):
        pairs = zip(bench.results(name), bench.results(name, "secure"), strict=True)
        gap = max(abs(clear["accuracy"] - secure["accuracy"]) for clear, secure in pairs)
        floors[f"{name}: secure sums are within 0.1: {gap:.2f}"] = gap <= 0.1
    return floors


def sites(bench: Bench) -> Floors:
    true, headline = (bench.mean("confounded", x) for x in ("accuracy", "holdout_agreement"))
    seeds, _ = bench.count("confounded", lambda r: r["summary"]["site_effect"] == "shortcut")
    blind = [bench.mean("confounded", x, "blind") for x in ("accuracy", "holdout_agreement")]
    print(f"confounded: a shortcut is found in {seeds}; blind, true and reported: {_listed(blind)}")
    floors = {
        f"confounded: the true balanced accuracy is at least 66: {true:.1f}": true >= 66,
        f"confounded: the headline is within 10: {headline:.1f}": abs(headline - true) <= 10,
    }
    bench = bench.with_seeds(2)  # These cases are slow, since each has two fits at ten sites.
    for name in SKEWED:
        lead = bench.mean(name, "accuracy") - bench.mean(name, "accuracy", "blind")
        seeds, always = bench.count(name, lambda r: r["summary"]["site_effect"] == "none")
        floors[f"{name}: at most 1 below a blind probe: {lead:+.2f}"] = lead >= -1
        floors[f"{name}: no word of a shortcut: {seeds}"] = always
    return floors


def _listed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


PARTS = {"compared": compared, "flags": flags, "scores": scores, "sites": sites}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.probe", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "all"])
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout to compare with")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    print(machine(), flush=True)
    data, earlier, out = (x.resolve() for x in (arguments.data, arguments.earlier, arguments.out))
    bench, floors = Bench(data, earlier, out, arguments.seeds), Floors()
    for part in PARTS if "all" in arguments.parts else arguments.parts:
        floors |= PARTS[part](bench)
    return verdict(floors)


if __name__ == "__main__":
    sys.exit(main())
