"""Find the images that show one thing, from their features alone and in near-linear time."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor
from torch.nn.functional import normalize

from fedltf_core.hardware import Hardware
from fedltf_core.models.wavelets import Wavelets
from fedltf_core.pixels import Pixels

# A few views of one thing are much nearer to each other than to the last of their neighbours.
# For a class of more images than this, that one is of the class too, and it stays apart.
_NEIGHBOURS, _NEARER, _MOST_VIEWS = 8, 0.7, 8
# A video's frames, however many, are linked by short steps, with a gap around them. The steps
# are measured against the distance of two unlike images.
_SHORT_STEP, _GAP, _UNLIKE_QUANTILE = 0.08, 2.0, 0.9
_LEAF_IMAGES, _TREES = 2048, 4

Link = tuple[float, int, int]


def wavelet_features(images: Pixels, hardware: Hardware) -> Tensor:
    """Return features to compare images by, where the backbone is untrained or has learnt labels.

    One that has learnt them draws each class together until it looks like a single thing.
    """
    return hardware.outputs(hardware.place(Wavelets(*images.shape[1:3])), images).flatten(1)


def with_look_alikes(features: Tensor, groups: Tensor) -> Tensor:
    """Join the groups, shape (images,), of images that look alike. Return new numbers from 0."""
    if len(features) < 3:
        return _renumbered(groups.tolist())
    points, generator = normalize(features.cpu()), torch.Generator().manual_seed(0)
    distances, neighbours = _nearest(points, generator)
    first, second = torch.randint(len(points), (2, _LEAF_IMAGES), generator=generator)
    unlike = float((points[first] - points[second]).square().sum(dim=1).quantile(_UNLIKE_QUANTILE))

    def links(kept: Tensor) -> list[Link]:
        ends = distances[kept], kept.nonzero()[:, 0], neighbours[kept]
        return sorted(zip(*(each.tolist() for each in ends), strict=True))

    numbers = groups.tolist()
    joined = DisjointSet(numbers)
    for frames in _videos(links(distances.isfinite()), len(points), _SHORT_STEP * unlike):
        for row in frames:
            joined.merge(numbers[frames[0]], numbers[row])
    sizes = dict.fromkeys(numbers, 0)
    for number in numbers:
        sizes[joined[number]] += 1
    # The closest first, and only up to a size, or chains of such links would join everything.
    for _, a, b in links(distances < _NEARER * distances[:, -1:]):
        a, b = joined[numbers[a]], joined[numbers[b]]
        if (size := sizes[a] + sizes[b]) <= _MOST_VIEWS and joined.merge(a, b):
            sizes[joined[a]] = size
    return _renumbered([joined[number] for number in numbers])


def _renumbered(numbers: list[int]) -> Tensor:
    return torch.tensor(np.unique(numbers, return_inverse=True)[1], dtype=torch.long)


def _videos(links: list[Link], images: int, short: float) -> Iterator[list[int]]:
    """Yield the rows of each single-linkage cluster that has short links and a gap around it."""
    clusters, longest = DisjointSet(range(images)), np.zeros(images)
    for length, a, b in links:
        if not clusters.connected(a, b):
            for root in (clusters[a], clusters[b]):
                if _GAP * longest[root] < length and longest[root] < short:
                    yield list(clusters.subset(root))
            clusters.merge(a, b)
            longest[clusters[a]] = length
    yield from (list(each) for each in clusters.subsets() if longest[clusters[min(each)]] < short)


def _nearest(points: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the squared distances and the rows of the nearest images, shapes (images, neighbours).

    A large site is searched in the leaves of random projection trees, so some may be missed.
    """
    count, trees = min(_NEIGHBOURS, len(points) - 1), 1 if len(points) <= _LEAF_IMAGES else _TREES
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
