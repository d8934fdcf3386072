"""Sets like those that users have, drawn from CIFAR-10 and the human labels of CIFAR-10N."""

import csv
import gzip
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Strings = NDArray[np.str_]

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# Files from this number on are left for choosing constants.
_REPORTED_FILES = 2500


@dataclass(frozen=True)
class Cifar:
    """`images` holds `{train,test}/<class>/<number>.*`; `labels` names CIFAR-10N's tables."""

    images: Path
    labels: Sequence[Path]

    def paths(self, split: str, name: str) -> list[str]:
        """Return the paths of a class's images, from `images` and in the order of their numbers."""
        files = sorted((self.images / split / name).glob("*.*"))
        if not files:
            raise SystemExit(f"{self.images / split / name} has no image. Check --images.")
        return [f"{split}/{name}/{file.name}" for file in files]

    def human_labels(self, label_set: str) -> Mapping[str, str]:
        """Return, by path, the labels of a set such as `worst`."""
        name = f"cifar10n-{label_set}.csv.gz"
        for given in self.labels:
            if (file := given / name if given.is_dir() else given).name == name and file.is_file():
                return _read_labels(file)
        raise SystemExit(f"{name} is missing. Name it, or its folder, with --labels.")


@cache
def _read_labels(file: Path) -> dict[str, str]:
    with gzip.open(file, "rt", encoding="utf-8") as stream:
        return {row["path"]: row["label"] for row in csv.DictReader(stream)}


@dataclass(frozen=True)
class ImageSet:
    """Training images in a random order, and test images. Labels are class names.

    Attributes:
        root: Where the paths start. A path shows the true class, so no contender may read one.
        sites: Each training image's site; all are "" if there are no sites.
    """

    root: Path
    paths: Strings
    given_labels: Strings
    true_labels: Strings
    sites: Strings
    test_paths: Strings
    test_labels: Strings

    @property
    def is_wrong(self) -> NDArray[np.bool_]:
        return np.asarray(self.given_labels != self.true_labels)

    def write(self, folder: Path) -> None:
        """Write `images/[<site>/]<given label>/<row>.*`, and `test/<label>/<row>.*`."""
        places = zip(self.sites, self.given_labels, strict=True)
        for paths, folders in (
            (self.paths, [folder / "images" / site / label for site, label in places]),
            (self.test_paths, [folder / "test" / label for label in self.test_labels]),
        ):
            for row, (path, place) in enumerate(zip(paths, folders, strict=True)):
                place.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.root / path, place / f"{row:05}{Path(path).suffix}")


@dataclass(frozen=True)
class Recipe:
    """How to draw a set.

    Attributes:
        counts: The training images of each true class.
        labels: With human labels, only images that were given one of the set's classes are drawn.
        wrong_at_random: The share of true labels that are replaced by another class.
        sites: The images of each site, which are dealt at random.
        test_images: For each class.
    """

    counts: Mapping[str, int]
    labels: Literal["true", "worst", "random1"] = "true"
    wrong_at_random: float = 0
    sites: Mapping[str, int] | None = None
    test_images: int = 0

    def draw(self, cifar: Cifar, seed: int) -> ImageSet:
        rng, classes = np.random.default_rng(seed), list(self.counts)
        human = {} if self.labels == "true" else cifar.human_labels(self.labels)
        drawn: list[str] = []
        tested: list[str] = []
        for name, count in self.counts.items():
            pool = cifar.paths("train", name)[: max(_REPORTED_FILES, count)]
            pool = [path for path in pool if human.get(path, name) in classes]
            drawn += rng.choice(pool, count, replace=False).tolist()
            tested += rng.choice(
                cifar.paths("test", name), self.test_images, replace=False
            ).tolist()
        paths = rng.permutation(drawn).tolist()
        true = [_true_class(path) for path in paths]
        given = [human[path] for path in paths] if human else list(true)
        for row in rng.choice(len(paths), round(self.wrong_at_random * len(paths)), replace=False):
            given[row] = rng.choice([name for name in classes if name != true[row]])
        sites = self.sites or {"": len(paths)}
        return ImageSet(
            cifar.images,
            np.array(paths),
            np.array(given),
            np.array(true),
            np.repeat(list(sites), list(sites.values())),
            np.array(tested, dtype=str),
            np.array([_true_class(path) for path in tested], dtype=str),
        )


def _true_class(path: str) -> str:
    return path.split("/")[1]
