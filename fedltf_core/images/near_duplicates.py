"""Find the images that are copies of one another, although resized, greyed or saved again.

An image is described by the low frequencies of its brightness, as in a perceptual hash. To avoid
comparing all pairs, the images are sorted several times by the signs of those frequencies, and
each is compared only with those that land near it (after Charikar, 2002).

Crops, flips, rotations and changes of brightness are not found.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedltf_core.arrays import Pixels
from fedltf_core.events import Event, emit
from fedltf_core.seeds import numpy_generator

Indices = NDArray[np.int64]

MAX_CLUSTER = 32  # More than this are views of one scene, or pages of one form, and not copies.

_FREQUENCIES = 12  # In half cycles per side. A copy of 16 px still has them.
_COARSE_FREQUENCIES = 4
_MIN_SIMILARITY = 0.94
_NEARER, _NEIGHBOUR_SAMPLE = 0.15, 16384  # A share of the gap to the 33rd nearest in a sample.
# In levels of 0 to 255.
_MAX_COARSE_DIFFERENCE, _MAX_COLOUR_DIFFERENCE, _MIN_CONTRAST = 6, 8, 2

_SORTS, _KEY_BITS, _BLOCK = 16, 48, 128
_VALUES_AT_ONCE = 1 << 20
_LUMA = np.array([299, 587, 114], np.float32)  # Per thousand, as Pillow makes grey.
_UNIT = 256  # The length of a `detail` vector.


@dataclass(frozen=True)
class _Descriptors:
    """What near-duplicates are compared by.

    All are whole numbers, so that the order of a sum cannot change a verdict.

    Attributes:
        detail: DCT coefficients, lowest first, evened out so that the outline does not outweigh
            the texture. Shape (images, coefficients); all 0 for a flat image.
        coarse: The lowest coefficients as they are, in quarter levels, with the mean.
        colour: The means of red and of blue less that of green, shape (images, 2).
    """

    detail: NDArray[np.int16]
    coarse: NDArray[np.int16]
    colour: NDArray[np.int16]


class NearDuplicates(NamedTuple):
    """The clusters of near-duplicates.

    Images that belong together have the same number. Both arrays have shape (images,).

    Attributes:
        clusters: Those that look the same.
        copies: Those that are also far nearer to each other than to the rest. Many plain images,
            such as the digit 1, look the same without being copies.
        crowded: How many images were left apart because their clusters had over MAX_CLUSTER.
    """

    clusters: Indices
    copies: Indices
    crowded: int


def cluster_near_duplicates(images: Pixels) -> NearDuplicates:
    """Take no two images with equal pixels, since only that tells a flat image's copies.

    The time is nearly linear in the images.
    """
    count = images.shape[0]
    if count < 2:
        return NearDuplicates(np.arange(count), np.arange(count), 0)
    described = _describe(images)
    pairs = np.concatenate([np.empty((2, 0), np.int64), *_matches(described)], axis=1)
    clusters = components(count, pairs[0], pairs[1])
    crowded = np.bincount(clusters)[clusters] > MAX_CLUSTER
    clusters = np.where(crowded, count + np.arange(count), clusters)
    return NearDuplicates(clusters, _copies(described.detail, clusters), int(crowded.sum()))


def _copies(detail: NDArray[np.int16], clusters: Indices) -> Indices:
    """Split the clusters wherever a gap is not short beside that to the further neighbours."""
    count, rows = len(detail), np.flatnonzero(np.bincount(clusters)[clusters] > 1)
    if count <= 2 * MAX_CLUSTER or not len(rows):
        return clusters
    vectors, rows = detail.astype(np.float32), rows[np.argsort(clusters[rows], kind="stable")]
    sample = vectors[numpy_generator(0, "neighbours").permutation(count)[:_NEIGHBOUR_SAMPLE]]
    spacing, pairs = np.zeros(count), []
    for some in np.array_split(rows, len(rows) // _BLOCK + 1):
        gaps = _UNIT**2 - vectors[some] @ sample.T
        spacing[some] = np.partition(gaps, MAX_CLUSTER, axis=1)[:, MAX_CLUSTER]
    for own in np.split(rows, np.flatnonzero(np.diff(clusters[rows])) + 1):
        gaps = _UNIT**2 - vectors[own] @ vectors[own].T
        pairs.append(own[np.argwhere(gaps <= _NEARER * spacing[own])])
    first, second = np.concatenate(pairs).T
    return components(count, first, second)


def components(count: int, first: Indices, second: Indices) -> Indices:
    """Number the connected components of `count` nodes, with edges from `first` to `second`."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _describe(images: Pixels) -> _Descriptors:
    count, channels, side, _ = images.shape
    steps = np.arange(min(_FREQUENCIES, side))
    # The DCT, scaled so that a distance between coefficients is a root mean square of levels.
    basis = np.cos(np.pi * np.outer(steps, np.arange(side) + 0.5) / side) / side
    basis[1:] *= np.sqrt(2)
    radii = np.hypot(steps[:, None], steps).ravel()
    kept = np.argsort(radii, kind="stable")[: (radii <= _FREQUENCIES).sum()]
    radii = radii[kept]
    parts = []
    size = max(1, _VALUES_AT_ONCE // (channels * side * side))
    for start in range(0, count, size):
        emit(Event("tick", f"Looking for copies among {count:,} images", start / count))
        pixels = images[np.arange(start, min(count, start + size))]
        if channels == 3:
            flat = pixels.reshape(len(pixels), 3, -1).astype(np.float32)
            grey = (_LUMA @ flat).reshape(-1, side, side).astype(np.float64) / 1000
            means = pixels.reshape(flat.shape).sum(axis=2, dtype=np.uint32) / side**2
            colour = means[:, [0, 2]] - means[:, [1]]
        else:
            grey, colour = pixels[:, 0].astype(np.float64), np.zeros((len(pixels), 2))
        spectrum = (basis @ grey @ basis.T).reshape(len(pixels), -1)[:, kept]
        detail = (np.sign(spectrum) * np.sqrt(np.abs(spectrum) * radii))[:, 1:]
        detail *= _UNIT / np.linalg.norm(detail, axis=1, keepdims=True).clip(1e-9)
        detail[np.linalg.norm(spectrum[:, 1:], axis=1) < _MIN_CONTRAST] = 0
        coarse = 4 * spectrum[:, radii <= _COARSE_FREQUENCIES]
        parts.append([each.round().astype(np.int16) for each in (detail, coarse, colour)])
    return _Descriptors(*map(np.concatenate, zip(*parts, strict=True)))


def _matches(described: _Descriptors) -> Iterator[Indices]:
    """Yield pairs of copies, shape (2, pairs): at most one for each image in each sort."""
    rows = np.flatnonzero(described.detail.any(axis=1))
    signs = described.detail[rows, :_KEY_BITS] > 0
    generator = numpy_generator(0, "near-duplicates")
    for _ in range(_SORTS):
        keys = signs @ (1 << generator.permutation(signs.shape[1]))
        order = rows[np.argsort(keys, kind="stable")]
        for start in range(0, len(order), _BLOCK):
            block = order[start : start + _BLOCK]
            # Linking each image to the first of its copies is enough to connect them.
            firsts = block[_are_copies(described, block).argmax(axis=1)]
            yield np.stack([block, firsts])[:, firsts != block]


def _are_copies(described: _Descriptors, rows: Indices) -> NDArray[np.bool_]:
    """Compare each image with each, shape (rows, rows)."""
    detail = described.detail[rows].astype(np.float32)
    copies: NDArray[np.bool_] = detail @ detail.T >= _MIN_SIMILARITY * _UNIT**2
    if copies.sum() > len(rows):
        coarse, colour = described.coarse[rows], described.colour[rows]
        copies &= _squared_distances(coarse) <= (4 * _MAX_COARSE_DIFFERENCE) ** 2
        grey = ~colour.any(axis=1, keepdims=True)
        copies &= (_squared_distances(colour) <= _MAX_COLOUR_DIFFERENCE**2) | grey | grey.T
    return copies


def _squared_distances(vectors: NDArray[np.int16]) -> NDArray[np.float64]:
    values = vectors.astype(np.float64)
    products = values @ values.T
    return np.asarray(products.diagonal() + products.diagonal()[:, None] - 2 * products)
