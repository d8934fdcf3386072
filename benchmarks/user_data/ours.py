"""FedLTF's side, through its public interface. It sees only copies that are named by their row."""

import json
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import fedltf
from benchmarks.measure import suspects_in
from benchmarks.user_data.features import BACKBONE, IMAGE_SIZE
from benchmarks.user_data.image_sets import ImageSet
from benchmarks.user_data.scores import Figures, accuracy_figures, flag_figures, wrong_among_top_k

RESNET = (
    *(f"model.name={BACKBONE}", f"data.image_size={IMAGE_SIZE}"),
    *("finetune.rounds=0", "report.draw=false"),  # The rivals' backbone is frozen too.
)
LEAKED_IMAGES = 200

_LEAK_SIZES = (24, 28, 32, 48, 64, 100, 224)
_LEAK_FILTERS = ("NEAREST", "BOX", "BILINEAR", "BICUBIC", "LANCZOS")
_LEAK_QUALITIES = (50, 60, 75, 85, 95, None)  # None stands for PNG.


def accuracy(images: ImageSet, folder: Path, *overrides: str) -> Figures:
    """Score the model on the test images, and by site against its labels, beside its own fit."""
    summary = _train(images, folder, *overrides, f"data.test={folder / 'test'}").summary
    recall = {each["name"]: each["recall"] for each in summary["per_class"]}
    figures = accuracy_figures(recall, images)
    if len(summary["sites"]) > 1:
        for site in summary["sites"]:
            figures |= {f"{site['name']} {key}": site[key] for key in ("alone", "federated")}
    return figures | {"seconds": summary["seconds"]}


def flags(images: ImageSet, folder: Path, *overrides: str) -> Figures:
    """Score the flags of suspects.csv, and give the range of the share of wrong labels."""
    summary, run = _train(images, folder, *overrides)
    flagged = np.zeros(len(images.paths), dtype=bool)
    flagged[[_row(each["path"]) for each in suspects_in(run) if each["flagged"] == "true"]] = True
    (site,) = summary["sites"]
    low, high = (100 * end for end in site["estimated_noise_range"] or (np.nan, np.nan))
    return flag_figures(flagged, images) | {"range from": low, "range to": high}


def ranking(images: ImageSet, folder: Path, *overrides: str) -> Figures:
    summary, run = _train(images, folder, *overrides)
    assert len(summary["sites"]) == 1  # So its list, which is worst first, ranks every image.
    worst_first = [_row(each["path"]) for each in suspects_in(run)]
    return {
        "wrong in the top k": wrong_among_top_k(worst_first, images),
        "seconds": summary["seconds"],
    }


def leaks(images: ImageSet, folder: Path, *overrides: str) -> Figures:
    """Add changed copies of training images to the test set, and see what `fedltf check` lists."""
    images.write(folder)
    honest = len(images.test_paths)
    _add_leaks(images, folder / "test")
    data = ("data=folder", f"data.path={folder / 'images'}", f"data.test={folder / 'test'}")
    command = [sys.executable, "-m", "fedltf", "check", "--json", *data, *overrides]
    answer = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    (folder / "check.json").write_bytes(answer)
    problems = json.loads(answer)["problems"]
    in_test = {_row(each["path"]) for each in problems if each["problem"].startswith("leaked")}
    in_training = {each["path"] for each in problems if each["problem"].startswith("near-dup")}
    return {
        "found": 100 * sum(row >= honest for row in in_test) / LEAKED_IMAGES,
        "false alarms in the test set": 100 * sum(row < honest for row in in_test) / honest,
        "false alarms in training": 100 * len(in_training) / len(images.paths),
    }


def _add_leaks(images: ImageSet, test: Path) -> None:
    """Copy the first training images, each at another mix of size, filter and format.

    The three lists have coprime lengths, so no mix comes twice.
    """
    mixes = zip(cycle(_LEAK_SIZES), cycle(_LEAK_FILTERS), cycle(_LEAK_QUALITIES))
    for row, (side, resampling, quality) in enumerate(islice(mixes, LEAKED_IMAGES)):
        with Image.open(images.root / images.paths[row]) as image:
            copy = image.resize((side, side), Image.Resampling[resampling])
        name = f"{len(images.test_paths) + row:05}.{'jpg' if quality else 'png'}"
        copy.save(test / images.true_labels[row] / name, quality=quality)


def _train(images: ImageSet, folder: Path, *overrides: str) -> fedltf.RunResult:
    images.write(folder)
    return fedltf.train(folder / "images", *overrides, f"output_dir={folder / 'run'}", quiet=True)


def _row(path: str) -> int:
    return int(Path(path).stem)
