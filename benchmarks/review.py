"""Play a reviewer who knows the true labels, and measure what the reviews gain.

A quarter of 10,000 CIFAR-10N images at 5 sites are reviewed in five batches, with a new run after
each. Every result is kept in --out and is not made again. It needs the extra `pretrained`.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import fedltf
from benchmarks.measure import machine, suspects_in, verdict
from benchmarks.user_data.image_sets import CLASSES, Cifar, ImageSet, Recipe
from benchmarks.user_data.ours import RESNET
from fedltf.review.results import Goal, review_order
from fedltf.review.spot_check import draw_spot_check, score_spot_check
from fedltf_core.storage.files import write_text
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import REVIEWS_FILE, Kind, Review, now, write_reviews

RECIPE = Recipe(
    dict.fromkeys(CLASSES, 1000),
    "worst",
    sites={f"site-{number}": 2000 for number in range(5)},
    test_images=1000,
)
BATCHES, REVIEWED_SHARE = 5, 0.25
SPOT_CHECKS, SPOT_CHECK_IMAGES = 200, 100
SMALL = replace(RECIPE, counts=dict.fromkeys(CLASSES, 150), sites={"north": 900, "south": 600})
SMALL_CHECKS, SMALL_CHECK_IMAGES = 20, 30
ORDERS: dict[str, Goal | None] = {"labels": "labels", "model": "model", "random": None}

Result = dict[str, Any]


class Bench:
    """One draw of the images. FedLTF sees only copies that are named by their row."""

    def __init__(self, images: ImageSet, folder: Path, seed: int) -> None:
        self._images, self._folder, self._seed = images, folder, seed
        self._batch_size = round(REVIEWED_SHARE * len(images.paths) / BATCHES)

    def baseline(self, labels: str) -> Result:
        """Train on the `noisy` or the `clean` labels, without a review."""
        return self._kept(labels, lambda: self._trained(labels, [], labels))

    def batches(self, order: str) -> list[Result]:
        """Review a batch and train again, five times over."""
        results = [self.baseline("noisy")]
        for number in range(1, BATCHES + 1):
            name = f"{order}-{number}"
            results.append(self._kept(name, partial(self._batch, name, order, results[-1])))
        return results[1:]

    def spot_checks(self) -> Result:
        return self._kept("spot-checks", self._spot_checks)

    def flags_after_spot_checks(self) -> Result:
        return self._kept("flags", self._flags_after_spot_checks)

    def times(self) -> Result:
        return self._kept("times", self._times)

    def _batch(self, name: str, order: str, last: Result) -> Result:
        predictions = self._predictions(last["run"])
        if goal := ORDERS[order]:
            rows = review_order(predictions, goal, set(last["reviewed"]))
        else:
            shuffled = np.random.default_rng(self._seed).permutation(len(predictions)).tolist()
            rows = shuffled[len(last["reviewed"]) :]
        rows = last["reviewed"] + rows[: self._batch_size]
        return self._trained(name, self._answers(predictions, rows)) | {"reviewed": rows}

    def _trained(self, name: str, reviews: Sequence[Review], labels: str = "noisy") -> Result:
        data, overrides = self._data(labels), []
        if reviews:
            write_reviews(file := self._folder / f"{name}.csv", reviews)
            overrides.append(f"data.reviews={file}")
        summary, run = fedltf.train(
            data / "images",
            f"data.test={data / 'test'}",
            *overrides,
            *self._settings(name),
            quiet=True,
        )
        suspects, truth = suspects_in(run), self._images.true_labels
        wrong = [_row(s["path"]) for s in suspects if s["given_label"] != truth[_row(s["path"])]]
        flagged = {each["path"] for each in suspects if each["flagged"] == "true"}
        sites = self._images.sites
        return {
            "run": name,
            "reviewed": [],
            "accuracy": summary["test_accuracy"],
            "corrected": sum(review.decision == "relabel" for review in reviews),
            "flagged again": sum(review.path in flagged for review in reviews),
            "still wrong": [
                float((sites[wrong] == site["name"]).sum() / site["images"])
                for site in summary["sites"]
            ],
            "estimates": [site["estimated_noise_rate"] for site in summary["sites"]],
            "ranges": [site["estimated_noise_range"] for site in summary["sites"]],
        }

    def _spot_checks(self) -> Result:
        """Train without a test set, as a user who needs a spot check does."""
        data = self._data("noisy")
        run = fedltf.train(data / "images", *self._settings("held-out"), quiet=True).folder
        tested = sorted(data.glob("test/*/*"))
        predicted = fedltf.load_model(run).predict(tested)
        truths = {
            "accuracy": 100
            * fmean(name == file.parent.name for name, file in zip(predicted, tested, strict=True)),
            "wrong_labels": 100 * float(self._images.is_wrong.mean()),
        }
        predictions, held = self._predictions("held-out"), dict.fromkeys(truths, 0)
        for seed in range(SPOT_CHECKS):
            rows = draw_spot_check(predictions, SPOT_CHECK_IMAGES, seed)
            answers = self._answers(predictions, rows, "spot_check")
            check = score_spot_check(predictions, dict(zip(rows, answers, strict=True)))
            assert check is not None
            intervals = check.interval, 100 * np.array(check.noise_interval)
            for (figure, truth), (low, high) in zip(truths.items(), intervals, strict=True):
                held[figure] += bool(low <= truth <= high)
        return {"true": truths, "held": {k: 100 * n / SPOT_CHECKS for k, n in held.items()}}

    def _flags_after_spot_checks(self) -> Result:
        """Train again after each small check. Only the images that it left alone are compared."""
        images, file = self._data("noisy") / "images", self._folder / "answers.csv"

        def flagged(run: str, *overrides: str) -> set[int]:
            folder = fedltf.train(images, *self._settings(run), *overrides, quiet=True).folder
            return {_row(each["path"]) for each in suspects_in(folder) if each["flagged"] == "true"}

        first, shares = flagged("first"), []
        predictions = self._predictions("first")
        for seed in range(SMALL_CHECKS):
            rows = draw_spot_check(predictions, SMALL_CHECK_IMAGES, seed)
            write_reviews(file, self._answers(predictions, rows, "spot_check"))
            before = first - {_row(predictions.paths[row]) for row in rows}
            after = flagged("again", f"data.reviews={file}")
            shares.append([self._images.is_wrong[list(each)].mean() for each in (before, after)])
        return dict(zip(("before", "after"), (100 * np.mean(shares, axis=0)).tolist(), strict=True))

    def _times(self) -> Result:
        """Time two commands from an empty cache. No test set adds to the first run's work."""
        shutil.rmtree(cache := self._folder / "empty-cache", ignore_errors=True)
        images, first = self._data("noisy") / "images", self._folder / "first"
        times = {"first": _timed(cache, images, *self._settings("first"))}
        predictions = self._predictions("first")
        rows = review_order(predictions, "labels")[: self._batch_size]
        write_reviews(first / REVIEWS_FILE, self._answers(predictions, rows))
        times["again"] = _timed(cache, images, "--from", first, self._output_dir("again"))
        summary = json.loads((self._folder / "again" / "summary.json").read_bytes())
        assert sum(site["reviewed"] for site in summary["sites"]) == len(rows)
        return times

    def _answers(
        self, predictions: Predictions, rows: Iterable[int], kind: Kind = "suspect"
    ) -> list[Review]:
        """Return the rows that the page would write for a reviewer who is always right."""
        reviews = []
        for row in rows:
            path, digest = predictions.paths[row], predictions.digests[row]
            label = str(self._images.true_labels[_row(path)])
            kept = label == predictions.classes[predictions.given[row]]
            reviews.append(Review(path, label, "keep" if kept else "relabel", kind, digest, now()))
        return reviews

    def _predictions(self, run: str) -> Predictions:
        sites = sorted((self._folder / run / "sites").iterdir())
        return Predictions.join([Predictions.load(site) for site in sites])

    def _settings(self, run: str) -> list[str]:
        return [*RESNET, f"seed={self._seed}", self._output_dir(run)]

    def _output_dir(self, run: str) -> str:
        shutil.rmtree(self._folder / run, ignore_errors=True)  # What a cut left of it.
        return f"output_dir={self._folder / run}"

    def _data(self, labels: str) -> Path:
        if not (folder := self._folder / f"{labels}-data").exists():
            images = self._images
            if labels == "clean":
                images = replace(images, given_labels=images.true_labels)
            images.write(unfinished := folder.with_suffix(".part"))
            unfinished.rename(folder)
        return folder

    def _kept(self, name: str, make: Callable[[], Result]) -> Result:
        if not (file := self._folder / f"{name}.json").exists():
            write_text(file, json.dumps(make()))
        return dict(json.loads(file.read_bytes()))


