"""What a run with secure sums is refused for, before it starts."""

from collections.abc import Sequence

from fedltf_core.settings.clear_sums import needs_clear_sums, refuse_optional_sites
from fedltf_core.settings.policy import FEWEST_PEERS
from fedltf_core.settings.schema import Settings
from server_app.transport.site_registry import Participant


def check_secure_sums(settings: Settings, sites: Sequence[Participant]) -> list[str]:
    """Refuse a run that has secure sums and too few sites for them. Return what to warn of."""
    if not settings.privacy.secure_aggregation:
        return []
    refuse_too_few_peers(settings, sites)
    if min(_contributors(settings, sites).values(), default=len(sites)) > 2:
        return []
    return [
        "A secure sum of two sites hides neither from the other, which can subtract its own part "
        "from the result. Three sites or more would prevent that."
    ]


def refuse_too_few_peers(
    settings: Settings, sites: Sequence[Participant], min_peers: int = FEWEST_PEERS
) -> None:
    """Refuse secure sums that a site may be left out of, or that too few sites would add to."""
    if not settings.privacy.secure_aggregation:
        return
    refuse_optional_sites(settings, len(sites))
    for name, count in {"the run": len(sites), **_contributors(settings, sites)}.items():
        if count < min_peers:
            cause = (
                f"A secure sum needs at least {min_peers} sites with images, and {name} has {count}"
            )
            raise needs_clear_sums(settings, cause, "Use more sites, lower their min-peers")


def _contributors(settings: Settings, sites: Sequence[Participant]) -> dict[str, int]:
    return {
        f"the phase {name}": sum(
            site.can_train(labelled_only=not phase.self_supervised) for site in sites
        )
        for name, phase in settings.phases.items()
        if phase.rounds or phase.self_supervised  # Stage 1 always calibrates.
    }
