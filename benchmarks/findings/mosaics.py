"""Pictures of two or three CIFAR-10 images each. Their given findings are CIFAR-10N's labels."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.user_data.image_sets import CLASSES, Cifar

SITES, TRAINED, TESTED = 4, 4000, 2000
_SIDE = 32

Marks = NDArray[np.int64]


@dataclass(frozen=True)
class Mosaics:
    """The training pictures come first. `true` and `given` have shape (pictures, findings)."""

    folder: Path
    true: Marks
    given: Marks

    @classmethod
    def draw(cls, cifar: Cifar, folder: Path, seed: int) -> Self:
        """No image is used twice. The pictures are named by their row."""
        draws, human = np.random.default_rng(seed), cifar.human_labels("worst")
        pools = {
            split: draws.permutation(
                [p for name in CLASSES for p in cifar.paths(split, name)]
            ).tolist()
            for split in ("train", "test")
        }
        true, given = np.zeros((2, TRAINED + TESTED, len(CLASSES)), np.int64)
        folder.mkdir(parents=True, exist_ok=True)
        for row in range(len(true)):
            places = draws.permutation(4)[: draws.integers(2, 4)].tolist()
            paths = [pools["train" if row < TRAINED else "test"].pop() for _ in places]
            for path in paths:
                true[row, CLASSES.index(name := path.split("/")[1])] = 1
                given[row, CLASSES.index(human.get(path, name))] = 1
            if not (file := folder / f"{row:05}.png").exists():
                picture = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), "grey")
                for place, path in zip(places, paths, strict=True):
                    with Image.open(cifar.images / path) as image:
                        picture.paste(image, (_SIDE * (place % 2), _SIDE * (place // 2)))
                picture.save(file)
        return cls(folder, true, given)

    @property
    def files(self) -> list[Path]:
        return [self.folder / f"{row:05}.png" for row in range(len(self.true))]

    def partly_recorded(self) -> Marks:
        """Each site records 6 of the 10 findings, and has -1 for the others."""
        sites, findings = np.arange(len(self.given))[:, None] % SITES, np.arange(len(CLASSES))
        return np.where((findings - (5 * sites) // 2) % len(CLASSES) < 6, self.given, -1)

    def table(self, name: str, marks: Marks) -> Path:
        """Write a column for each finding. The test pictures have their true ones."""
        with (file := self.folder.with_name(f"{self.folder.name}-{name}.csv")).open("w") as stream:
            writer = csv.writer(stream)
            writer.writerow(["path", "site", "split", *CLASSES])
            for row, path in enumerate(self.files):
                place = [f"site-{row % SITES}", "train"] if row < TRAINED else ["", "test"]
                own = marks[row] if row < TRAINED else self.true[row]
                cells = ["" if mark < 0 else mark for mark in own.tolist()]
                writer.writerow([f"{self.folder.name}/{path.name}", *place, *cells])
        return file
