"""Load the data set that the settings name."""

from functools import lru_cache

import numpy as np

from fedltf_core.data.dataset import Dataset, Split
from fedltf_core.data.locate import checked_files, needs_download
from fedltf_core.data.public import PUBLIC_DATA
from fedltf_core.data.sample import read_sample
from fedltf_core.errors import SettingsError
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.schema import DataSettings


@lru_cache(maxsize=1)  # Simulated sites that share a process share one reading.
def load_dataset(settings: DataSettings) -> Dataset:
    if settings.type == "sample":
        whole = read_sample()
    else:
        data = PUBLIC_DATA[settings.type]
        whole = data.read(checked_files(data, settings.path))
    return Dataset(
        whole.classes,
        _subset(whole.train, settings.train_images, "train_images"),
        _subset(whole.test, settings.test_images, "test_images"),
    )


def must_download(settings: DataSettings) -> bool:
    data = PUBLIC_DATA.get(settings.type)
    return data is not None and needs_download(data, settings.path)


def _subset(split: Split, count: int | None, key: str) -> Split:
    """Take the same random images for every seed, so that runs stay comparable."""
    if count is None:
        return split
    if count > len(split.labels):
        raise SettingsError(
            f"data.{key}={count} is more than the {len(split.labels)} that there are. "
            "Lower it, or drop it to use them all."
        )
    rows = np.sort(numpy_generator(0, key).permutation(len(split.labels))[:count])
    return Split(split.images[rows], split.labels[rows])
