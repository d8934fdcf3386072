"""Who takes part: sites by name, and the Flower node that speaks for each."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

from flwr.app import Message
from flwr.serverapp import Grid

from fedltf_core.errors import RunError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.protocol import HELLO, hello_content, read_hello
from server_app.exchange import Exchange
from server_app.summary import SiteSummary

_JOIN_SECONDS = 120


@dataclass(frozen=True)
class Site:
    """`trainable` counts the images that are not held out, and `labelled` those with a label."""

    name: str
    trainable: int
    labelled: int
    node_id: int


def gather_sites(grid: Grid, exchange: Exchange, sites: Iterable[SiteSummary]) -> list[Site]:
    """Deal the simulated sites over whichever nodes there are, once each has said hello."""
    greeted: set[int] = set()
    deadline = time.monotonic() + _JOIN_SECONDS
    # Nodes are still registering when a ServerApp starts, so look again after each greeting.
    while (new := set(grid.get_node_ids()) - greeted) or not greeted:
        if new:
            _greet(exchange, sorted(new))
            greeted |= new
        elif time.monotonic() > deadline:
            raise RunError(
                f"No Flower node joined within {_JOIN_SECONDS} s. See the SuperLink's log."
            )
        else:
            time.sleep(0.1)
    nodes = cycle(sorted(greeted))
    return [Site(site.name, site.trainable, site.labelled, next(nodes)) for site in sites]


def _greet(exchange: Exchange, node_ids: list[int]) -> None:
    ours = code_fingerprint()
    for reply in exchange.replies(Message(hello_content(ours), node, HELLO) for node in node_ids):
        if reply.has_error():
            raise RunError(f"The ClientApp could not start: {reply.error.reason}")
        if (theirs := read_hello(reply.content)) != ours:
            raise RunError(
                f"The sites run other code ({theirs}) than the server ({ours}). Flower's local "
                "daemon gives them the code of the folder it was first started in. Stop that "
                "flower-superlink process and submit again, or use `fedltf run runtime=ray`."
            )
