"""Synthetic label noise. Labels are class numbers of shape (images,), and rates run from 0 to 1."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fedltf_core.arrays import Pixels
from fedltf_core.data.dataset import Labels
from fedltf_core.errors import SettingsError
from fedltf_core.names import ClassKeys, format_names
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.groups import NoiseSettings

_INSTANCE_DEVIATION = 0.1
_IMAGES_AT_ONCE = 256


@dataclass(frozen=True)
class LabelSpace:
    """How many classes there are, and the wrong label that asymmetric noise gives each."""

    classes: int
    class_map: Mapping[int, int]


def count_at_rate(count: int, rate: float) -> int:
    """Return floor(rate * count)."""
    # As written in decimal: in floating point 0.29 * 100 is just under 29.
    return math.floor(Fraction(str(rate)) * count)


def corrupt(
    labels: Labels, rule: str, rate: float, space: LabelSpace, generator: np.random.Generator
) -> Labels:
    """Apply a rule to exactly floor(rate * count) labels, whatever their class."""
    picked = generator.permutation(len(labels))[: count_at_rate(len(labels), rate)]
    given = labels.copy()
    given[picked] = NOISE_RULES[rule](labels[picked], space, generator)
    return given


def corrupt_within(
    labels: Labels, settings: NoiseSettings, generator: np.random.Generator
) -> Labels:
    """Corrupt as if the classes among these labels were all that there are."""
    present, local = np.unique(labels, return_inverse=True)
    if len(present) < 2:
        return labels.copy()
    return present[
        corrupt(local, settings.kind, settings.rate, LabelSpace(len(present), {}), generator)
    ]


def site_noise_rates(
    sites: int, settings: NoiseSettings, generator: np.random.Generator
) -> list[float]:
    """Draw the probability, at each site, that a label is redrawn. It is 0 at a clean site.

    This is the noise model of FedCorr (Xu et al., 2022).
    """
    if settings.exact:
        noisy = generator.permutation(sites) < count_at_rate(sites, settings.rate)
    else:
        noisy = generator.random(sites) < settings.rate
    return list(noisy * generator.uniform(settings.least, settings.most, sites))


def redraw_labels(
    labels: Labels, level: float, classes: int, generator: np.random.Generator
) -> Labels:
    """Redraw each label with probability `level`, from all classes, its own included."""
    picked = generator.random(len(labels)) < level
    return np.where(picked, generator.integers(0, classes, len(labels)), labels)


def corrupt_by_instance(
    labels: Labels,
    images: Pixels,
    rate: float,
    classes: int,
    generator: np.random.Generator,
    *,
    seed: int,
) -> Labels:
    """Add instance-dependent noise: each image's pixels decide its wrong label (Xia et al., 2020).

    `seed` alone decides the projections, so that all sites make the same kind of mistake.
    """
    given = labels.copy()
    if not rate:
        return given
    flip_probs = np.full(len(labels), -1.0)
    while (outside := (flip_probs < 0) | (flip_probs > 1)).any():
        flip_probs[outside] = generator.normal(rate, _INSTANCE_DEVIATION, outside.sum())
    flipped = generator.random(len(labels)) < flip_probs
    for label in np.unique(labels[flipped]).tolist():
        shape = math.prod(images.shape[1:]), classes
        projection = numpy_generator(seed, "instance noise", label).standard_normal(shape)
        rows = np.flatnonzero(flipped & (labels == label))
        for batch in np.array_split(rows, math.ceil(len(rows) / _IMAGES_AT_ONCE)):
            scores = images[batch].reshape(len(batch), -1) / 255 @ projection
            scores[:, label] = -np.inf
            # The largest score after Gumbel noise is a draw from their softmax.
            given[batch] = (scores + generator.gumbel(size=scores.shape)).argmax(axis=1)
    return given


def _unchanged(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return labels


def _any_other_class(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return (labels + generator.integers(1, space.classes, len(labels))) % space.classes


def _confused_class(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return np.array([space.class_map.get(label, label) for label in labels.tolist()], np.int64)


def _next_class(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return (labels + 1) % space.classes


NOISE_RULES: dict[str, Callable[[Labels, LabelSpace, np.random.Generator], Labels]] = {
    "none": _unchanged,
    "symmetric": _any_other_class,
    "asymmetric": _confused_class,
    "pairflip": _next_class,
}


def read_class_map(pairs: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """Read `true:given` pairs. A class goes by its name or, if none has that name, its number."""
    key = ClassKeys(classes)
    numbers = {str(number): number for number in range(len(classes))}
    numbers |= {key(name): number for number, name in enumerate(classes)}
    class_map: dict[int, int] = {}
    for pair in pairs:
        # A name may hold a colon too.
        cuts = [(pair[:at], pair[at + 1 :]) for at, mark in enumerate(pair) if mark == ":"]
        readings = [
            (numbers[key(true)], numbers[key(given)])
            for true, given in cuts
            if key(true) in numbers and key(given) in numbers
        ]
        if len(readings) != 1 or readings[0][0] == readings[0][1]:
            raise SettingsError(
                f"noise.map has {pair}, which is not two classes with a colon between them. "
                f"The classes are {format_names(classes, 20)}; their numbers from 0 serve too."
            )
        if (true_class := readings[0][0]) in class_map:
            raise SettingsError(f"noise.map names {classes[true_class]} twice. Keep one.")
        class_map[true_class] = readings[0][1]
    return class_map
