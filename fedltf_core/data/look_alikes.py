"""Find the images that show one thing, without labels and in near-linear time.

Images are compared by fixed wavelet features. Those keep where each edge lies, which tells one
thing from another of its class better than a trained backbone does. They also need no model, so
the groups are known before the holdout is drawn, and are the same in every run.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedltf_core.data.dataset import Dataset, Selection
from fedltf_core.data.holdout import units_of
from fedltf_core.errors import DataError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.hardware import Hardware
from fedltf_core.models.wavelets import Wavelets
from fedltf_core.storage.files import read_tensors, write_tensors

# A few views of one thing are much nearer to each other than the further neighbours lead one to
# expect. For a class of more images than this, those are of the class too, and it stays apart.
_MOST_VIEWS, _NEARER = 8, 0.6
# A video's frames, however many, are linked by steps that are short beside the gap around them,
# and beside the distances between other images and their neighbours.
_GAP, _SHORT_STEP = 6.0, 0.08
_STRAY_FRAMES = 2  # So many may lie within the gap.
_SIDE = 4  # Of the feature maps. Finer ones find no more, and take more memory.
_LEAF_IMAGES, _TREES = 2048, 4

Link = tuple[float, int, int]


def mark_look_alikes(dataset: Dataset, cache_folder: Path) -> Dataset:
    """Fill in `train.look_alikes`. Each site's images are compared only with each other."""
    train = dataset.train
    assert train.digests is not None
    units = torch.tensor(np.unique(units_of(train), return_inverse=True)[1], dtype=torch.long)
    sites, groups = np.zeros(len(train)) if train.sites is None else train.sites, units.clone()
    wavelets = nn.Sequential(Wavelets(*train.images.shape[1:3]), nn.AdaptiveAvgPool2d(_SIDE))
    cpu = Hardware(torch.device("cpu"), bf16=False)  # The server and the sites must agree.
    for number, site in enumerate(dict.fromkeys(sites.tolist())):
        # In the order of their hashes, so that the names of files and folders play no part.
        rows = np.flatnonzero(sites == site)
        rows = rows[np.argsort(train.digests[rows])]
        classes = max(1, sum(map(bool, dataset.target.per_class(train.labels[rows]).values())))
        # Training again after a review would spend a fifth of its time here.
        inputs = train.digests[rows].tolist(), units[rows].tolist(), classes, dataset.preprocessing
        key = hashlib.sha256(repr((code_fingerprint(), inputs)).encode()).hexdigest()[:32]
        try:
            found = read_tensors(file := cache_folder / "look-alikes" / key)[0]["groups"]
        except DataError:
            maps = cpu.outputs(wavelets, Selection(train.images, rows))
            found = with_look_alikes(maps.flatten(1), units[rows], classes)
            write_tensors(file, {"groups": found})
        groups[rows] = found + number * len(train)
    return replace(dataset, train=replace(train, look_alikes=groups.numpy()))


def with_look_alikes(features: Tensor, groups: Tensor, classes: int) -> Tensor:
    """Join the groups, shape (images,), of images that look alike. Return new numbers from 0.

    `classes` is how many the site holds. A clump that could be a whole class is left apart.
    """
    if len(features) < 3:
        return _renumbered(groups.tolist())
    points, generator = normalize(features), torch.Generator().manual_seed(0)
    distances, neighbours = _nearest(points, generator)

    def links(kept: Tensor) -> list[Link]:
        ends = distances[kept], kept.nonzero()[:, 0], neighbours[kept]
        return sorted(zip(*(each.tolist() for each in ends), strict=True))

    numbers = groups.tolist()
    joined = DisjointSet(numbers)
    clumps = list(_clumps(points, links(distances.isfinite()), generator))
    spacing = distances[:, :_MOST_VIEWS][:, -1]
    for frames, step in clumps:
        if len(clumps) <= classes:  # Each could then be a tight class.
            others = spacing.index_fill(0, torch.tensor(frames), torch.nan)
            if step >= _SHORT_STEP * others.nanmedian():
                continue
        for row in frames:
            joined.merge(numbers[frames[0]], numbers[row])
    sizes = dict.fromkeys(numbers, 0)
    for number in numbers:
        sizes[joined[number]] += 1
    # The closest first, and only up to a size, or chains of such links would join everything.
    for _, a, b in links(distances < _NEARER * _expected(distances, classes)):
        a, b = joined[numbers[a]], joined[numbers[b]]
        if (size := sizes[a] + sizes[b]) <= _MOST_VIEWS and joined.merge(a, b):
            sizes[joined[a]] = size
    return _renumbered([joined[number] for number in numbers])


