"""How many sites must answer for a round to count."""

from fedltf_core.errors import RunError, SettingsError
from fedltf_core.settings.schema import Settings


def sites_per_round(settings: Settings, eligible: int) -> int:
    return max(1, round(settings.federation.fraction * eligible))


def quorum(settings: Settings, asked: int, phase: str = "") -> int:
    """Return how many of the sites that were asked must count."""
    by_aggregator = settings.aggregator.in_phase(phase).fewest_sites if phase else 1
    return max(by_aggregator, min(asked, settings.federation.min_sites or asked))


def refuse_unreachable_quorum(settings: Settings, eligible: dict[str, int]) -> None:
    """`eligible` gives, for each phase that has rounds, the sites with images for it."""
    least = settings.federation.min_sites
    for phase, sites in eligible.items():
        asked, aggregator = sites_per_round(settings, sites), settings.aggregator.in_phase(phase)
        if aggregator.fewest_sites > min(asked, least or asked):
            raise SettingsError(
                f"aggregator={aggregator.type} needs {aggregator.fewest_sites} sites in every "
                f"round, and {phase} may have only {min(asked, least or asked)}. Use more sites, "
                "raise federation.fraction or federation.min_sites, or choose aggregator=mean."
            )
    most = max((sites_per_round(settings, sites) for sites in eligible.values()), default=least)
    if least and most and least > most:
        raise SettingsError(
            f"federation.min_sites={least} is more than the {most} sites of a round. Lower it."
        )


def require_quorum(counted: int, needed: int, failures: dict[str, str], doing: str) -> None:
    """Raise RunError, with each failed site's cause, if too few counted. `doing` names the step."""
    if counted >= needed:
        return
    if not counted and len(failures) > 1:
        raise RunError(f"Every site failed in {doing}. {by_cause(failures)}")
    raise RunError(
        f"Only {counted} of the {needed} sites needed counted in {doing}. {by_cause(failures)} "
        "Bring them back, or go on with fewer by setting federation.min_sites."
    )


def by_cause(failures: dict[str, str]) -> str:
    """Make a sentence for each cause, from the causes by site."""
    sites: dict[str, list[str]] = {}
    for name, cause in failures.items():
        sites.setdefault(cause, []).append(name)
    return " ".join(f"{', '.join(names)}: {cause.rstrip('.')}." for cause, names in sites.items())
