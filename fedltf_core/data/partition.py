"""Share a pooled data set among simulated sites."""

from collections.abc import Callable

import numpy as np

from fedltf_core.data.dataset import Labels, Rows
from fedltf_core.errors import SettingsError
from fedltf_core.settings.schema import PartitionSettings

MIN_IMAGES_PER_SITE = 10
_DIRICHLET_DRAWS = 100


def partition(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> list[Rows]:
    """Return each site's rows. Every row goes to exactly one site."""
    most = len(labels) // MIN_IMAGES_PER_SITE
    if settings.sites > most:
        remedy = f"Set partition.sites to {most} or fewer, or use" if most else "Use"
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
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator, fewest: int
) -> list[Rows]:
    return np.array_split(generator.permutation(len(labels)), settings.sites)


def _dirichlet(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator, fewest: int
) -> list[Rows]:
    assert settings.alpha is not None
    for _ in range(_DIRICHLET_DRAWS):
        owners = _draw_owners(labels, settings.sites, settings.alpha, generator)
        if owners is None:
            continue
        if np.bincount(owners, minlength=settings.sites).min() >= fewest:
            return [np.flatnonzero(owners == site) for site in range(settings.sites)]
    raise SettingsError(
        f"None of {_DIRICHLET_DRAWS} Dirichlet splits gave all {settings.sites} sites at least "
        f"{fewest} of the {len(labels)} images or groups. Raise partition.alpha "
        f"(now {settings.alpha}) or lower partition.sites."
    )


def _draw_owners(
    labels: Labels, sites: int, alpha: float, generator: np.random.Generator
) -> Rows | None:
    """Cut each class by Dirichlet shares, passing over sites that already have their part."""
    owners = np.zeros(len(labels), np.int64)
    held = np.zeros(sites, np.int64)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(sites, alpha)) * (held < len(labels) / sites)
        if not shares.sum() > 0:  # A tiny alpha can put all of a class on a full site.
            return None
        cumulative = shares.cumsum()
        counts = np.diff((cumulative / cumulative[-1] * len(rows)).astype(np.int64), prepend=0)
        owners[rows] = np.repeat(np.arange(sites), counts)
        held += counts
    return owners


Partition = Callable[[Labels, PartitionSettings, np.random.Generator, int], list[Rows]]

PARTITIONS: dict[str, Partition] = {
    "iid": _iid,
    "dirichlet": _dirichlet,
}
