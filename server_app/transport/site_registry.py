"""Who takes part: the sites by name, their Flower nodes, and the wait for deployed ones."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message

from fedltf_core import __version__
from fedltf_core.errors import DataError, RunError, SettingsError
from fedltf_core.events import Event, emit, format_duration
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.names import format_names, name_key
from fedltf_core.settings.groups import FederationSettings
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import (
    HELLO,
    PROPOSAL,
    REFUSED,
    TASK_FAILED,
    Consent,
    Hello,
    Proposal,
    hello_content,
    read_hello,
)
from fedltf_core.wire.secure_parts import read_part, with_parts
from server_app.transport.exchange import NO_NODE, NOTE_SECONDS, Exchange
from server_app.transport.reply_checks import RefusedReply, by_cause, error_text

LOOK_AGAIN_SECONDS = 0.2
_GREET_AGAIN_SECONDS = 30  # After a hello has failed. A refusal stands for the whole run.


@dataclass(frozen=True)
class Participant:
    """A site, as the server knows it.

    `trainable` counts the images that are not held out, and `labelled` those with a label.
    """

    name: str
    trainable: int
    labelled: int
    data_digest: str | None = None
    min_images: int = 1  # With fewer, it sends nothing that is computed from them.

    def images(self, *, labelled_only: bool) -> int:
        """Count the images that a task trains on."""
        return self.labelled if labelled_only else self.trainable

    def can_train(self, *, labelled_only: bool) -> bool:
        return self.images(labelled_only=labelled_only) >= self.min_images


class SiteRegistry(Protocol):
    """Maps the names of sites to Flower's node ids, which are random and may change."""

    def node_of(self, site: str) -> int:
        """Return the node that speaks for a site, or NO_NODE."""

    def await_sites(self, names: Collection[str], needed: int) -> None:
        """Give sites that have gone the time to come back, if too few are left."""


class SimulatedSiteRegistry:
    """Spreads the sites over whichever nodes there are, once each has said hello."""

    def __init__(self, exchange: Exchange, settings: FederationSettings) -> None:
        greeted: set[int] = set()
        deadline = time.monotonic() + settings.join_timeout
        # Nodes are still registering when a ServerApp starts, so look again after each greeting.
        while (new := set(exchange.grid.get_node_ids()) - greeted) or not greeted:
            if time.monotonic() > deadline:
                raise RunError(
                    "No Flower node joined within "
                    f"federation.join_timeout={settings.join_timeout:g} s. "
                    "See the SuperLink's log."
                )
            nodes, hello = {node: str(node) for node in sorted(new)}, Hello(code=code_fingerprint())
            for answer in greet(exchange, nodes, hello, settings.join_timeout):
                _require_our_code(answer)
            greeted |= new
            time.sleep(0 if new else LOOK_AGAIN_SECONDS)
        self._nodes, self._turns = sorted(greeted), dict[str, int]()

    def node_of(self, site: str) -> int:
        return self._nodes[self._turns.setdefault(site, len(self._turns)) % len(self._nodes)]

    def await_sites(self, names: Collection[str], needed: int) -> None:
        return


def greet(
    exchange: Exchange, nodes: Mapping[int, str], hello: Hello, timeout: float
) -> list[Hello | RefusedReply]:
    """Return each node's hello, or why there is none. `nodes` gives the names to show."""
    content = hello_content(hello)
    messages = [(name, Message(content, node, HELLO)) for node, name in nodes.items()]
    answers: list[Hello | RefusedReply] = []
    for reply in exchange.replies(messages, timeout=timeout) if messages else ():
        if reply.has_error():
            answers.append(RefusedReply(error_text(reply), reply.error.code))
            continue
        try:
            answers.append(read_hello(reply.content))
        except (KeyError, ValueError):
            answers.append(RefusedReply("its answer cannot be read"))
    return answers


def _require_our_code(answer: Hello | RefusedReply) -> None:
    if isinstance(answer, RefusedReply):
        raise RunError(f"The ClientApp could not start: {answer}")
    if answer.code != (server_code := code_fingerprint()):
        raise RunError(
            f"The sites run other code ({answer.code}) than the server ({server_code}). Flower's "
            "local daemon gives them the code of the folder it was first started in. Stop that "
            "flower-superlink process and submit again, or use `fedltf run runtime=ray`. "
            "On a Ray cluster, install this version of FedLTF on every machine."
        )


