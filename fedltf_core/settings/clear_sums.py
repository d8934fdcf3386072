"""What secure sums cannot serve. Each is refused before any site is asked."""

from fedltf_core.errors import SettingsError
from fedltf_core.settings.phases import UNWEIGHTED_AGGREGATORS
from fedltf_core.settings.policy import ALLOW_CLEAR_SUMS
from fedltf_core.settings.schema import Settings

_SUBTRACTED = "and two secure sums that differ by a site give that site away"


def needs_clear_sums(settings: Settings, cause: str, remedy: str) -> SettingsError:
    """Return the refusal, with the lines that would allow clear sums."""
    sites = f" Each site must then {ALLOW_CLEAR_SUMS}." if settings.deployment else ""
    return SettingsError(
        f"{cause}. {remedy}, or set privacy.secure_aggregation=false, which shows the coordinator "
        f"each site's own part.{sites}"
    )


def refuse_what_needs_clear_sums(settings: Settings) -> None:
    if not settings.privacy.secure_aggregation:
        return
    if (fraction := settings.federation.fraction) < 1:
        cause = f"federation.fraction={fraction:g} samples the sites, {_SUBTRACTED}"
        raise needs_clear_sums(settings, cause, "Set federation.fraction=1")
    if settings.federation.half_precision:
        cause = "federation.half_precision cannot serve secure sums, which add up words of 32 bits"
        raise needs_clear_sums(settings, cause, "Drop it")
    for name, phase in settings.phases.items():
        cause = f"With secure sums the server sees no single reply, but the phase {name}"
        if phase.rounds and phase.reads_each_site:
            cause += f" reads each site's {phase.reads_each_site}"
            raise needs_clear_sums(settings, cause, "Choose another method")
        aggregator = settings.aggregator.in_phase(name).type
        if aggregator in UNWEIGHTED_AGGREGATORS and (phase.total_epochs or phase.self_supervised):
            cause += f" needs each site's own weights for aggregator={aggregator}"
            raise needs_clear_sums(settings, cause, "Choose aggregator=mean, momentum or adam")


def refuse_optional_sites(settings: Settings, sites: int) -> None:
    """Refuse secure sums that could go on without one of that many sites."""
    if (
        settings.privacy.secure_aggregation
        and (least := settings.federation.min_sites or sites) < sites
    ):
        cause = f"federation.min_sites={least} lets a round go on without a site, {_SUBTRACTED}"
        raise needs_clear_sums(settings, cause, "Drop it")
