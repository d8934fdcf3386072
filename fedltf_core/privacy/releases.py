"""All that a private run may release, the Gaussian noise on it, and when that noise is too much.

Every statistic is a sum with one term for each group, or each image without one. No term is
longer than 1, so each statistic has sensitivity 1.

The noise is calibrated exactly (Balle and Wang, 2018, arXiv:1805.06530).

A release with noise of standard deviation sigma costs (sensitivity / sigma)². Costs add up,
even if each release is chosen from the ones before: together they are exactly as private as one
release with their sum (Dong, Roth and Su, 2022, arXiv:1905.02383, where the cost is μ²).
"""

import math
import os
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtr, ndtri

from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.privacy import Unit

_BISECTIONS = 100
_GRID_BITS = 8  # The grid is this many halvings finer than the noise.
CENTRE, SUMS, VOTES = "private_centre", "private_sums", "private_votes"
# By task and statistic: its share of the run's cost. The shares add up to 1.
RELEASES: dict[str, dict[str, float]] = {
    CENTRE: {"directions": 0.04, "lengths": 0.01, "images": 0.005},
    SUMS: {"products": 0.3, "by_label": 0.575, "labels": 0.02},
    VOTES: {"votes": 0.05},
}
# The noise's length in a class's sum, for each of its images. On CIFAR-10N, this much cost about
# five points, and five times as much about twenty-five.
_HARMFUL = 0.2
USUAL_FEATURES = 512  # For an unknown backbone. The noise grows only with the square root.


def delta_at(cost: float, epsilon: float) -> float:
    """Return the least δ for which that cost is (ε, δ)-private: Balle and Wang's Theorem 8."""
    if cost <= 0:
        return 0.0
    mu = math.sqrt(cost)
    return float(ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


@lru_cache
def cost_for(epsilon: float, delta: float) -> float:
    """Return the highest cost that is (ε, δ)-private."""
    return _boundary(lambda cost: delta_at(cost, epsilon) > delta)[0]


def epsilon_at(cost: float, delta: float) -> float:
    """Return the least ε for which that cost is (ε, δ)-private."""
    if delta_at(cost, 0) <= delta:
        return 0.0
    return _boundary(lambda epsilon: delta_at(cost, epsilon) <= delta)[1]


def with_noise(values: NDArray[np.float64], sigma: float) -> NDArray[np.float64]:
    """Add Gaussian noise from the operating system, and round the result to a grid.

    The lowest bits of a floating-point sum can tell what the noise was added to (Mironov, CCS
    2012). The grid depends on sigma alone and is far coarser than those bits, so they never leave.
    """
    step = 2.0 ** (math.floor(math.log2(sigma)) - _GRID_BITS)
    noisy = values + sigma * _standard_normal(values.size).reshape(values.shape)
    return np.asarray(np.round(noisy / step) * step + 0.0)  # Adding 0 drops the sign of a zero.


def _standard_normal(count: int) -> NDArray[np.float64]:
    """Invert the distribution function. With 127 bits a draw, the tails reach to 13."""
    high, low = np.frombuffer(os.urandom(16 * count), np.uint64).reshape(2, count)
    # Only the lower tail is inverted, since floating point is coarse near a probability of 1.
    tail = high * 2.0**-65 + ((low >> np.uint64(1)) + 0.5) * 2.0**-128
    return np.asarray(np.where(low & np.uint64(1), 1.0, -1.0) * ndtri(tail))


def _boundary(is_past: Callable[[float], bool]) -> tuple[float, float]:
    """Bracket the positive number from which a condition holds: just before it, and just past."""
    low, high = 0.0, 1.0
    while not is_past(high):
        low, high = high, 2 * high
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return low, high


def release_costs(task: str, privacy: PrivacySettings) -> dict[str, float]:
    """Return 1/sigma² for each statistic of a release."""
    assert privacy.epsilon is not None
    whole = cost_for(privacy.epsilon, privacy.delta)
    return {name: share * whole for name, share in RELEASES[task].items()}


def site_sigmas(task: str, privacy: PrivacySettings, peers: int | None) -> dict[str, float]:
    """Return the standard deviation of the noise that one site adds to each statistic.

    `peers` counts the sites of a secure sum, or is None without one. A site can take its own noise
    out of that sum, so the other `peers - 1` must add all that is needed.
    """
    sharing = max(1, peers - 1) if peers else 1
    return {name: (cost * sharing) ** -0.5 for name, cost in release_costs(task, privacy).items()}


def summed_sigmas(task: str, privacy: PrivacySettings, sites: int) -> dict[str, float]:
    """Return the standard deviation of the noise in each statistic's sum over that many sites."""
    each = site_sigmas(task, privacy, sites if privacy.secure_aggregation else None)
    return {name: sigma * math.sqrt(sites) for name, sigma in each.items()}


def noise_length(privacy: PrivacySettings, *, sites: int, features: int) -> float:
    """Return the length of the noise in one class's sum, to which an image adds a length of 1."""
    return summed_sigmas(SUMS, privacy, sites)["by_label"] * math.sqrt(features)


def units_needed(privacy: PrivacySettings, *, classes: int, sites: int, features: int) -> float:
    """Return how many labelled images or groups, in all, let the noise do little harm."""
    return classes * noise_length(privacy, sites=sites, features=features) / _HARMFUL


def noise_warnings(
    privacy: PrivacySettings, *, count: float, unit: Unit, classes: int, sites: int, features: int
) -> list[str]:
    """Warn if ε is too small for that many labelled images or groups, and say what would do."""
    assert privacy.epsilon is not None
    needed = units_needed(privacy, classes=classes, sites=sites, features=features)
    if count >= needed:
        return []
    remedies = [f"about {roughly(needed)} {unit}s"]
    cost = cost_for(privacy.epsilon, privacy.delta) * (needed / max(count, 1)) ** 2
    if (epsilon := epsilon_at(cost, privacy.delta)) <= 100:
        remedies.append(f"privacy.epsilon={math.ceil(10 * epsilon) / 10:g}")
    shared = sites > 2 and not privacy.secure_aggregation
    return [
        f"privacy.epsilon={privacy.epsilon:g} is too small for about {count:,.0f} labelled {unit}s "
        f"of {classes} classes, so the noise may cost much accuracy. For it to do little harm, "
        f"the run needs {' or '.join(remedies)}."
        + shared
        * f" With privacy.secure_aggregation=true, the {sites} sites would share the noise."
    ]


def roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
