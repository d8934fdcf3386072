"""Check what a released model promises, on the real sets of `benchmarks.probe`.

Every run is kept in --out and is not made again. The models are scored on the features that those
runs have cached.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import Tensor

import fedltf
from benchmarks.measure import machine, verdict
from benchmarks.probe.cases import Case, Draw, Mask
from benchmarks.probe.contenders import cached_features
from benchmarks.user_data.ours import RESNET
from fedltf_core.images.near_duplicates import cluster_near_duplicates
from fedltf_core.storage.model_file import read_calibration, read_model
from fedltf_core.unfamiliar import Axes

SETS = ("pacs", "elpv", "tiles")
BACKBONES = {
    "resnet18": RESNET,
    "dinov2": ("model.name=facebook/dinov2-small", "data.image_size=224", *RESNET[2:]),
}

Floors = Iterator[tuple[str, bool]]


@dataclass(frozen=True)
class Bench:
    data: Path
    out: Path
    seeds: Sequence[int]
    backbone: str = "resnet18"

    def case(self, name: str, seed: int) -> Case:
        """`elpv-wrong` has 15% wrong labels, and `pacs-wrong` 60% among the cartoons."""
        draw = Draw(self.data, seed)
        case = draw.real(name.removesuffix("-wrong"))
        if name.endswith("-wrong"):
            case = draw.wrong(case, 0.15) if "elpv" in name else draw.wrong(case, 0.6, ("cartoon",))
        return case

    def run(self, name: str, case: Case) -> Path:
        folder = self.out / self.backbone / name
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            os.environ["FEDLTF_CACHE"] = str(self._cache)
            overrides = (*BACKBONES[self.backbone], "data.channels=3", f"output_dir={folder}/run")
            fedltf.train(case.write(folder / "images"), *overrides, quiet=True)
            shutil.rmtree(folder / "images")
            (folder / "done").touch()
        return folder / "run"

    def runs(self, name: str) -> list[tuple[int, Case, Path]]:
        cases = {seed: self.case(name, seed) for seed in self.seeds}
        return [(seed, case, self.run(f"{name}-{seed}", case)) for seed, case in cases.items()]

    def features(self, case: Case) -> Tensor:
        return torch.tensor(cached_features(case, self._cache))

    @torch.no_grad()
    def logits(self, model: Path, case: Case) -> Tensor:
        logits: Tensor = read_model(model)[0].head(self.features(case))
        return logits

    def unfamiliar(self, run: Path, case: Case) -> Mask:
        predicted = self.logits(run, case).argmax(dim=1)
        return _axes(run).are_unfamiliar(self.features(case), predicted).numpy()

    def scores(self, model: Path, case: Case) -> tuple[float, float]:
        """Return the plain and the balanced accuracy on the case's test images."""
        case = case[case.tested]
        predicted = np.array(_summary(model)["classes"])[self.logits(model, case).argmax(dim=1)]
        plain = float(np.mean(predicted == case.true))
        return 100 * plain, 100 * balanced_accuracy_score(case.true, predicted)

    @property
    def _cache(self) -> Path:
        return self.out / f"cache-{self.backbone}"


def _summary(model: Path) -> dict[str, Any]:
    run = model.parents[1] if model.parent.name == "sites" else model
    return dict(json.loads((run / "summary.json").read_bytes()))


def _axes(run: Path) -> Axes:
    axes = read_calibration(run).axes
    assert axes
    return axes


def thresholds(bench: Bench) -> Floors:
    for name, (low, high) in {"elpv": (92, 98), "elpv-wrong": (90, 99)}.items():
        found, alarms = [], []
        for _, case, run in bench.runs(name):
            model, new = fedltf.load_model(run), case[case.tested]
            probs = bench.logits(run, new).softmax(dim=1)[:, model.classes.index("defect")].numpy()
            raised = probs >= model.threshold("defect", 0.95)
            found.append(100 * raised[new.true == "defect"].mean())
            alarms.append(100 * raised[new.true != "defect"].mean())
        said = f"{fmean(found):.1f} ({_listed(found)}), with {fmean(alarms):.0f}% false alarms"
        yield f"{name}: {low} to {high}% of the defects: {said}", low <= fmean(found) <= high


