"""Who takes part: sites by name, and the Flower node that speaks for each."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message

from fedltf_core.errors import DataError, RunError, SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.names import format_names, name_key
from fedltf_core.settings.schema import FederationSettings
from fedltf_core.wire.protocol import HELLO, Hello, hello_content, read_hello
from server_app.transport.exchange import NO_NODE, Exchange
from server_app.transport.reply_checks import error_text

_LOOK_AGAIN_SECONDS, _GREET_AGAIN_SECONDS = 0.2, 30


@dataclass(frozen=True)
class Site:
    """`trainable` counts the images that are not held out, and `labelled` those with a label."""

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
            for answer in _greet(exchange, sorted(new), settings.join_timeout, survey=False):
                _require_our_code(answer)
            greeted |= new
            time.sleep(0 if new else _LOOK_AGAIN_SECONDS)
        self._nodes, self._turns = sorted(greeted), dict[str, int]()

    def node_of(self, site: str) -> int:
        return self._nodes[self._turns.setdefault(site, len(self._turns)) % len(self._nodes)]

    def await_sites(self, names: Collection[str], needed: int) -> None:
        return


class DeployedSiteRegistry:
    """Each node is one site, under the name that it gives. Its node id may change."""

    def __init__(self, exchange: Exchange, settings: FederationSettings) -> None:
        self._exchange, self._settings = exchange, settings
        self._keys: dict[int, str] = {}  # The online nodes, and the names of their keys.
        self._hellos: dict[int, Hello] = {}
        self._nodes: dict[str, int] = {}
        self._trouble: dict[int, tuple[float, str]] = {}

    def gather(self, expected: Collection[str], *, count: int, survey: bool) -> dict[str, Hello]:
        """Wait for the expected sites or, if none are named, for `count`; return their hellos."""
        wanted, settings = len(expected) or count, self._settings
        deadline, joined, late = time.monotonic() + settings.join_timeout, dict[str, Hello](), False
        emit(
            Event(
                "note",
                f"Waiting for {format_names(sorted(expected), 20) or f'{count} or more sites'}.",
            )
        )
        while len(joined) < wanted and not late:
            # Judged before looking, since others may join while one site reads its images.
            late = time.monotonic() > deadline
            hellos = self._online(
                settings.prepare_timeout if survey else settings.join_timeout, survey=survey
            )
            if known := set(map(name_key, expected)):
                hellos = {
                    n: h
                    for n, h in hellos.items()
                    if known & {name_key(h.site), name_key(self._keys[n])}
                }
            self._nodes = _by_name(hellos, self._keys, expected)
            joined = {name: hellos[node] for name, node in sorted(self._nodes.items())}
            time.sleep(_LOOK_AGAIN_SECONDS)
        if len(joined) < min(wanted, settings.min_sites or wanted):
            missing = format_names([name for name in sorted(expected) if name not in joined], 20)
            raise RunError(
                f"{missing or f'{wanted - len(joined)} of {wanted} sites'} did not join within "
                f"federation.join_timeout={settings.join_timeout:g} s. Start every site, or "
                "set federation.min_sites to go on with fewer."
                + "".join(f" No answer from {why}." for _, why in self._trouble.values())
            )
        if unfit := {name: hello.problem for name, hello in joined.items() if hello.problem}:
            raise DataError(" ".join(f"{name}: {problem}." for name, problem in unfit.items()))
        return joined

    def node_of(self, site: str) -> int:
        node = self._nodes.get(site, NO_NODE)
        return node if node in self._keys else NO_NODE

    def await_sites(self, names: Collection[str], needed: int) -> None:
        """Greet nodes only while a site is away, so that a stranger cannot disturb a run."""
        deadline, said = time.monotonic() + self._settings.join_timeout, False
        while True:
            late = time.monotonic() > deadline
            self._look()
            if away := [name for name in names if self.node_of(name) == NO_NODE]:
                for node, hello in self._online(self._settings.join_timeout, survey=False).items():
                    if hello.site in away and hello.code == code_fingerprint():
                        self._nodes[hello.site] = node
                        away.remove(hello.site)
            if len(names) - len(away) >= needed or late:
                return
            if not said:
                emit(Event("note", f"Waiting for {format_names(away)} to come back."))
            said = True
            time.sleep(_LOOK_AGAIN_SECONDS)

    def _look(self) -> None:
        self._keys = {
            node.node_id: node.name or str(node.node_id) for node in self._exchange.grid.get_nodes()
        }

    def _online(self, timeout: float, *, survey: bool) -> dict[int, Hello]:
        self._look()
        resting = {node for node, (until, _) in self._trouble.items() if time.monotonic() < until}
        new = sorted(self._keys.keys() - self._hellos.keys() - resting)
        for node, answer in zip(
            new, _greet(self._exchange, new, timeout, survey=survey), strict=True
        ):
            if isinstance(answer, str):
                self._trouble[node] = (
                    time.monotonic() + _GREET_AGAIN_SECONDS,
                    f"{self._keys[node]}: {answer}",
                )
            else:
                self._hellos[node] = answer
                self._trouble.pop(node, None)
        return {node: hello for node, hello in self._hellos.items() if node in self._keys}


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
        _require_our_code(hello)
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


def _greet(
    exchange: Exchange, nodes: Iterable[int], timeout: float, *, survey: bool
) -> list[Hello | str]:
    """Return each node's hello, or why there is none."""
    content = hello_content(Hello(code=code_fingerprint(), survey=survey))
    messages = [(str(node), Message(content, node, HELLO)) for node in nodes]
    answers: list[Hello | str] = []
    for reply in exchange.replies(messages, timeout=timeout) if messages else ():
        try:
            answers.append(error_text(reply) if reply.has_error() else read_hello(reply.content))
        except (KeyError, ValueError):
            answers.append("its answer cannot be read")
    return answers


def _require_our_code(answer: Hello | str) -> None:
    if isinstance(answer, str):
        raise RunError(f"The ClientApp could not start: {answer}")
    if answer.code == (server_code := code_fingerprint()):
        return
    if answer.site:
        raise RunError(
            f"{answer.site} runs other code ({answer.code}) than the server ({server_code}). "
            "Start its SuperNode with its start.sh, or in a folder that holds no copy of FedLTF."
        )
    raise RunError(
        f"The sites run other code ({answer.code}) than the server ({server_code}). Flower's local "
        "daemon gives them the code of the folder it was first started in. Stop that "
        "flower-superlink process and submit again, or use `fedltf run runtime=ray`. "
        "On a Ray cluster, install this version of FedLTF on every machine."
    )