def _renumbered(numbers: list[int]) -> Tensor:
    return torch.tensor(np.unique(numbers, return_inverse=True)[1], dtype=torch.long)


def _expected(distances: Tensor, classes: int) -> Tensor:
    """Extrapolate how near each neighbour would be if no two images showed one thing.

    Among separate things the distance grows as a power of the rank, and faster if they vary in
    few ways. The neighbours that serve as the measure get 0.
    """
    count = distances.shape[1]
    middle = max(1, min(_MOST_VIEWS, count - 1, len(distances) // classes - 1))
    ranks = torch.arange(1, count + 1)
    measure = distances[:, middle - 1 : middle]
    power = (distances[:, -1:] / measure).nanmedian().log() / math.log(count / middle)
    return measure * (ranks / middle) ** power * (ranks < middle)


def _clumps(
    points: Tensor, links: list[Link], generator: torch.Generator
) -> Iterator[tuple[list[int], float]]:
    """Yield those of the `_clusters` that have a wide gap around them."""
    sample = torch.randperm(len(points), generator=generator)[:_LEAF_IMAGES]
    for rows, step in _clusters(links, len(points)):
        others = sample[~torch.isin(sample, torch.tensor(rows))]
        if len(others) > _STRAY_FRAMES:
            gaps = torch.cdist(points[others], points[rows]).square_().amin(dim=1)
            if gaps.kthvalue(_STRAY_FRAMES + 1).values > _GAP * step:
                yield rows, step


def _clusters(links: list[Link], images: int) -> Iterator[tuple[list[int], float]]:
    """Yield the single-linkage clusters that are too large for views, with their longest links.

    One that grows by links of much the same length is yielded only once it has stopped.
    """
    clusters, longest = DisjointSet(range(images)), np.zeros(images)
    for length, a, b in links:
        if not clusters.connected(a, b):
            for root in (clusters[a], clusters[b]):
                if 2 * longest[root] < length and clusters.subset_size(root) > _MOST_VIEWS:
                    yield list(clusters.subset(root)), longest[root]
            clusters.merge(a, b)
            longest[clusters[a]] = length
    yield from ((list(each), longest[clusters[min(each)]]) for each in clusters.subsets())


def _nearest(points: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the squared distances and the rows of the nearest images, shapes (images, neighbours).

    A large site is searched in the leaves of random projection trees, so some may be missed.
    """
    count = min(2 * _MOST_VIEWS, len(points) - 1)
    trees = 1 if len(points) <= _LEAF_IMAGES else _TREES
    distances = torch.zeros(len(points), trees, count)
    neighbours = torch.zeros_like(distances, dtype=torch.long)
    for tree in range(trees):
        for rows in _leaves(points, torch.arange(len(points)), generator):
            centred = points[rows] - points[rows].mean(dim=0)  # Or rounding would hide short ones.
            pairs = torch.cdist(centred, centred).square_().fill_diagonal_(torch.inf)
            distances[rows, tree], found = pairs.topk(count, largest=False)
            neighbours[rows, tree] = rows[found]
    neighbours, order = neighbours.flatten(1).sort(dim=1)
    distances = distances.flatten(1).gather(1, order)
    distances[:, 1:][neighbours[:, 1:] == neighbours[:, :-1]] = torch.inf  # Found in two trees.
    distances, order = distances.topk(count, largest=False)
    return distances, neighbours.gather(1, order)


def _leaves(points: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    if len(rows) <= _LEAF_IMAGES:
        yield rows
        return
    a, b = rows[torch.randint(len(rows), (2,), generator=generator)]
    for half in rows[(points[rows] @ (points[a] - points[b])).argsort()].chunk(2):
        yield from _leaves(points, half, generator)
