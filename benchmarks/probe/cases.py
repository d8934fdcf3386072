"""The sets that the probe is judged on. A seed draws the test images, the sites and the noise."""

import csv
import shutil
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.user_data.image_sets import CLASSES, Cifar, Strings
from fedltf_core.data.public.catalogue import ASYMMETRIC_MAPS

_CIFAR_PER_CLASS, _TEST_SHARE, _EXCEPTIONS = 800, 0.3, 10

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Case:
    """Every array has shape (images,). A site or a group of "" is none."""

    files: Strings
    true: Strings
    given: Strings
    sites: Strings
    groups: Strings
    tested: Mask

    def __getitem__(self, rows: NDArray[Any]) -> Self:
        return type(self)(*(getattr(self, each.name)[rows] for each in fields(self)))

    def write(self, folder: Path) -> Path:
        """Write copies that are named by their row, and return their table."""
        columns: dict[str, Any] = {
            "path": [f"{row:05}.jpg" for row in range(len(self.files))],
            "label": np.where(self.tested, self.true, self.given),
            "split": np.where(self.tested, "test", "train"),
            "site": self.sites,
            "group": self.groups,
        }
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        folder.mkdir(parents=True)
        for file, name in zip(self.files, columns["path"], strict=True):
            shutil.copyfile(file, folder / name)
        with (table := folder / "labels.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])
        return table


class Draw:
    """`data` holds CIFAR-10's `train/`, cifar10n-worst.csv.gz, `pacs/`, `elpv/` and `tiles/`."""

    def __init__(self, data: Path, seed: int) -> None:
        self._data, self._random = data, np.random.default_rng(seed)

    def cifar(self, labels: str = "true", sites: int = 5) -> Case:
        cifar = Cifar(self._data, [self._data])
        paths = [path for name in CLASSES for path in cifar.paths("train", name)[:_CIFAR_PER_CLASS]]
        true = np.repeat(CLASSES, _CIFAR_PER_CLASS)
        given = true if labels == "true" else [cifar.human_labels(labels)[p] for p in paths]
        dealt = self._random.integers(sites, size=len(paths))
        return self._split(
            [self._data / path for path in paths], true, given, _site_names(dealt), ""
        )

    def real(self, name: str, label: str = "label") -> Case:
        with (self._data / name / "labels.csv").open(newline="") as stream:
            rows = list(csv.DictReader(stream))
        paths, true, sites, groups = (
            [row.get(column, "") for row in rows] for column in ("path", label, "site", "group")
        )
        return self._split([self._data / name / path for path in paths], true, true, sites, groups)

    def _split(self, *columns: Any) -> Case:
        """Shuffle, and test on a share of each class. A group goes whole."""
        files, true, given, sites, groups = (
            np.broadcast_to(np.array(each, dtype=str), len(columns[0])) for each in columns
        )
        units, tested = np.where(groups == "", files, groups), np.zeros(len(files), bool)
        for name in np.unique(true):
            own = self._random.permutation(np.unique(units[true == name]))
            tested |= np.isin(units, own[: round(_TEST_SHARE * len(own))])
        return Case(files, true, given, sites, groups, tested)[self._random.permutation(len(files))]

    def wrong(self, case: Case, rate: float, at: tuple[str, ...] = ()) -> Case:
        """Give a share of the images another class, at those sites or else at all."""
        classes, numbers = np.unique(case.true, return_inverse=True)
        others = (numbers + self._random.integers(1, len(classes), len(numbers))) % len(classes)
        hit = (self._random.random(len(numbers)) < rate) & (np.isin(case.sites, at) | (not at))
        return replace(case, given=np.where(hit, classes[others], case.true))

    def one_way(self, case: Case, rate: float) -> Case:
        pairs = {CLASSES[a]: CLASSES[b] for a, b in ASYMMETRIC_MAPS["cifar10"].items()}
        others = [pairs.get(name, name) for name in case.true.tolist()]
        hit = self._random.random(len(others)) < rate
        return replace(case, given=np.where(hit, others, case.true))

    def shuffled(self, case: Case) -> Case:
        """Deal the labels out anew, one to each group. No test set, so the folds give the score."""
        units = np.where(case.groups == "", case.files, case.groups)
        _, firsts, numbers = np.unique(units, return_index=True, return_inverse=True)
        given = self._random.permutation(case.true[firsts])[numbers]
        return replace(case, given=given, tested=np.zeros_like(case.tested))

    def wrong_tiles(self, rate: float) -> Case:
        """Call a tile sound or defective, and get a share of the tiles wrong as a whole."""
        case = self.real("tiles")
        tiles = self._random.permutation(np.unique(case.groups))
        sound, hit = case.true == "free", np.isin(case.groups, tiles[: round(rate * len(tiles))])
        true, given = (np.where(each, "sound", "defect") for each in (sound, sound ^ hit))
        return replace(case, true=true, given=given, tested=np.zeros_like(sound))

    def confounded(self) -> Case:
        """One site has the defects and the other the sound cells, but for a few of each."""
        case = self.real("elpv")
        kept = case.tested | ((case.sites == "mono") == (case.true == "defect"))
        for site in np.unique(case.sites):
            kept[np.flatnonzero(~kept & (case.sites == site))[:_EXCEPTIONS]] = True
        return case[kept]

    def by_class(self, labels: str, alpha: float | None) -> Case:
        """Deal each true class to 10 sites: by a Dirichlet draw, or else two classes to each."""
        case = self.cifar(labels)
        dealt = np.zeros(len(case.files), int)
        for number, name in enumerate(self._random.permutation(CLASSES)):
            pair = np.isin(np.arange(10), [number, (number + 1) % 10]) / 2
            shares = self._random.dirichlet([alpha] * 10) if alpha else pair
            rows = case.true == name
            dealt[rows] = self._random.choice(10, rows.sum(), p=shares)
        return replace(case, sites=_site_names(dealt))


def _site_names(numbers: NDArray[np.int64]) -> Strings:
    return np.char.add("site-", numbers.astype(str))


def _first(case: Case, counts: Any, *, test: bool = True) -> Case:
    """Keep so many training images of each class, in the order of CLASSES."""
    kept = case.tested & test
    for name, count in zip(CLASSES, counts, strict=False):
        kept[np.flatnonzero(~case.tested & (case.true == name))[: round(count)]] = True
    return case[kept]


def _without_groups(case: Case) -> Case:
    return replace(case, groups=np.full_like(case.groups, ""))


Recipes = dict[str, Callable[[Draw], Case]]

COMPARED: Recipes = {
    "worst": lambda d: d.cifar("worst"),
    "worst-600": lambda d: _first(d.cifar("worst"), [60] * 10),
    "worst-tail": lambda d: _first(d.cifar("worst"), np.geomspace(560, 560 / 30, 10)),
    "symmetric": lambda d: d.wrong(d.cifar(), 0.5),
    "asymmetric": lambda d: d.one_way(d.cifar(), 0.4),
    "two-bad-sites": lambda d: d.wrong(d.cifar(), 0.8, ("site-0", "site-1")),
    "cifar": lambda d: d.cifar(),
    "pacs": lambda d: d.real("pacs"),
    "pacs-bad-site": lambda d: d.wrong(d.real("pacs"), 0.6, ("cartoon",)),
    "elpv": lambda d: d.real("elpv", "grade"),
    "elpv-wrong": lambda d: d.wrong(d.real("elpv", "grade"), 0.2),
    "tiles": lambda d: d.real("tiles"),
    "tiles-wrong": lambda d: d.wrong(d.real("tiles"), 0.2),
}
SKEWED: Recipes = {
    "two-classes": lambda d: d.by_class("true", None),
    "two-classes-worst": lambda d: d.by_class("worst", None),
    "dirichlet": lambda d: d.by_class("true", 0.1),
    "dirichlet-worst": lambda d: d.by_class("worst", 0.1),
}
CASES: Recipes = {
    **COMPARED,
    **SKEWED,
    "4x25": lambda d: _first(d.cifar(sites=1), [25] * 4, test=False),
    "10x40": lambda d: _first(d.cifar(sites=1), [40] * 10, test=False),
    "4x25-wrong": lambda d: d.wrong(_first(d.cifar(sites=1), [25] * 4, test=False), 0.3),
    "10x40-wrong": lambda d: d.wrong(_first(d.cifar(sites=1), [40] * 10, test=False), 0.3),
    "tiles-ungrouped": lambda d: _without_groups(d.real("tiles")),
    "whole-tiles-wrong": lambda d: d.wrong_tiles(0.16),
    "confounded": lambda d: d.confounded(),
    "shuffled": lambda d: d.shuffled(d.real("pacs")),
    "shuffled-tiles": lambda d: d.shuffled(d.real("tiles")),
}
