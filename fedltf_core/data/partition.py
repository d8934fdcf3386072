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
    return [np.sort(rows) for rows in PARTITIONS[settings.type](labels, settings, generator)]


def _iid(labels: Labels, settings: PartitionSettings, generator: np.random.Generator) -> list[Rows]:
    return np.array_split(generator.permutation(len(labels)), settings.sites)


def _dirichlet(
    labels: Labels, settings: PartitionSettings, generator: np.random.Generator
) -> list[Rows]:
    assert settings.alpha is not None
    for _ in range(_DIRICHLET_DRAWS):
        owners = _draw_owners(labels, settings.sites, settings.alpha, generator)
        if owners is None:
            continue
        if np.bincount(owners, minlength=settings.sites).min() >= MIN_IMAGES_PER_SITE:
            return [np.flatnonzero(owners == site) for site in range(settings.sites)]
    raise SettingsError(
        f"None of {_DIRICHLET_DRAWS} Dirichlet splits of {len(labels)} images gave all "
        f"{settings.sites} sites {MIN_IMAGES_PER_SITE} images. Raise partition.alpha "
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


PARTITIONS: dict[str, Callable[[Labels, PartitionSettings, np.random.Generator], list[Rows]]] = {
    "iid": _iid,
    "dirichlet": _dirichlet,
}
