"""What each simulated site holds. Server and sites each work it out from the settings."""

from dataclasses import dataclass

from fedltf_core.data.classes import CIFAR100_BLOCK_CONFUSIONS, CONFUSIONS
from fedltf_core.data.dataset import Dataset, Labels, Rows
from fedltf_core.data.noise import LabelSpace, corrupt
from fedltf_core.data.partition import partition
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.schema import Settings


@dataclass(frozen=True)
class Share:
    """A site's rows of the training split. The true labels are for scoring only."""

    rows: Rows
    given_labels: Labels
    true_labels: Labels

    @property
    def noise_rate(self) -> float:
        return float((self.given_labels != self.true_labels).mean())


def deal(dataset: Dataset, settings: Settings, only: str | None = None) -> dict[str, Share]:
    """Partition by true label, then corrupt each site's labels. Returns shares by site name."""
    labels = dataset.train.labels
    parts = partition(labels, settings.partition, numpy_generator(settings.seed, "partition"))
    blocks = settings.noise.blocks
    space = LabelSpace(
        len(dataset.classes),
        CIFAR100_BLOCK_CONFUSIONS if blocks else CONFUSIONS[settings.data.type],
    )
    digits = max(2, len(str(len(parts) - 1)))
    shares = {}
    for index, rows in enumerate(parts):
        name = f"site-{index:0{digits}}"
        if only not in (None, name):
            continue
        generator = numpy_generator(settings.seed, "noise", name)
        given = corrupt(labels[rows], settings.noise, space, generator)
        shares[name] = Share(rows, given, labels[rows])
    return shares
