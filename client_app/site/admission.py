"""A deployed site trusts no order: check each one, and hold its run to the site's policy."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel

from client_app.site.node import Node, approved_file
from client_app.site.questions import require_yes_to_order
from client_app.site.secure_runs import enter_secure_run
from fedltf_core.data.public.catalogue import PUBLIC_DATA
from fedltf_core.errors import FedLTFError, RefusedError
from fedltf_core.hardware import total_memory
from fedltf_core.models import BACKBONES, ModelSpec
from fedltf_core.models.pretrained.backbone import outside_references
from fedltf_core.privacy.account import require_budget
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.compose import compose
from fedltf_core.settings.phases import PhaseSettings, PluginSettings
from fedltf_core.settings.policy import ALLOW_CLEAR_SUMS
from fedltf_core.settings.resolve import refuse_huge_counts
from fedltf_core.settings.schema import Settings
from fedltf_core.training.memory import check_classes_fit
from fedltf_core.wire.protocol import Order
from fedltf_core.wire.secure_parts import KEYS_TASK, SiteSet

ModelT = TypeVar("ModelT", bound=BaseModel)
_DIGEST = re.compile(r"[0-9a-f]{32}")
_LARGEST_SIDE, _LONGEST_NAME = 4096, 255
_BYTES_PER_PAIR_OF_FEATURES = 24  # A probe's products, in float32 and then in float64.


def checked_order(order: Order, frozen_digests: Iterable[str], run_folder: Path) -> Order:
    """Return the order without the server's paths, or raise RefusedError."""
    settings = checked_settings(order.settings, run_folder)
    phases = [order.phase, order.inherited_state[0] if order.inherited_state else ""]
    _require(all(name in ("", *settings.phases) for name in phases), "a phase that the run lacks")
    _require(all(map(_DIGEST.fullmatch, frozen_digests)), "a model whose name is no digest")
    _require(0 < len(order.run_id) <= _LONGEST_NAME + 10, "no usable name for the run")
    _check_model(order.model)
    return order.model_copy(update={"settings": settings})


def checked_settings(settings: Settings, run_folder: Path) -> Settings:
    """Return the settings with no path but the site's own folder for the run."""
    data = settings.data
    _require(settings.runtime == "deploy", "the settings of a simulation")
    is_public = data.type == "sample" or data.images_of in PUBLIC_DATA
    _require(data.type == "sites" or is_public, "data that is neither the site's own nor public")
    _require(
        all(name.isidentifier() and len(name) <= _LONGEST_NAME // 4 for name in settings.phases),
        "a phase whose name is not a word",
    )
    require_plain_names([settings.method, settings.model.type, settings.model.name or ""])
    require_plain_names(settings.partition.names or ())
    try:
        refuse_huge_counts(settings)
    except FedLTFError as error:
        raise RefusedError(str(error)) from None
    return _without_paths(settings).model_copy(update={"output_dir": run_folder})


def require_plain_names(names: Iterable[str]) -> None:
    """The site's operator reads these, so none may pass for a line of our own."""
    _require(
        all(name.isprintable() and len(name) <= _LONGEST_NAME for name in names),
        "a name that is too long, or not plain text",
    )


def require_whole_batches(order: Order, least: int) -> None:
    """Refuse a round so short that its weights would rest on fewer images than the minimum."""
    phase = order.settings.phases.get(order.phase)
    if isinstance(phase, PhaseSettings) and phase.max_batches:
        _require(
            phase.max_batches * phase.batch_size >= least,
            f"a {order.phase}.max_batches that leaves fewer than this site's {least} images",
        )


def _check_model(spec: ModelSpec) -> None:
    pretrained = spec.pretrained
    _require(bool(pretrained) or spec.architecture in BACKBONES, "a network that is not known here")
    sides = [spec.image_size, spec.crop or 1, pretrained.input_size if pretrained else 1]
    _require(
        spec.channels in (1, 3) and all(0 < side <= _LARGEST_SIDE for side in sides),
        f"images that are not grey or RGB, or over {_LARGEST_SIDE} px",
    )
    memory, features = total_memory(torch.device("cpu")), pretrained.features if pretrained else 0
    _require(
        _BYTES_PER_PAIR_OF_FEATURES * features**2 <= memory, "more features than this site can hold"
    )
    try:
        check_classes_fit(len(spec.classes), features, memory=memory, largest_site=0)
    except FedLTFError:
        raise RefusedError("the order has more classes than this site can hold") from None
    if pretrained and (keys := outside_references(pretrained)):
        raise RefusedError(
            f"the backbone's configuration names a file or another model, in {keys[0]:.60}. Choose "
            "a backbone that the installed libraries build by themselves"
        )


def _without_paths(block: ModelT) -> ModelT:
    """Blank every path at any depth, so that a key that is added later is covered too."""

    def cleaned(value: object) -> object:
        if isinstance(value, BaseModel):
            return _without_paths(value)
        if isinstance(value, dict):
            return {key: cleaned(each) for key, each in value.items()}
        return None if isinstance(value, Path) else value

    changes = {name: new for name, value in block if (new := cleaned(value)) != value}
    return block.model_copy(update=changes)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise RefusedError(f"the order has {fault}")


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
