"""Who takes part: sites by name, and the Flower node that speaks for each."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message

from fedltf_core.errors import DataError, RunError, SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.names import name_key, some
from fedltf_core.protocol import HELLO, Hello, hello_content, read_hello
from fedltf_core.settings.schema import FederationSettings
from server_app.checks import error_text
from server_app.exchange import NO_NODE, Exchange

_LOOK_AGAIN_SECONDS = 0.2


@dataclass(frozen=True)
class Site:
    """`trainable` counts the images that are not held out, and `labelled` those with a label."""

    name: str
    trainable: int
    labelled: int
    data_digest: str | None = None


class Roster(Protocol):
    def node_of(self, site: str) -> int:
        """Return the node that speaks for a site, or NO_NODE."""

    def await_sites(self, names: Collection[str], needed: int) -> None:
        """Give sites that have gone the time to come back, if too few are left."""


class SimulatedRoster:
    """Deals the sites over whichever nodes there are, once each has said hello."""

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


class DeployedRoster:
    """Each node is one site, under the name that it gives. Its node id may change."""

    def __init__(self, exchange: Exchange, settings: FederationSettings) -> None:
        self._exchange, self._settings = exchange, settings
        self._hellos: dict[int, Hello] = {}
        self._online: dict[str, int] = {}
        self._trouble: dict[int, str] = {}

    def gather(self, expected: Collection[str], *, count: int, survey: bool) -> dict[str, Hello]:
        """Wait for the expected sites or, if none are named, for `count`; return their hellos."""
        wanted = len(expected) or count
        deadline = time.monotonic() + self._settings.join_timeout
        emit(
            Event("note", f"Waiting for {some(sorted(expected), 20) or f'{count} or more sites'}.")
        )
        while True:
            self._refresh(
                self._settings.prepare_timeout if survey else self._settings.join_timeout,
                survey=survey,
            )
            joined = {
                name: self._hellos[node]
                for name, node in sorted(self._online.items())
                if not expected or name in expected
            }
            if len(joined) >= wanted or time.monotonic() > deadline:
                break
            time.sleep(_LOOK_AGAIN_SECONDS)
        if len(joined) < min(wanted, self._settings.min_sites or wanted):
            missing = some([name for name in sorted(expected) if name not in joined], 20)
            raise RunError(
                f"{missing or f'{wanted - len(joined)} of {wanted} sites'} did not join within "
                f"federation.join_timeout={self._settings.join_timeout:g} s. Start every site, or "
                "set federation.min_sites to go on with fewer."
                + "".join(
                    f" A node failed to answer: {why}." for why in set(self._trouble.values())
                )
            )
        if unfit := {name: hello.problem for name, hello in joined.items() if hello.problem}:
            raise DataError(" ".join(f"{name}: {problem}." for name, problem in unfit.items()))
        return joined

    def node_of(self, site: str) -> int:
        return self._online.get(site, NO_NODE)

    def await_sites(self, names: Collection[str], needed: int) -> None:
        deadline, said = time.monotonic() + self._settings.join_timeout, False
        while True:
            self._refresh(self._settings.join_timeout, survey=False)
            away = [name for name in names if name not in self._online]
            if len(names) - len(away) >= needed or time.monotonic() > deadline:
                return
            if not said:
                emit(Event("note", f"Waiting for {some(away)} to come back."))
            said = True
            time.sleep(_LOOK_AGAIN_SECONDS)

    def _refresh(self, timeout: float, *, survey: bool) -> None:
        nodes = {node.node_id: node.name for node in self._exchange.grid.get_nodes()}
        # A node that could not answer gets another chance once it has been restarted.
        self._trouble = {node: why for node, why in self._trouble.items() if node in nodes}
        new = sorted(nodes.keys() - self._hellos.keys() - self._trouble.keys())
        for node, answer in zip(
            new, _greet(self._exchange, new, timeout, survey=survey), strict=True
        ):
            if isinstance(answer, str):
                self._trouble[node] = f"{nodes[node] or node}: {answer}"
            else:
                self._hellos[node] = answer
        self._online = _by_name(
            {n: hello for n, hello in self._hellos.items() if n in nodes}, nodes
        )


def _by_name(hellos: dict[int, Hello], registered_as: dict[int, str]) -> dict[str, int]:
    nodes: dict[str, int] = {}
    for node, hello in hellos.items():
        if not hello.site:
            raise SettingsError(
                f"The node {registered_as[node] or node} gives no name. Start it with "
                '--node-config \'site="NAME" data-path="..." work-dir="..."\'.'
            )
        _require_our_code(hello)
        if (other := nodes.setdefault(name_key(hello.site), node)) != node:
            raise SettingsError(
                f"Two nodes call themselves {hello.site}: {registered_as[other] or other} and "
                f"{registered_as[node] or node}. Give each site a name of its own."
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
    if answer.code == (ours := code_fingerprint()):
        return
    if answer.site:
        raise RunError(
            f"{answer.site} runs other code ({answer.code}) than the server ({ours}). Start its "
            "SuperNode with its start.sh, or in a folder that holds no copy of FedLTF."
        )
    raise RunError(
        f"The sites run other code ({answer.code}) than the server ({ours}). Flower's local "
        "daemon gives them the code of the folder it was first started in. Stop that "
        "flower-superlink process and submit again, or use `fedltf run runtime=ray`. "
        "On a Ray cluster, install this version of FedLTF on every machine."
    )
