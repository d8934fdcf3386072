"""When a deployed site asks its operator: about new terms, and about a few changed images.

A run is first proposed, before its classes and perhaps its backbone are known, since those follow
from what the sites would tell. The yes to that serves the run that comes of it.
"""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch

from client_app.site.approvals import Approvals, Request, Terms, digest_of
from client_app.site.disclosure import describe
from client_app.site.node import Node, min_images
from client_app.site.secure_runs import peers_of
from client_app.site.sources import own_images
from fedltf_core.names import format_names
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.wire.protocol import Order


class Image(NamedTuple):
    """One of a site's images, as far as a run's sums depend on it."""

    digest: str
    group: str
    label: str  # With all else that is known of its class.
    is_trained_on: bool  # With a label.


def has_yes_to_proposal(
    settings: Settings,
    peers: Mapping[str, str],
    backbones: Sequence[str],
    node: Node,
    *,
    may_ask: bool,
) -> bool:
    """Without a yes, raise for as long as the operator is asked; or return False."""
    if node.policy.approve == "always":
        return True
    terms = Terms.of(settings, peers, min_images(settings, node), backbones=backbones)
    approvals = Approvals(node.records)
    if may_ask:
        approvals.require_no_open_question(terms)
    # The names of its classes would be sent. In a private run, to wait or not must tell nothing.
    is_told = settings.sites_bring_data and not settings.is_private
    subject = digest_of(sorted(own_images(node, settings).labels) if is_told else [])
    same = [x for x in approvals.granted().values() if (x.terms, x.subject) == (terms, subject)]
    if any(_lasts(settings, node) or not each.run for each in same):
        return True
    if may_ask:
        _ask(settings, terms, node, _what_is_new(terms, approvals, node), subject)
    return False


def require_yes_to_order(order: Order, node: Node) -> None:
    """Raise until the operator has said yes to the order's terms."""
    if node.policy.approve == "always":
        return
    terms, approvals = _terms_of(order, node), Approvals(node.records)
    approvals.require_no_open_question(terms)
    granted = {
        file: each
        for file, each in approvals.granted().items()
        if each.allows(terms) and (_lasts(order.settings, node) or each.run in ("", order.run_id))
    }
    if not granted:
        _ask(order.settings, terms, node, _what_is_new(terms, approvals, node))
    for file, each in granted.items():
        # A run that is cut off before its first round gets a new name, so it uses up no yes.
        used = {"settled": terms, "run": each.run or (order.run_id if order.phase else "")}
        if (changed := each.model_copy(update=used)) != each:
            approvals.write(file, changed)


def require_yes_to_images(images: Iterable[Image], order: Order, node: Node) -> None:
    """Raise until the operator has said yes, if only a few groups differ from an earlier run's."""
    first, rows = dict[str, str](), []
    for digest, group, label, is_trained_on in sorted(images):
        # An image that joins another group changes its fold, as a new label changes its sum.
        place = f"{label} {first.setdefault(group, digest)}"
        rows.append([_hashed(digest), _hashed(first[group]), _hashed(place), int(is_trained_on)])
    name, least = digest_of(rows), min_images(order.settings, node)
    if (file := node.records / "images" / f"{name}.safetensors").exists():
        return
    if node.policy.approve != "always":
        earlier = (read_tensors(each)[0]["images"] for each in file.parent.glob("*.safetensors"))
        changes = (_changed_groups(each.tolist(), rows) for each in earlier)
        few = min(filter(None, changes), default=least)
        granted = Approvals(node.records).granted().values()
        if few < least and name not in (each.subject for each in granted):
            why = (
                f"Only {few} of this site's images, or groups of images, differ from an earlier "
                "run's. The coordinator can subtract the two runs' sums, and see those images' "
                "features and labels."
            )
            _ask(order.settings, _terms_of(order, node), node, why, name)
    write_tensors(file, {"images": torch.tensor(rows, dtype=torch.long)})


def _changed_groups(before: Sequence[Sequence[int]], now: Sequence[Sequence[int]]) -> int:
    """Count the groups that the difference of two runs' sums would rest on. Rows are Images.

    The sums of features do not depend on the labels, so many new labels hide no new image. Nor do
    many new images that are not trained on.
    """
    for trained_only, with_labels in ((True, False), (True, True), (False, True)):
        old, new = (
            [
                ((digest, label * with_labels), group)
                for digest, group, label, is_trained in rows
                if is_trained or not trained_only
            ]
            for rows in (before, now)
        )
        counts = Counter(key for key, _ in new)
        counts.subtract(key for key, _ in old)
        groups = {digest: group for (digest, _), group in (*old, *new)}  # By their latest names.
        if changed := {groups[digest] for (digest, _), count in counts.items() if count}:
            return len(changed)
    return 0


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:7])


def _terms_of(order: Order, node: Node) -> Terms:
    least = min_images(order.settings, node)
    return Terms.of(order.settings, peers_of(order, node), least, classes=order.model.classes)


def _lasts(settings: Settings, node: Node) -> bool:
    """Say whether a yes serves later runs. Each private one spends more, so it needs a limit."""
    policy = node.policy
    return policy.approve == "on-change" and bool(policy.max_epsilon or not settings.is_private)


def _what_is_new(terms: Terms, approvals: Approvals, node: Node) -> str:
    earlier = [each.settled or each.terms for each in approvals.granted().values()]
    if not (last := next(filter(None, reversed(earlier)), None)):
        return "This site has not yet said yes to a run."
    changed = terms.differences(last)
    changed += ["holdout"] * bool(terms.holdout and not last.holdout)
    if peers := sorted({name for name, _ in terms.peers.items() ^ last.peers.items()}):
        changed = [
            f"peers or their keys ({format_names(peers)})",
            *(x for x in changed if x != "peers"),
        ]
    if terms.classes and last.classes and (odd := sorted(set(terms.classes) ^ set(last.classes))):
        changed[changed.index("classes")] += f" ({format_names(odd)})"
    if changed:
        return f"This run differs from the last that you approved in its {', '.join(changed)}."
    if node.policy.approve == "ask":
        return "This site asks about every run."
    return "This run would spend more epsilon, have other classes, or leave open what was fixed."


def _ask(settings: Settings, terms: Terms, node: Node, why: str, subject: str = "") -> NoReturn:
    text = describe(settings, terms, node, why, lasts=_lasts(settings, node))
    print(f"A run waits for `fedltf deploy approve` on {node.folder}", file=sys.stderr, flush=True)
    Approvals(node.records).ask(Request(text=text, terms=terms, subject=subject))
