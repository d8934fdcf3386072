"""Partition a pooled data set among simulated sites."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedltf_core.data.dataset import NO_LABEL, Labels, Rows
from fedltf_core.errors import SettingsError
from fedltf_core.settings.groups import PartitionSettings

MIN_IMAGES_PER_SITE = 10
_DRAWS = 100

Partition = Callable[[Labels, PartitionSettings, np.random.Generator, int], list[Rows]]
Draw = Callable[[Labels, PartitionSettings, np.random.Generator], Rows | None]  # Each row's site.


def partition(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> list[Rows]:
    """Return each site's rows. Every row goes to exactly one site."""
    max_sites = len(labels) // MIN_IMAGES_PER_SITE
    if settings.sites > max_sites:
        remedy = f"Set partition.sites to {max_sites} or fewer, or use" if max_sites else "Use"
        raise SettingsError(
            f"{len(labels)} images cannot fill partition.sites={settings.sites} with "
            f"{MIN_IMAGES_PER_SITE} images each. {remedy} more data."
        )
    parts = PARTITIONS[settings.type](labels, settings, generator, MIN_IMAGES_PER_SITE)
    return [np.sort(rows) for rows in parts]


def partition_groups(
    labels: Labels, groups: Rows, settings: PartitionSettings, generator: np.random.Generator
) -> list[Rows]:
    """Partition whole groups, each by its first image's label. Every site gets at least one."""
    _, firsts = np.unique(groups, return_index=True)
    if settings.sites > len(firsts):
        raise SettingsError(
            f"{len(firsts)} groups cannot fill partition.sites={settings.sites}, since a group "
            f"stays at one site. Set partition.sites to {len(firsts)} or fewer."
        )
    parts = PARTITIONS[settings.type](labels[firsts], settings, generator, 1)
    return [np.flatnonzero(np.isin(groups, part)) for part in parts]


def _iid(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator, minimum: int
) -> list[Rows]:
    return np.array_split(generator.permutation(len(labels)), settings.sites)


def _redrawing(draw: Draw) -> Partition:
    """Draw until every site has enough."""

    def partition(
        labels: Labels, settings: PartitionSettings, generator: np.random.Generator, minimum: int
    ) -> list[Rows]:
        for _ in range(_DRAWS):
            owners = draw(labels, settings, generator)
            if (
                owners is not None
                and np.bincount(owners, minlength=settings.sites).min() >= minimum
            ):
                return [np.flatnonzero(owners == site) for site in range(settings.sites)]
        raise SettingsError(
            f"None of {_DRAWS} Dirichlet splits gave all {settings.sites} sites at least "
            f"{minimum} of the {len(labels)} images or groups. Raise partition.alpha "
            f"(now {settings.alpha}) or lower partition.sites."
        )

    return partition


def _dirichlet_by_class(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> Rows | None:
    """Cut each class in Dirichlet proportions, passing over sites that already have their part."""
    owners = np.zeros(len(labels), np.int64)
    sizes = np.zeros(settings.sites, np.int64)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        proportions = _dirichlet(settings, generator) * (sizes < len(labels) / settings.sites)
        if not proportions.sum() > 0:  # A tiny alpha can put all of a class on a full site.
            return None
        owners[rows] = _cut(len(rows), proportions)
        sizes += np.bincount(owners[rows], minlength=settings.sites)
    return owners


def _classes_per_site(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> Rows | None:
    """Give each site some classes, and cut each among its holders. All get unlabelled images."""
    classes = np.unique(labels[labels != NO_LABEL])
    holds = _classes_of_sites(len(classes), settings, generator)
    owners = generator.integers(settings.sites, size=len(labels))
    for label, holders in zip(classes, holds.T, strict=True):
        rows = generator.permutation(np.flatnonzero(labels == label))
        if not (proportions := _dirichlet(settings, generator) * holders).sum() > 0:
            return None
        owners[rows] = _cut(len(rows), proportions)
    return owners


def _classes_of_sites(
    classes: int, settings: PartitionSettings, generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a mask of shape (sites, classes). Every class is at one site at least."""
    minimum = math.ceil(classes / settings.sites)
    per_site = settings.classes_per_site or max(minimum, classes // 2)
    if not minimum <= per_site <= classes:
        raise SettingsError(
            f"partition.classes_per_site={per_site} cannot deal {classes} classes to "
            f"{settings.sites} sites. Give a number from {minimum} to {classes}."
        )
    priority = generator.random((settings.sites, classes))
    priority[
        np.resize(generator.permutation(settings.sites), classes), generator.permutation(classes)
    ] = -1
    return np.asarray(priority.argsort(axis=1).argsort(axis=1) < per_site)


def _quantity_skew(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> Rows | None:
    owners, proportions = np.zeros(len(labels), np.int64), _dirichlet(settings, generator)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        owners[rows] = _cut(len(rows), proportions)
    return owners


def _dirichlet(settings: PartitionSettings, generator: np.random.Generator) -> NDArray[np.float64]:
    assert settings.alpha is not None
    return generator.dirichlet(np.full(settings.sites, settings.alpha))


def _cut(count: int, proportions: NDArray[np.float64]) -> Rows:
    """Return the owners of `count` rows. The proportions need not sum to 1."""
    cumulative = proportions.cumsum()
    counts = np.diff((cumulative / cumulative[-1] * count).astype(np.int64), prepend=0)
    return np.repeat(np.arange(len(proportions)), counts)


PARTITIONS: dict[str, Partition] = {
    "iid": _iid,
    "dirichlet": _redrawing(_dirichlet_by_class),
    "classes": _redrawing(_classes_per_site),
    "quantity": _redrawing(_quantity_skew),
}
