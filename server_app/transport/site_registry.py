"""Who takes part: sites by name, and the Flower node that speaks for each."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message

from fedltf_core.errors import RunError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.settings.groups import FederationSettings
from fedltf_core.wire.protocol import HELLO, Hello, hello_content, read_hello
from server_app.transport.exchange import Exchange
from server_app.transport.reply_checks import RefusedReply, error_text

LOOK_AGAIN_SECONDS = 0.2


@dataclass(frozen=True)
class Participant:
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