class DeployedSiteRegistry:
    """The sites of a deployment.

    Each node is one site, under the name that it gives. Its node id may change.
    """

    def __init__(self, exchange: Exchange, settings: Settings) -> None:
        self._exchange, self._settings = exchange, settings.federation
        self._hello = Hello(
            code=code_fingerprint(), version=__version__, settings=settings.model_dump_json()
        )
        self._keys: dict[int, str] = {}  # The online nodes, and the names of their keys.
        self._hellos: dict[int, Hello] = {}
        self._nodes: dict[str, int] = {}
        self._trouble: dict[int, tuple[float, str, RefusedReply]] = {}

    def gather(
        self, expected: Collection[str], *, count: int, at_most: float = 0
    ) -> dict[str, Hello]:
        """Wait for the expected sites or, if none are named, for `count`; return their hellos.

        With `at_most`, wait only that many seconds, and make do with those that are there.
        """
        wanted, settings = len(expected) or count, self._settings
        needed, known = min(wanted, settings.min_sites or wanted), set(map(name_key, expected))
        began, joined, late = time.monotonic(), dict[str, Hello](), False
        refused: dict[str, str] = {}
        everyone = format_names(sorted(expected), 20) or f"{count} or more sites"
        emit(Event("note", f"Waiting for {everyone}."))
        notes = _Notes()
        while len(joined) + len(refused) < wanted and not late:
            # Judged before looking, since others may join while one site answers.
            late = time.monotonic() - began > (at_most or self._limit(len(joined)))
            hellos = self._online()
            if known:
                hellos = {
                    n: h
                    for n, h in hellos.items()
                    if known & {name_key(h.site), name_key(self._keys[n])}
                }
            self._nodes = _by_name(hellos, self._keys, expected)
            joined = {name: hellos[node] for name, node in sorted(self._nodes.items())}
            missing = format_names([name for name in sorted(expected) if name not in joined], 20)
            missing = missing or f"{wanted - len(joined)} of {wanted} sites"
            if wanted - len(refused := self._refusals(known)) < needed:
                raise SettingsError(by_cause(refused))
            if len(joined) < wanted:
                notes.say(f"Waiting for {missing} to join", self._troubles())
                time.sleep(LOOK_AGAIN_SECONDS)
        if refused:
            emit(Event("warning", by_cause(refused)))
        if len(joined) < needed and not at_most:
            key = "patience" if settings.patience else "join_timeout"
            raise RunError(
                f"{missing} did not join within federation.{key}={getattr(settings, key):g} s. "
                "Start every site, or set federation.min_sites to go on with fewer."
                + self._troubles()
            )
        if unfit := {name: hello.problem for name, hello in joined.items() if hello.problem}:
            if len(joined) - len(unfit) < needed:
                raise DataError(by_cause(unfit))
            emit(Event("warning", by_cause(unfit)))
        return {name: hello for name, hello in joined.items() if name not in unfit}

    def propose(
        self,
        settings: Settings,
        hellos: Mapping[str, Hello],
        backbones: Sequence[str],
        *,
        may_ask: bool,
    ) -> dict[str, Consent]:
        """Return the answers of the sites that take part, once their operators have said yes."""
        keys = {name: hello.key for name, hello in hellos.items()}
        proposal = Proposal(
            code=code_fingerprint(),
            settings=settings,
            keys=keys,
            backbones=list(backbones),
            may_ask=may_ask,
        )
        content, consents, failures, codes = with_parts({}, proposal), {}, {}, set()
        messages = [(name, Message(content, self._nodes[name], PROPOSAL)) for name in hellos]
        replies = self._exchange.replies(messages, timeout=self._settings.prepare_timeout)
        for name, reply in zip(hellos, replies, strict=True):
            if reply.has_error():
                failures[name] = error_text(reply)
                codes.add(reply.error.code)
                continue
            try:
                if consent := read_part(reply.content, Consent):
                    consents[name] = consent
                elif may_ask:
                    raise ValueError
            except (KeyError, ValueError):
                failures[name] = "its answer cannot be read; check its installation"
        if len(hellos) - len(failures) < min(len(hellos), self._settings.min_sites or len(hellos)):
            kind = (
                SettingsError
                if REFUSED in codes
                else DataError
                if TASK_FAILED in codes
                else RunError
            )
            raise kind(by_cause(failures))
        if failures:
            emit(Event("warning", by_cause(failures)))
        return consents

    def _refusals(self, known: Collection[str]) -> dict[str, str]:
        """Say who has refused the run, and why. A node that has no part in it cannot."""
        refusers = {name: why for _, name, why in self._trouble.values() if why.code == REFUSED}
        return {n: str(refusers[n]) for n in sorted(refusers) if not known or name_key(n) in known}

    def node_of(self, site: str) -> int:
        node = self._nodes.get(site, NO_NODE)
        return node if node in self._keys else NO_NODE

    def await_sites(self, names: Collection[str], needed: int) -> None:
        """Greet nodes only while a site is away, so that a stranger cannot disturb a run."""
        began, notes, late = time.monotonic(), _Notes(at_once=True), False
        while True:
            self._look()
            if away := [name for name in names if self.node_of(name) == NO_NODE]:
                for node, hello in self._online().items():
                    if hello.site in away and hello.code == code_fingerprint():
                        self._nodes[hello.site] = node
                        away.remove(hello.site)
            if len(names) - len(away) >= needed or late:
                return
            notes.say(f"Waiting for {format_names(away)} to come back", self._troubles())
            time.sleep(LOOK_AGAIN_SECONDS)
            late = time.monotonic() - began > self._limit(len(names) - len(away))

    def _limit(self, present: int) -> float:
        """Patience is for the sites that the run cannot do without."""
        settings = self._settings
        has_enough = settings.min_sites and present >= settings.min_sites
        return settings.join_timeout if has_enough else settings.patience or settings.join_timeout

    def _troubles(self) -> str:
        return "".join(
            f" {name}: {why}." if why.code == REFUSED else f" No answer from {name}: {why}."
            for _, name, why in self._trouble.values()
        )

    def _look(self) -> None:
        self._keys = {
            node.node_id: node.name or str(node.node_id) for node in self._exchange.grid.get_nodes()
        }

    def _online(self) -> dict[int, Hello]:
        self._look()
        resting = {node for node, (until, *_) in self._trouble.items() if time.monotonic() < until}
        new = {n: self._keys[n] for n in sorted(self._keys.keys() - self._hellos.keys() - resting)}
        answers = greet(self._exchange, new, self._hello, self._settings.join_timeout)
        for node, answer in zip(new, answers, strict=True):
            if isinstance(answer, RefusedReply):
                pause = math.inf if answer.code == REFUSED else _GREET_AGAIN_SECONDS
                self._trouble[node] = time.monotonic() + pause, new[node], answer
            else:
                self._hellos[node] = answer
                self._trouble.pop(node, None)
        return {node: hello for node, hello in self._hellos.items() if node in self._keys}


