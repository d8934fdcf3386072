"""Pictures with a bag, a boot or trousers in their own corners, and tables of them."""

import numpy as np

from tests.support.user_data import KINDS, pictures, save

FINDINGS = tuple(KINDS)
FROZEN = ("model=wavelet_cnn", "data.image_size=16", "device=cpu", "data.look_alikes=false")


def make_findings(root, count, seed=0):
    """Return each picture's path, and what it shows; shape (count, 3)."""
    marks = np.random.default_rng(seed).random((count, len(FINDINGS))) < 0.4
    paths = [f"{seed}-{row:03}.png" for row in range(count)]
    for row, path in enumerate(paths):
        kinds = [
            pictures(kind)[count * seed + row] * x
            for kind, x in zip(KINDS, marks[row], strict=True)
        ]
        speckle = np.random.default_rng([seed, row]).integers(0, 255, (28, 28), np.uint8)
        save(root / path, np.block([kinds[:2], [kinds[2], speckle]]))
    return paths, marks


def joined(marks, names=FINDINGS):
    return "|".join(name for name, x in zip(names, marks, strict=True) if x) or "No Finding"
