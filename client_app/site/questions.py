"""When a deployed site asks its operator, and what it says that the run would send and reveal.

A run is first proposed, before its classes and perhaps its backbone are known, since those
follow from what the sites would tell. The yes to that serves the run that comes of it.
"""

import hashlib
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch

from client_app.site.approvals import Approvals, Request, Terms, digest_of
from client_app.site.node import Node, min_images
from client_app.site.secure_runs import peers_of
from client_app.site.sources import OwnImages, own_images
from fedltf_core.names import class_key, format_names
from fedltf_core.privacy.account import epsilon_if_completed, spent_epsilon
from fedltf_core.privacy.peers import keys_code
from fedltf_core.privacy.releases import USUAL_FEATURES, noise_warnings
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.settings.privacy import PROMISES
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.wire.protocol import Order

# The figures in these two are from docs/benchmarks.md.
_WHICH_SITE = (
    "A coordinator who holds the images may tell at which site each is. In our benchmark, a guess "
    "by the sites' sizes placed 62% of them. Holding all the images it placed 84%, or 59% with "
    "probe.weigh_sites=false. Told each site's rates of wrong labels and its folds too, it placed "
    "100%, or 76% with that setting."
)
_TWO_MIXES = (
    "If their mixes of classes differ much, the coordinator may also work out a sum of one site's "
    "features. probe.weigh_sites=false prevents that."
)
_NOISE = (
    "privacy.epsilon=3 would put a proven limit on all of that. In our benchmark it cost 12 "
    "points of accuracy with 1,000 images in all, and 5 with 5,000."
)
_WIDTH, _MARGIN, _MOST_NAMES = 100, 9, 200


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


def describe(settings: Settings, terms: Terms, node: Node, why: str, *, lasts: bool) -> str:
    """Say what a run is, what it would send and what that reveals, for whoever approves it."""
    own = own_images(node, settings) if settings.sites_bring_data else None
    first, *others = terms.backbone
    instead = f" Or on {' or '.join(others)}, if the sites have many images." * bool(others)
    rows = [
        ("Why", why),
        ("Method", f"{settings.method} on {first}.{instead}"),
        ("Data", _data(settings, terms, own)),
        ("Sites", format_names(sorted(terms.peers), _MOST_NAMES)),
    ]
    if settings.privacy.secure_aggregation:
        compare = "Read it out to the other sites on a call. If any has another code, say no."
        rows += [("Code", keys_code(terms.peers)), ("", compare)]
    least = min_images(settings, node)
    lists = {"Sends": _sent(settings, least), "Reveals": _revealed(settings, terms, own, least)}
    for name, lines in lists.items():
        rows += [("" if n else name, f"- {line}") for n, line in enumerate(lines)]
    rows.append(("Noise", _noise(settings, terms, own, node)))
    rows.append(
        (
            "A yes",
            "Holds for later runs with the same terms too."
            if lasts
            else "Holds for this run alone.",
        )
    )
    return "\n".join(
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=name.ljust(_MARGIN),
            subsequent_indent=" " * (_MARGIN + 2 * text.startswith("- ")),
            break_on_hyphens=False,
        )
        for name, text in rows
    )


def _data(settings: Settings, terms: Terms, own: OwnImages | None) -> str:
    if own is None:
        return f"A share of the public data set {settings.data.type}, and none of this site's."
    text = f"This site's {own.images:,} images"
    text += f", of which {settings.data.holdout:.0%} are held out." if terms.holdout else "."
    if not terms.classes:
        names = format_names(sorted(own.labels), _MOST_NAMES)
        return f"{text} The classes are its own, and any that other sites add: {names}."
    text += f" The classes are {format_names(terms.classes, _MOST_NAMES)}."
    keys = set(map(class_key, terms.classes))
    if others := sorted(name for name in own.labels if class_key(name) not in keys):
        text += f" The run has no class for this site's {format_names(others, _MOST_NAMES)}."
    return text


