"""With no test set, choose the images that each site scores instead of training on."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedltf_core.data.dataset import NO_LABEL, Rows, Split
from fedltf_core.seeds import derive_seed


def held_out(
    split: Split, parts: Mapping[str, Rows], fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Mark about `fraction` of each site's labelled images.

    A group, or else the copies of one file, goes whole, even across sites, and never takes a
    site past half of its labelled images. The classes play no part.
    """
    assert split.digests is not None
    units = (
        split.digests
        if split.groups is None
        else np.where(split.groups != "", split.groups, split.digests)
    )
    labelled = split.labels != NO_LABEL
    members, weights = defaultdict(list), defaultdict[str, Counter[str]](Counter)
    for site, rows in parts.items():
        for row in rows.tolist():
            members[units[row]].append(row)
            weights[units[row]][site] += int(labelled[row])
    totals = {site: int(labelled[rows].sum()) for site, rows in parts.items()}
    taken: Counter[str] = Counter()
    held = np.zeros(len(split), bool)
    for unit in sorted(members, key=lambda unit: derive_seed(seed, "holdout", unit)):
        touched = +weights[unit]
        wanted = any(taken[site] + 1 <= fraction * totals[site] + 1e-9 for site in touched)
        if wanted and all(taken[site] + n <= totals[site] / 2 for site, n in touched.items()):
            taken += touched
            held[members[unit]] = True
    return held
