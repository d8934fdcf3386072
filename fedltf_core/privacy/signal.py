"""Tell when the noise of a private run swamps what its images have to say."""

import math

from fedltf_core.privacy.gaussian import cost_for, epsilon_at
from fedltf_core.privacy.releases import SUMS, summed_sigmas
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.privacy_statement import Unit

# The noise's length in a class's sum, for each of its images. On CIFAR-10N, this much cost about
# five points, and five times as much about twenty-five.
_HARMFUL = 0.2
USUAL_FEATURES = 512  # For an unknown backbone. The noise grows only with the square root.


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
