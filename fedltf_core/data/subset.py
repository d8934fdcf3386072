"""Use only part of a data set."""

import numpy as np

from fedltf_core.data.dataset import Rows
from fedltf_core.errors import SettingsError
from fedltf_core.seeds import numpy_generator


def subset_rows(total: int, count: int | None, key: str) -> Rows:
    """Take the same `count` random rows for every seed, so that runs stay comparable.

    `key` is the setting that gave the count.
    """
    if count is None:
        return np.arange(total)
    if count > total:
        raise SettingsError(
            f"data.{key}={count} is more than the {total} that there are. "
            "Lower it, or drop it to use them all."
        )
    return np.sort(numpy_generator(0, key).permutation(total)[:count])
