"""What each simulated site holds. Server and sites each work it out from the settings."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedltf_core.data.classes import CIFAR100_BLOCK_CONFUSIONS, CONFUSIONS
from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Rows, Split
from fedltf_core.data.holdout import held_out
from fedltf_core.data.noise import LabelSpace, corrupt
from fedltf_core.data.partition import partition, partition_groups
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.schema import Settings


@dataclass(frozen=True)
class Share:
    """A site's rows of the training split. The true labels are for scoring only."""

    rows: Rows
    given_labels: Labels
    true_labels: Labels
    held_out: NDArray[np.bool_]

    @property
    def noise_rate(self) -> float | None:
        known = (self.given_labels != NO_LABEL) & (self.true_labels != NO_LABEL)
        return float((self.given_labels != self.true_labels)[known].mean()) if known.any() else None


def deal(dataset: Dataset, settings: Settings, only: str | None = None) -> dict[str, Share]:
    """Partition, then corrupt each site's labels. Returns shares by site name."""
    train, parts = dataset.train, _parts(dataset.train, settings)
    if len(dataset.test):
        held = np.zeros(len(train), bool)
    else:
        held = held_out(train, parts, settings.data.holdout, settings.seed)
    confusions = CONFUSIONS.get(settings.data.images_of, {})
    space = LabelSpace(
        len(dataset.classes), CIFAR100_BLOCK_CONFUSIONS if settings.noise.blocks else confusions
    )
    truth = train.true_labels
    if truth is None:  # Noise that we add is measured against the labels as they were.
        truth = np.full(len(train), NO_LABEL) if settings.noise.type == "none" else train.labels
    shares = {}
    for name, rows in parts.items():
        if only not in (None, name):
            continue
        given = train.labels[rows]
        labelled = given != NO_LABEL
        generator = numpy_generator(settings.seed, "noise", name)
        given[labelled] = corrupt(given[labelled], settings.noise, space, generator)
        shares[name] = Share(rows, given, truth[rows], held[rows])
    return shares


def _parts(train: Split, settings: Settings) -> dict[str, Rows]:
    """Take the sites that the source names, or partition by the labels that it gives."""
    if train.sites is not None:
        return {name: np.flatnonzero(train.sites == name) for name in sorted(set(train.sites))}
    generator = numpy_generator(settings.seed, "partition")
    if settings.partition.sites == 1 and train.files is not None:
        parts = [np.arange(len(train))]
    elif train.groups is None:
        parts = partition(train.labels, settings.partition, generator)
    else:
        parts = partition_groups(train.labels, group_numbers(train), settings.partition, generator)
    if settings.partition.names:
        return dict(zip(settings.partition.names, parts, strict=True))
    digits = max(2, len(str(len(parts) - 1)))
    return {f"site-{index:0{digits}}": rows for index, rows in enumerate(parts)}


def group_numbers(train: Split) -> Rows:
    """Number the groups from 0. An image without one is a group of its own."""
    assert train.groups is not None
    numbers: dict[str | int, int] = {}
    return np.array(
        [numbers.setdefault(group or row, len(numbers)) for row, group in enumerate(train.groups)]
    )