def unfamiliar(bench: Bench) -> Floors:
    for each in (replace(bench, backbone=backbone) for backbone in BACKBONES):
        runs = {name: each.runs(name) for name in SETS}
        for name in SETS:
            title, models = f"{each.backbone} on {name}", [run for *_, run in runs[name]]
            for other in sorted(set(SETS) - {name}):
                share = 100 * fmean(each.unfamiliar(x, runs[other][0][1]).mean() for x in models)
                yield f"{title}: 95% of {other} get no label: {share:.1f}", share >= 95
            tests = [case[case.tested] for _, case, _ in runs[name]]
            lost = np.concatenate(list(map(each.unfamiliar, models, tests)))
            parts = [np.concatenate([getattr(x, key) for x in tests]) for key in ("true", "sites")]
            worst, part = max(
                (lost[x == y].mean(), y) for x in parts for y in np.unique(x).tolist()
            )
            yield f"{title}: at most 2% lose theirs: {100 * lost.mean():.1f}", lost.mean() <= 0.02
            yield f"{title}: at most 5% of a part: {100 * worst:.1f} of {part}", worst <= 0.05


def membership(bench: Bench) -> Floors:
    for name in SETS:
        for size in (100, 1000):  # The tiles have only about 940 to train on.
            areas = []
            for seed, whole, _ in bench.runs(name):
                members = whole[~whole.tested][np.arange(min(size, (~whole.tested).sum()))]
                axes = _axes(bench.run(f"{name}-{size}-{seed}", members))
                near, far = (
                    axes.distances(bench.features(x)) for x in (members, whole[whole.tested])
                )
                areas.append(
                    roc_auc_score([0] * len(near) + [1] * len(far), torch.cat([near, far]))
                )
            said = f"{name}, {size} images: the membership AUC is at most 0.6: {fmean(areas):.3f}"
            yield said, fmean(areas) <= 0.6


def sites(bench: Bench) -> Floors:
    for name in ("pacs", "pacs-wrong", "elpv"):
        for site in np.unique(bench.case(name, 0).sites).tolist():
            rows = []
            for seed, case, run in bench.runs(name):
                own = case[case.sites == site]
                key = name if site == "cartoon" else name.removesuffix("-wrong")
                models = (bench.run(f"{key}-only-{site}-{seed}", own), run, run / "sites" / site)
                (said,) = (each for each in _summary(run)["sites"] if each["name"] == site)
                plain, balanced = zip(*(bench.scores(each, own) for each in models), strict=True)
                rows.append([said["alone"] - plain[0], said["federated"] - plain[1], *balanced])
            gap = np.abs(np.array(rows)[:, :2]).max()
            alone, shared, chosen = np.mean(rows, axis=0)[2:]
            yield f"{name}, {site}: alone and federated are within 3: {gap:.2f}", gap <= 3
            figures = f"{chosen:.1f}, against {alone:.1f} alone and {shared:.1f} shared"
            least = 0 if (name, site) == ("pacs-wrong", "cartoon") else -1
            met = chosen - max(alone, shared) > least
            yield f"{name}, {site}: the chosen model leads by over {least}: {figures}", met


def new_sites(bench: Bench) -> Floors:
    seed, case, run = bench.runs("pacs")[0]
    for site in _summary(run)["sites"]:
        is_own = case.sites == site["name"]
        others = bench.run(f"pacs-without-{site['name']}-{seed}", case[~is_own])
        truth, _ = bench.scores(others, replace(case, tested=is_own & ~case.tested))
        said = (
            f"{site['as_new_site']:.1f}, by hand {truth:.1f}; else {site['holdout_agreement']:.1f}"
        )
        yield (
            f"{site['name']} as a new site, within 3: {said}",
            abs(site["as_new_site"] - truth) <= 3,
        )


def digits(bench: Bench) -> Floors:
    mnist = np.load(bench.data / "mnist.npz")
    train, test = mnist["x_train"], mnist["x_test"]
    copies = cluster_near_duplicates(np.concatenate([train, test])[:, None]).copies
    leaked = int(np.isin(copies[len(train) :], copies[: len(train)]).sum())
    yield f"at most 20 of MNIST's test digits are called leaked: {leaked}", leaked <= 20


def _listed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.1f}" for value in values)


PARTS: dict[str, Callable[[Bench], Floors]] = {
    part.__name__: part for part in (thresholds, unfamiliar, membership, sites, new_sites, digits)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "all"])
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    arguments = parser.parse_args()
    print(machine(), flush=True)
    bench = Bench(arguments.data.resolve(), arguments.out.resolve(), arguments.seeds)
    parts = PARTS if "all" in arguments.parts else arguments.parts
    return verdict(dict(floor for part in parts for floor in PARTS[part](bench)))


if __name__ == "__main__":
    sys.exit(main())
