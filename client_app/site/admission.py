"""Hold a run, and each of its orders, to a deployed site's own policy."""

import hashlib
import json
from contextlib import suppress
from functools import cache

from client_app.site.approvals import Approvals, Question
from client_app.site.disclosure import describe, tasks_of
from client_app.site.folder import SiteFolder
from client_app.site.method_files import approved_file
from client_app.site.node import Node
from client_app.site.order_checks import require_plain_names, require_whole_batches
from client_app.site.privacy_terms import require_known_peers, require_protection
from fedltf_core.errors import AwaitingApprovalError, RefusedError
from fedltf_core.privacy.peers import join_set
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.compose import compose
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import Order
from fedltf_core.wire.secure_sums import KEYS_TASK, SiteSet


def admit_run(settings: Settings, node: Node, run_id: str = "") -> None:
    """Raise RefusedError unless the site allows the run's method, code and privacy."""
    require_protection(settings, node, run_id)
    if allowed := node.policy.methods:
        _require_allowed_method(settings, allowed)
    if node.policy.code == "installed":
        for phase in settings.phases_of(PluginSettings).values():
            approved_file(phase, node)


def admit_order(order: Order, peers: SiteSet | None, node: Node, folder: SiteFolder) -> None:
    """Raise RefusedError or AwaitingApprovalError unless the site may carry the order out.

    `peers` is the set of sites that came with it, in a run with secure sums.
    """
    settings, phase = order.settings, order.settings.phases.get(order.phase)
    admit_run(settings, node, order.run_id)
    # Else an allowed or approved run could ask for what another method sends.
    if order.task not in tasks_of(phase.type if phase else None):
        raise RefusedError(f"the task {order.task:.40} is no part of this run")
    if order.task in ("spread", "distances") and not settings.sums_features:
        raise RefusedError(f"the task {order.task} is no part of a run without that probe")
    # A backbone that is not pretrained gets its BatchNorm statistics even without stage 1.
    is_calibration = order.task == "calibrate" and not settings.model.name
    is_own = phase and (order.task == phase.type or (phase.self_supervised and not is_calibration))
    if phase and not phase.rounds and is_own:
        raise RefusedError(f"the phase {order.phase} has no rounds in this run")
    require_whole_batches(order, node.min_images)
    if order.task == KEYS_TASK:  # It reads no data, and lets the peers be shown with the run.
        return
    try:
        require_approval(settings, node, order.run_id, uses_up=bool(phase))
    except AwaitingApprovalError:
        with suppress(AwaitingApprovalError):  # So that both questions are asked at once.
            _admit_peers(order, peers, node, folder)
        raise
    _admit_peers(order, peers, node, folder)


def _admit_peers(order: Order, peers: SiteSet | None, node: Node, folder: SiteFolder) -> None:
    if peers and order.settings.privacy.secure_aggregation:
        require_plain_names(peers.sites)
        join_set(
            node.records, order.run_id, order.site, peers.sites, min_peers=node.policy.min_peers
        )
        require_known_peers(order, peers.sites, node, folder)


def require_approval(
    settings: Settings, node: Node, run: str = "", *, uses_up: bool = False
) -> None:
    """Under `approve = "ask"`, raise until the operator has said yes to these very settings."""
    if node.policy.approve == "ask":
        text = describe(settings, max(node.min_images, settings.federation.min_images))
        privacy = settings.privacy if settings.is_private else None
        question = Question(terms=_terms(settings, text), text=text, privacy=privacy)
        Approvals(node.records / "approvals").require(question, run, uses_up=uses_up)


def _terms(settings: Settings, text: str) -> str:
    """Hash what was shown, and the phases but for what the plan settles after the hello."""
    phases = [phase.model_dump(mode="json") for phase in settings.phases.values()]
    fixed = [{key: x for key, x in phase.items() if key != "batch_size"} for phase in phases]
    return hashlib.sha256(
        json.dumps([text, fixed, settings.privacy.model_dump()]).encode()
    ).hexdigest()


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
