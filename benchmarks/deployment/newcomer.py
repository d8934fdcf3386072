"""The README's commands on loopback, against the pilot and an earlier release. Needs root.

Sites hold 300, 150 and 60 of PACS's photographs, paintings and cartoons, of which 12, 4 and 3 are
giraffes. The test set has 60 other images of each class, from the same three kinds.
"""

import argparse
import csv
import json
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedltf
from benchmarks.deployment.network import SITES, Deployment, Machine, machines
from benchmarks.measure import machine, verdict

KINDS, SIZES, RARE_SIZES = ("photo", "art_painting", "cartoon"), (300, 150, 60), (12, 4, 3)
RARE, TESTED = "giraffe", 60
# What the default run chooses, in the words of a release that chose nothing.
SAME_RUN = (
    *("method=fedltf_plus", "model=pretrained", "model.name=facebook/dinov2-small"),
    *("data.image_size=224", "finetune.rounds=0"),
)


def write_images(pacs: Path, out: Path, sites: int, seed: int) -> None:
    rows = list(csv.DictReader((pacs / "labels.csv").read_text().splitlines()))
    rows = [rows[n] for n in np.random.default_rng(seed).permutation(len(rows))]
    places: dict[str, Path] = {}
    for site, kind, size, rare in list(zip(SITES, KINDS, SIZES, RARE_SIZES, strict=True))[:sites]:
        own = [row for row in rows if row["site"] == kind]
        taken = [row for row in own if row["label"] == RARE][:rare]
        taken += [row for row in own if row["label"] != RARE][: size - rare]
        places |= {row["path"]: out / "images" / site / row["label"] for row in taken}
    left = [row for row in rows if row["site"] in KINDS and row["path"] not in places]
    for label in {row["label"] for row in rows}:
        tested = [row["path"] for row in left if row["label"] == label][:TESTED]
        places |= dict.fromkeys(tested, out / "test" / label)
    for path, folder in places.items():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(pacs / path, folder)


def timed(deployment: Deployment, name: str, *overrides: str) -> float:
    """Time the whole command, less the wait for the operators."""
    began, running = time.monotonic(), deployment.train(name, *overrides)
    waited = deployment.approve(lambda: running.process.poll() is not None)
    if running.process.wait():
        raise SystemExit(f"The run failed; see {running.log}.")
    seconds = time.monotonic() - began - waited
    print(f"{name}: {seconds:.0f} s, and {waited:.0f} s for approvals", flush=True)
    return seconds


def two_runs(deployment: Deployment, *overrides: str) -> tuple[float, float]:
    """Time a first run, and one whose sites have their features already."""
    deployment.start_all()
    time.sleep(20)  # Until the workers have loaded, as on a site that has been up for a while.
    seconds = timed(deployment, "first", *overrides), timed(deployment, "again", *overrides)
    deployment.stop_all()
    return seconds


def recalls(model: Path, test: Path) -> dict[str, float]:
    classifier = fedltf.load_model(model)
    return {
        own.name: 100 * classifier.predict(own, answer_all=True).count(own.name) / TESTED
        for own in sorted(test.iterdir())
    }


def against_the_pilot(deployment: Deployment, out: Path) -> dict[str, bool]:
    summary = json.loads((deployment.out / "first" / "summary.json").read_bytes())
    pilot = fedltf.train(out / "images", f"output_dir={out / 'pilot'}", quiet=True)
    ours, theirs = (recalls(run, out / "test") for run in (deployment.out / "first", pilot.folder))
    for name in ours:
        print(f"{name:10} deployed {ours[name]:5.1f}, pilot {theirs[name]:5.1f}")
    scores = (run["balanced_holdout_agreement"] for run in (summary, pilot.summary))
    print("The printed score is {} deployed, and {} in the pilot.".format(*scores))
    return {
        "the run has secure sums": summary["privacy"]["secure_aggregation"],
        "every class has a score": all(x["recall"] is not None for x in summary["per_class"]),
        "each recall is within 4 points of the pilot's": all(
            abs(ours[name] - theirs[name]) <= 4 for name in ours
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="a folder with images/ and labels.csv")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--sites", type=int, choices=(2, 3), default=3)
    parser.add_argument("--seed", type=int, default=0, help="draws the images")
    parser.add_argument("--earlier", type=Path, help="a checkout, whose clear run is timed too")
    arguments = parser.parse_args()
    out, targets = arguments.out.resolve(), dict[str, bool]()
    write_images(arguments.pacs, out, arguments.sites, arguments.seed)
    print(machine(), flush=True)
    with machines(1) as (host,):
        hosts: list[Machine] = [replace(host, address="127.0.0.1")] * (1 + arguments.sites)
        now = two_runs(deployment := Deployment(out / "now", hosts, out / "images"))
        if arguments.earlier:
            old = Deployment(out / "earlier", hosts, out / "images", arguments.earlier.resolve())
            ratios = np.divide(now, two_runs(old, *SAME_RUN))
            print("The two runs take {:.2f} and {:.2f} of the earlier time.".format(*ratios))
            targets["the first run takes at most 1.5 times as long"] = ratios[0] <= 1.5
    return verdict(targets | against_the_pilot(deployment, out))


if __name__ == "__main__":
    sys.exit(main())