def _revealed(settings: Settings, terms: Terms, own: OwnImages | None, least: int) -> list[str]:
    privacy, lines = settings.privacy, []
    if settings.is_private:
        limit = f"epsilon {privacy.epsilon:g} at delta {privacy.delta:g}"
        return [
            f"The sums tell no more than {limit} allows. {PROMISES[own.unit if own else 'image']}"
        ]
    if not privacy.secure_aggregation:
        lines.append(
            "The coordinator reads this site's own part. That can show whether an image is here, "
            "and what its label is."
        )
    else:
        lines.append(
            "With secure sums the coordinator reads only the total over the sites. That can still "
            "show someone who holds an image whether it took part, and what its label is."
        )
        lines += [_WHICH_SITE] * settings.sums_features
        lines.append(
            "The totals of two runs can be subtracted. If the others also run without this site, "
            "that gives its part away. If images or labels have changed in between, it can give "
            "single images away, even when many have changed."
        )
        lines.append(
            "A class that only this site has is its own part of the total. So are the sums for a "
            "finding that this site alone records, or alone does not."
        )
    if len(terms.peers) == 2:
        lines.append("There are only two sites, so each can work out the other's part.")
        weighs = any(probe.weigh_sites for probe in settings.phases_of(RidgeSettings).values())
        lines += [_TWO_MIXES] * (weighs and privacy.secure_aggregation)
    rare = sorted((name, n) for name, n in own.labels.items() if n < least) if own else []
    if rare and privacy.secure_aggregation and not (own and own.findings):
        lines.append(
            f"This site has fewer than its minimum of {least} images of "
            f"{format_names([f'{name} ({n})' for name, n in rare], _MOST_NAMES)}. They are "
            "counted in the total, and trained on if the sites have enough between them. A peer "
            "who has the rest of such a class can take its own part away, and expose them."
        )
    if least == 1:
        lines.append("With min-images = 1, a count or a sum can rest on one image, and expose it.")
    return lines


def _noise(settings: Settings, terms: Terms, own: OwnImages | None, node: Node) -> str:
    """Say what the noise would cost, or spend. It judges by this site's images alone."""
    privacy, policy, sites = settings.privacy, node.policy, len(terms.peers)
    if settings.is_private:
        before = spent_epsilon(node.records, policy.delta)
        after = epsilon_if_completed(node.records, "", privacy, policy.delta)
        text = (
            f"This site's total epsilon would rise from {before:.4g} to {after:.4g}, at delta "
            f"{policy.delta:g}."
            + (f" Its limit is {most:g}." if (most := policy.max_epsilon) else "")
        )
    else:
        text = f"There is none. {_NOISE}"
        privacy = PrivacySettings(secure_aggregation=privacy.secure_aggregation, epsilon=3)
    if own and own.labels:
        classes = len(terms.classes or own.labels)
        size = {"classes": classes, "sites": sites, "features": USUAL_FEATURES}
        for warning in noise_warnings(privacy, count=sites * own.units, unit=own.unit, **size):
            text += f" If each site is as large as this one, {warning}"
    return text


def _sent(settings: Settings, least: int) -> list[str]:
    if settings.is_private:
        return [
            "three sets of sums of the images' features, labels and votes, each with noise",
            "whether its images have groups",
            "no other figure about the images, though the time that it takes hints at their number",
        ]
    secure = settings.privacy.secure_aggregation
    masked, phases = ", masked" * secure, settings.phases.values()
    rounds = [
        f"in {name}, for {phase.rounds} round{'s' * (phase.rounds != 1)}{masked}: " + phase.sends
        for name, phase in settings.phases.items()
        if phase.rounds
    ]
    if not settings.model.name and any(x.self_supervised and not x.rounds for x in phases):
        rounds.insert(0, f"at the start{masked}: the network's BatchNorm statistics")
    return [
        "at the start: the kind of device, the classes' names, the images' usual size and depth, "
        "and how many there are in all, without a label, held out, and with a problem",
        "at the start, masked: the count of each class, in all and in each fold"
        if secure
        else f"at the start: the count of each class that has {least} or more images",
        f"at the start{masked}: how many labels are reviewed, and how many images look alike",
        *rounds,
        f"after a phase{masked}: how many labels of each class the model agrees with",
        f"at the end{masked}: counts of images by the model's score, and by label and "
        "prediction, and the score of any spot check",
        *[f"at the end{masked}: four sums that say how the features are spread"]
        * settings.sums_features,
        *([] if secure else ["at the end: the estimated share of wrong labels"]),
        "never an image or a file's name",
    ]