def _row(path: str) -> int:
    return int(Path(path).stem)


def _timed(cache: Path, *arguments: str | Path) -> dict[str, float]:
    """Run `fedltf train` as a process of its own. Return its seconds, start-up included."""

    def clocks() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.monotonic(), usage.ru_utime + usage.ru_stime

    started, environment = clocks(), os.environ | {"FEDLTF_CACHE": str(cache)}
    command = [sys.executable, "-m", "fedltf", "train", *map(str, arguments)]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    wall, processor = np.subtract(clocks(), started).tolist()
    return {"wall": wall, "processor": processor}


def _errors(result: Result) -> list[float]:
    """Return each site's estimate less its true share. An estimate that is withheld is a miss."""
    pairs = zip(result["estimates"], result["still wrong"], strict=True)
    return [np.inf if estimate is None else estimate - true for estimate, true in pairs]


def _printed(result: Result) -> Result:
    errors, pairs = _errors(result), zip(result["ranges"], result["still wrong"], strict=True)
    print(
        f"  {result['run']:9} accuracy {result['accuracy']:.2f}, corrected {result['corrected']:4},"
        f" still wrong {fmean(result['still wrong']):.3f}, error of the estimate "
        f"{fmean(errors):+.3f} (worst site {max(errors, key=abs):+.3f}), in range at "
        f"{sum(low <= true <= high for (low, high), true in pairs)} sites",
        flush=True,
    )
    return result


