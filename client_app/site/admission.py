"""Hold a run, and each of its orders, to a deployed site's own policy."""

from collections.abc import Collection
from functools import cache

from client_app.site.method_files import approved_file
from client_app.site.node import Node
from client_app.site.order_checks import require_plain_names, require_whole_batches
from client_app.site.questions import require_yes_to_order
from client_app.site.secure_runs import enter_secure_run
from fedltf_core.errors import RefusedError
from fedltf_core.privacy.account import require_budget
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.compose import compose
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.policy import ALLOW_CLEAR_SUMS
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import Order
from fedltf_core.wire.secure_sums import KEYS_TASK, SiteSet


def admit_run(settings: Settings, node: Node, run_id: str = "") -> None:
    """Raise RefusedError unless the site allows the run's method, code and privacy."""
    policy, privacy = node.policy, settings.privacy
    if policy.secure_aggregation and not privacy.secure_aggregation:
        raise RefusedError(
            "it takes part only in secure sums. Start a run with privacy.secure_aggregation=true, "
            f"or ask the site to {ALLOW_CLEAR_SUMS}"
        )
    if policy.max_epsilon and not settings.is_private:
        raise RefusedError("it takes part only with differential privacy. Set privacy.epsilon")
    # A hello does not say which run has spent a part already.
    if settings.is_private and (run_id or not settings.resumed):
        require_budget(node.records, run_id, privacy, policy)
    if policy.methods:
        _require_allowed_method(settings, policy.methods)
    if node.installed:
        for phase in settings.phases_of(PluginSettings).values():
            approved_file(phase, node)


def admit_order(order: Order, tasks: Collection[str], peers: SiteSet | None, node: Node) -> None:
    """Raise RefusedError or AwaitingApprovalError unless the site may carry the order out.

    `tasks` are those of its phase. `peers` is the set of sites that came with it, in a run with
    secure sums.
    """
    settings, phase = order.settings, order.settings.phases.get(order.phase)
    admit_run(settings, node, order.run_id)
    # Else an allowed or approved run could ask for what another method sends.
    if order.task not in tasks:
        raise RefusedError(f"the task {order.task:.40} is no part of this run")
    if order.task in ("spread", "distances") and not settings.sums_features:
        raise RefusedError(f"the task {order.task} is no part of a run without that probe")
    # A backbone that is not pretrained gets its BatchNorm statistics even without stage 1.
    is_calibration = order.task == "calibrate" and not settings.model.name
    is_own = phase and (order.task == phase.type or (phase.self_supervised and not is_calibration))
    if phase and not phase.rounds and is_own:
        raise RefusedError(f"the phase {order.phase} has no rounds in this run")
    require_whole_batches(order, node.min_images)
    if settings.privacy.secure_aggregation:
        if order.task == KEYS_TASK:  # It reads no data, and comes before the set of sites.
            return
        if peers is None:
            raise RefusedError("the order does not name the run's set of sites")
        require_plain_names(peers.sites)
        enter_secure_run(order, peers.sites, node)
    require_yes_to_order(order, node)


def _require_allowed_method(settings: Settings, allowed: tuple[str, ...]) -> None:
    """A method's name is only the server's word, so its phases are checked too."""
    method, types = f"{settings.method:.60}", [phase.type for phase in settings.phases.values()]
    if method not in allowed:
        raise RefusedError(
            f"it allows only method={', '.join(allowed)}. Choose one of those, or ask the site to "
            f"add {method} to `methods` in its site.toml"
        )
    built_in = [name for name in allowed if name in choices("method")]
    if method in built_in:
        fits = tuple(types) == _phase_types(method)
    else:
        fits = {"own", *(kind for name in built_in for kind in _phase_types(name))} >= set(types)
    if not fits:
        raise RefusedError(
            f"{method} has phases that are not those of the methods that it allows. Ask the site "
            "to add the method that has them to `methods` in its site.toml"
        )


@cache
def _phase_types(method: str) -> tuple[str, ...]:
    tree = compose({"method": method}).tree
    return tuple(tree[name]["type"] for name in tree["phases"])
