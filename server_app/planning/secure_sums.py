"""What a run with secure sums is refused for, before it starts."""

from collections.abc import Collection, Sequence

from fedltf_core.errors import SettingsError
from fedltf_core.models import ModelSpec, Network
from fedltf_core.names import format_names
from fedltf_core.privacy.peers import MIN_SIMULATED_PEERS
from fedltf_core.settings.schema import Settings
from server_app.rounds.reducers import Average
from server_app.rounds.round import Round
from server_app.strategies import STRATEGIES, strategy_for
from server_app.transport.exchange import NO_NODE
from server_app.transport.federation import Federation
from server_app.transport.site_registry import Site

_OR_WITHOUT = "or set privacy.secure_aggregation=false"


def check_secure_sums(
    settings: Settings, model: ModelSpec, network: Network, sites: Sequence[Site]
) -> list[str]:
    """Refuse a run that has secure sums and cannot keep to them. Return what to warn of."""
    if not settings.privacy.secure_aggregation:
        return []
    refuse_too_few_peers(settings, sites)
    federation = Federation(settings, model, network, list(sites), _NoNodes(), run_id="")
    for name in settings.phases:
        strategy = strategy_for(name, federation)
        for step in strategy.rounds:
            if need := _needs_single_replies(step):
                aggregator, remedy = strategy.average.aggregator.type, "Choose another method"
                if strategy.average.use_of_models == "per_site":
                    need += f" for aggregator={aggregator}"
                    remedy = "Choose aggregator=mean, momentum or adam"
                raise SettingsError(
                    f"With secure sums the server sees no single reply, but the phase {name} "
                    f"{need}. {remedy}, {_OR_WITHOUT}."
                )
    if min(_contributors(settings, sites).values(), default=len(sites)) > 2:
        return []
    return [
        "A secure sum of two sites hides neither from the other, which can subtract its own part "
        "from the result. Use three sites or more."
    ]


def refuse_too_few_peers(
    settings: Settings, sites: Sequence[Site], min_peers: int = MIN_SIMULATED_PEERS
) -> None:
    """Refuse secure sums that a site may be left out of, or that too few sites would add to."""
    if not settings.privacy.secure_aggregation:
        return
    if (least := settings.federation.min_sites) and least < len(sites):
        raise SettingsError(
            f"With secure sums every one of the {len(sites)} sites must count in every round, "
            f"since two sums that differ by a site give that site away. Drop federation.min_sites="
            f"{least}, or start a run with fewer sites."
        )
    for name, count in {"the run": len(sites), **_contributors(settings, sites)}.items():
        if count < min_peers:
            raise SettingsError(
                f"A secure sum needs at least {min_peers} sites with enough images, and {name} "
                f"has {count}. Use more sites, lower federation.min_images or the sites' "
                f"min-images and min-peers, {_OR_WITHOUT}."
            )


def _needs_single_replies(step: Round) -> str | None:
    """Say what the server must see of each site in this round; None if a sum will do."""
    if step.outputs.per_site:
        return f"reads each site's {format_names(list(step.outputs.per_site))}"
    if step.outputs.models == "per_site":
        return "needs each site's own weights"
    if not isinstance(step.reducer, Average | None):
        return "combines the replies in a way of its own"
    return None


def _contributors(settings: Settings, sites: Sequence[Site]) -> dict[str, int]:
    return {
        f"the phase {name}": sum(
            site.can_train(labelled_only=STRATEGIES[phase.type].needs_labels) for site in sites
        )
        for name, phase in settings.phases.items()
        if phase.rounds or phase.self_supervised  # Stage 1 always calibrates.
    }


class _NoNodes:
    """The registry of a federation whose rounds are only planned."""

    def node_of(self, site: str) -> int:
        return NO_NODE

    def await_sites(self, names: Collection[str], needed: int) -> None:
        return
