"""All that a private run may release, and how its budget is shared out.

Every statistic is a sum with one term for each group, or each image without one. No term is longer
than 1, so each statistic has sensitivity 1.
"""

import math

from fedltf_core.privacy.gaussian import cost_for
from fedltf_core.settings.groups import PrivacySettings

CENTRE, SUMS, VOTES = "private_centre", "private_sums", "private_votes"

# By task and statistic: its share of the run's cost. The shares add up to 1.
RELEASES: dict[str, dict[str, float]] = {
    CENTRE: {"directions": 0.04, "lengths": 0.01, "images": 0.005},
    SUMS: {"products": 0.3, "by_label": 0.575, "labels": 0.02},
    VOTES: {"votes": 0.05},
}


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