class _Notes:
    """Says who is awaited and for how long: at intervals, and whenever the reasons change."""

    def __init__(self, *, at_once: bool = False) -> None:
        self._began, self._reasons = time.monotonic(), ""
        self._due = self._began + (0 if at_once else NOTE_SECONDS)

    def say(self, text: str, reasons: str) -> None:
        if (now := time.monotonic()) >= self._due or reasons != self._reasons:
            self._due, self._reasons = now + NOTE_SECONDS, reasons
            emit(Event("note", f"{text}, for {format_duration(now - self._began)} now.{reasons}"))


def _by_name(
    hellos: dict[int, Hello], keys: dict[int, str], expected: Collection[str]
) -> dict[str, int]:
    nodes: dict[str, int] = {}
    for node, hello in hellos.items():
        if not hello.site:
            raise SettingsError(
                f"The node {keys[node]} gives no name. Start it with "
                '--node-config \'site="NAME" data-path="..." work-dir="..."\'.'
            )
        _require_one_release(hello)
        if (other := nodes.setdefault(name_key(hello.site), node)) != node:
            raise SettingsError(
                f"Two nodes call themselves {hello.site}: {keys[other]} and {keys[node]}. "
                "Give each site a name of its own."
            )
    for node, hello in hellos.items():
        if expected and hello.site not in expected:
            raise SettingsError(
                f"The node with the key of {keys[node]} calls itself {hello.site}. "
                f"Set site in its site.toml to one of {format_names(sorted(expected), 20)}."
            )
    return {hellos[node].site: node for node in nodes.values()}


def _require_one_release(hello: Hello) -> None:
    if hello.code == code_fingerprint():
        return
    remedy = (
        "It runs only the FedLTF that it has installed. Install the same release there and here, "
        "and restart both with their start.sh."
        if hello.installed
        else "Start its SuperNode with its start.sh, or in a folder that holds no copy of FedLTF."
    )
    raise RunError(
        f"{hello.site} runs other code ({hello.version:.20} {hello.code:.12}) than the server "
        f"({__version__} {code_fingerprint()}). {remedy}"
    )