def loop(benches: Sequence[Bench]) -> dict[str, bool]:
    """Judge accuracies and corrections by their means over the seeds, and the rest by the worst."""
    ends: dict[str, list[Result]] = {name: [] for name in ("noisy", "clean", *ORDERS)}
    batches: list[Result] = []
    for bench in benches:
        for name, results in ends.items():
            if name in ORDERS:
                batches += map(_printed, bench.batches(name))
            results.append(batches[-1] if name in ORDERS else _printed(bench.baseline(name)))
        print()
    accuracy, corrected = (
        {name: fmean(result[figure] for result in results) for name, results in ends.items()}
        for figure in ("accuracy", "corrected")
    )
    times = corrected["labels"] / corrected["random"]
    gain = (accuracy["model"] - accuracy["noisy"]) / (accuracy["clean"] - accuracy["noisy"])
    lead = accuracy["model"] - accuracy["random"]
    again = sum(result["flagged again"] for result in batches)
    overall = max(abs(fmean(_errors(result))) for result in batches)
    by_site = max(abs(error) for result in batches for error in _errors(result))
    return {
        f"labels corrects at least twice as many as random: {times:.2f} times": times >= 2,
        f"model gains at least 75% of what clean labels gain: {gain:.0%}": gain >= 0.75,
        f"model beats random: {lead:+.2f} points": lead > 0,
        f"no reviewed image is flagged again: {again}": again == 0,
        f"the federation's estimate is always within 0.06: {overall:.3f}": overall <= 0.06,
        f"each site's estimate is always within 0.06: {by_site:.3f}": by_site <= 0.06,
    }


def spot_checks(benches: Sequence[Bench]) -> dict[str, bool]:
    results = [bench.spot_checks() for bench in benches]
    print(*results, sep="\n")
    held = fmean(result["held"]["accuracy"] for result in results)
    return {f"at least 92% of the intervals hold the true accuracy: {held:.1f}%": held >= 92}


def flags(benches: Sequence[Bench]) -> dict[str, bool]:
    results = [bench.flags_after_spot_checks() for bench in benches]
    before, after = (fmean(result[key] for result in results) for key in ("before", "after"))
    return {f"as many flags are right after a check: {before:.2f}%, {after:.2f}%": after >= before}


def retraining(benches: Sequence[Bench]) -> dict[str, bool]:
    """Processor time decides, since other work on the machine changes it least."""
    print(times := benches[0].times())
    share = times["again"]["processor"] / times["first"]["processor"]
    return {f"training again takes at most a fifth of the first run: {share:.1%}": share <= 0.2}


PARTS = {"loop": loop, "spot-checks": spot_checks, "flags": flags, "retraining": retraining}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.review", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*PARTS, "all"])
    parser.add_argument("--images", type=Path, required=True, help="CIFAR-10's train/ and test/")
    parser.add_argument(
        "--labels", type=Path, required=True, help="cifar10n-worst.csv.gz, or its folder"
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws a set")
    arguments = parser.parse_args()
    out, cifar = arguments.out.resolve(), Cifar(arguments.images, [arguments.labels])
    os.environ["FEDLTF_CACHE"] = str(out / "cache")
    print(machine(), flush=True)
    floors: dict[str, bool] = {}
    for part in PARTS if "all" in arguments.parts else arguments.parts:
        recipe, name = (SMALL, "small") if part == "flags" else (RECIPE, "seed")
        seeds = arguments.seeds
        floors |= PARTS[part]([Bench(recipe.draw(cifar, n), out / f"{name}-{n}", n) for n in seeds])
    return verdict(floors)


if __name__ == "__main__":
    sys.exit(main())
