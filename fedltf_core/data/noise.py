"""Make some of a site's labels wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fedltf_core.data.dataset import Labels
from fedltf_core.settings.schema import NoiseSettings


@dataclass(frozen=True)
class LabelSpace:
    """How many classes there are, and which are mistaken for which."""

    classes: int
    confusions: Mapping[int, int]


def corrupt(
    labels: Labels, settings: NoiseSettings, space: LabelSpace, generator: np.random.Generator
) -> Labels:
    """Apply the noise rule to exactly floor(rate * count) labels, whatever their class."""
    # As written in decimal: in floating point 0.29 * 100 is just under 29.
    count = math.floor(Fraction(str(settings.rate)) * len(labels))
    picked = generator.permutation(len(labels))[:count]
    given = labels.copy()
    given[picked] = NOISE_RULES[settings.type](labels[picked], space, generator)
    return given


def _unchanged(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return labels


def _any_other_class(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return (labels + generator.integers(1, space.classes, len(labels))) % space.classes


def _confused_class(labels: Labels, space: LabelSpace, generator: np.random.Generator) -> Labels:
    return np.array([space.confusions.get(label, label) for label in labels.tolist()], np.int64)


NOISE_RULES: dict[str, Callable[[Labels, LabelSpace, np.random.Generator], Labels]] = {
    "none": _unchanged,
    "symmetric": _any_other_class,
    "asymmetric": _confused_class,
}
