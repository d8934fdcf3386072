"""With no test set, choose the images that each site scores instead of training on."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedltf_core.data.dataset import NO_LABEL, Rows, Split, Texts
from fedltf_core.images.near_duplicates import components
from fedltf_core.seeds import derive_seed


def held_out(
    split: Split, parts: Mapping[str, Rows], fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Mark about `fraction` of each site's labelled images.

    A group, or else the copies of one file, goes whole, even across sites, and takes its
    near-duplicates and look-alikes with it. It never takes a site past half of its labelled
    images. The classes play no part.
    """
    units = units_of(split)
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


def held_out_one_by_one(split: Split, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Mark each image with probability `fraction`, by its own group or else its own content.

    Groups and copies still go whole, but no image plays a part in another's lot.
    """
    units = units_of(replace(split, clusters=None))
    lots = np.array([derive_seed(seed, "holdout", unit) / 2**63 for unit in units])
    return np.asarray((lots < fraction) & (split.labels != NO_LABEL))


def with_their_units(split: Split, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Also mark the copies, look-alikes and groups of the marked images."""
    if split.digests is None or not marked.any():
        return marked
    units = units_of(split)
    wanted = set(units[marked])
    return np.array([unit in wanted for unit in units])


def units_of(split: Split) -> Texts:
    """Name what each image must stay with, in a way that does not depend on other sites."""
    units = split.paths if split.digests is None else split.digests
    assert units is not None
    if split.groups is not None:
        units = np.where(split.groups != "", split.groups, units)
    for clusters in (split.clusters, split.look_alikes):
        if clusters is not None:  # They join their units into one, under the first of the names.
            names, numbers = np.unique(units, return_inverse=True)
            others = len(names) + np.unique(clusters, return_inverse=True)[1]
            joined = components(len(names) + len(units), numbers, others)
            _, firsts = np.unique(joined, return_index=True)
            units = names[firsts[joined[numbers]]]
    return np.asarray(units)
