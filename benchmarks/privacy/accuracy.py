"""What differential privacy costs in accuracy on CIFAR-10N `worst`, at 20 sites.

The noise is never seeded, so each private run is repeated. Features are kept in FEDLTF_CACHE, and
only the first run of each kind computes them.
"""

import argparse
import csv
import gzip
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.measure import machine, suspects_in, timed_run, verdict
from fedltf_core.events import format_table

ALL_IMAGES = 50_000
PROBE = (
    *("method=fedltf_plus", "finetune.rounds=0", "partition.sites=20", "report.draw=false"),
    *("model=pretrained", "model.name=timm/resnet18.a1_in1k", "model.input_size=128"),
    *("data.image_size=32", "data.channels=3", "data.near_duplicates=false"),
    "data.classes=airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
)
SECURE = "privacy.secure_aggregation=true"
VARIANTS = {
    "none": (SECURE,),
    "3": ("privacy.epsilon=3", SECURE),
    "1": ("privacy.epsilon=1", SECURE),
    "3-without-secure-sums": ("privacy.epsilon=3",),
}
MOST_POINTS_LOST = {"3": 2.5, "1": 4.0}


def suspect_precision(folder: Path, labels: Path) -> float:
    """Return the percentage that are wrong among as many of the highest scores as there are."""
    with gzip.open(labels, "rt") as file:
        is_wrong = {row["path"]: row["label"] != row["true_label"] for row in csv.DictReader(file)}
    rows = sorted(suspects_in(folder), key=lambda row: -float(row["score"]))
    wrong = [is_wrong[row["path"]] for row in rows]
    return 100 * fmean(wrong[: sum(wrong)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="holds train/ and test/")
    parser.add_argument("--labels", type=Path, required=True, help="holds cifar10n-worst.csv.gz")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--draws", type=int, default=3, help="of the noise, for each setting")
    parser.add_argument("--sizes", type=int, nargs="+", default=[ALL_IMAGES, 5000, 1000])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[1:])
    parser.add_argument("--override", action="append", default=[], help="for every run")
    arguments = parser.parse_args()
    labels = arguments.labels / "cifar10n-worst.csv.gz"
    data = ["data=table", f"data.path={arguments.images}", f"data.labels={labels}"]
    data.append(f"data.test={arguments.images / 'test'}")

    rows, targets = [], {}
    for size in arguments.sizes:
        scores: dict[str, list[float]] = {}
        for name in ("none", *arguments.variants):
            privacy, is_private = VARIANTS[name], name != "none"
            draws = range(arguments.draws if is_private else 1)
            folders = [arguments.out / f"{size}-epsilon-{name}-{draw}" for draw in draws]
            overrides = (*data, *PROBE, f"data.train_images={size}", *privacy, *arguments.override)
            runs = [timed_run(folder, *overrides) for folder in folders]
            scores[name] = each = [run.summary["test_accuracy"] for run in runs]
            lost = scores["none"][0] - fmean(each)
            spread = f"{min(each):.1f} to {max(each):.1f}" if is_private else ""
            precision = f"{suspect_precision(folders[0], labels):.1f}"
            rows.append([f"{size:,}", name, f"{fmean(each):.1f}", spread, f"{lost:.1f}", precision])
            if size == ALL_IMAGES and (most := MOST_POINTS_LOST.get(name)):
                met = scores["none"][0] - min(each) <= most
                targets[f"every draw at epsilon {name} within {most} points"] = met
    header = ["Images", "Epsilon", "Accuracy", "Range", "Points lost", "Wrong among suspects"]
    print(f"\n{machine()}\n{format_table(header, rows)}")
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
