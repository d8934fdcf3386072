"""Send messages, and hand back the replies one at a time, in the order sent, by a deadline."""

import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.serverapp import Grid

from fedltf_core.events import Event, emit
from fedltf_core.settings.groups import FederationSettings
from fedltf_core.wire.protocol import (
    HELLO,
    NEEDS_LESS_MEMORY,
    array_bytes,
    models_record,
    read_lacking,
    with_frozen,
)
from fedltf_core.wire.weights import Weights, digest
from server_app.transport.delivery import Delivery, Link, ReplyPoller, UndeliverableError
from server_app.transport.reply_checks import by_cause

SPOOL_PREFIX = ".spool-"
NO_NODE = 0
NOTE_SECONDS = 20  # How often a run says whom it waits for.
_POLL_SECONDS, _LOOK_AHEAD_SECONDS = 0.05, 0.5
_TTL_MARGIN_SECONDS, _LONGEST_TTL_SECONDS = 60, 90 * 86400
_GAVE_UP = 100  # No error code of Flower's.


class FrozenInputs:
    """Models that stay as they are for a whole phase, and so are sent only where lacking."""

    def __init__(self, weights: Mapping[str, Weights]) -> None:
        self.weights = weights
        self.digests = {name: digest(model) for name, model in weights.items()}
        self._records: dict[frozenset[str], ArrayRecord] = {}

    def named_in(self, content: RecordDict, attach: Iterable[str] = ()) -> RecordDict:
        """Add the digests to an order, and the weights of the models in `attach`."""
        names = frozenset(attach) & frozenset(self.weights)
        if names not in self._records:  # One copy serves the messages of all sites.
            self._records[names] = models_record(
                {name: self.weights[name] for name in sorted(names)}
            )
        return with_frozen(content, self.digests, self._records[names])


@dataclass
class _Request:
    site: str
    message: Message
    pending_id: str | None = None
    delivery: Delivery | None = None
    failed: bool = False
    resent: bool = False
    spooled: Path | None = None


class Exchange:
    """The sender of messages, which hands back the replies in order.

    Holds one reply in memory at a time. One that comes before its turn waits on disk.

    Replies are fetched by the id of their message, so a late one can never enter a later round.

    Args:
        window: How many messages may be under way at once.
        remote: The run's settings, if the nodes are other machines, which can fail and stall.
        packs: That of a Link.
    """

    def __init__(
        self,
        grid: Grid,
        spool_parent: Path | None,
        *,
        window: float = math.inf,
        remote: FederationSettings | None = None,
        packs: bool = False,
    ) -> None:
        self.grid = grid
        self.spool_parent = spool_parent
        self.bytes_up = self.bytes_down = 0
        self.need_less_memory: set[str] = set()  # The sites that said so in the latest exchange.
        self._window = window
        self._remote, self._quiet_until, self._asking = remote, 0.0, False
        self._link = Link(grid, ReplyPoller(grid), bool(remote.patience), packs) if remote else None
        self._requests: list[_Request] = []
        self._delivered: set[tuple[str, str]] = set()
        self._frozen, self._deadline = FrozenInputs({}), math.inf

    def replies(
        self,
        messages: Iterable[tuple[str, Message]],
        frozen: FrozenInputs | None = None,
        timeout: float | None = None,
    ) -> Iterator[Message]:
        """Yield exactly one reply for each site's message: an error if it gave none in time."""
        self._frozen, self.need_less_memory = frozen or FrozenInputs({}), set()
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._quiet_until = time.monotonic() + NOTE_SECONDS
        self._requests = requests = [_Request(site, message) for site, message in messages]
        with tempfile.TemporaryDirectory(prefix=SPOOL_PREFIX, dir=self.spool_parent) as spool:
            for turn, request in enumerate(requests):
                reply = self._await(request, requests[turn:], Path(spool))
                if reply is None and request.message.metadata.dst_node_id == NO_NODE:
                    reply = _error(request, "it is not connected")
                if reply and reply.has_error() and reply.error.code == NEEDS_LESS_MEMORY:
                    self.need_less_memory.add(request.site)
                yield reply or _error(request, f"no reply within {timeout:g} s")
        self._requests = []
        if self._link:
            self._link.poller.abandon()

    def _await(self, request: _Request, remaining: list[_Request], spool: Path) -> Message | None:
        if request.spooled:
            content = request.spooled.read_bytes()
            request.spooled.unlink()
            return message_from_proto(MessageProto.FromString(content))
        sendable = [each for each in remaining if each.message.metadata.dst_node_id != NO_NODE]
        began = looked_ahead = time.monotonic()
        while sendable and sendable[0] is request and time.monotonic() < self._deadline:
            waiting = [each for each in sendable if not each.spooled]
            under_way = waiting[: int(min(self._window, len(waiting)))]
            for each in under_way:
                if each.pending_id is None and each.delivery is None:
                    self._push(each, self._undelivered(each.site))
            if (reply := self._take(request)) is not None:
                return reply
            # Each look at a remote reply is a request, and only this one is needed now.
            looks_ahead = not self._link or time.monotonic() - looked_ahead > _LOOK_AHEAD_SECONDS
            looked_ahead = time.monotonic() if looks_ahead else looked_ahead
            for each in under_way[1:] if looks_ahead else ():
                if (early := self._take(each)) is not None:
                    each.spooled = spool / str(id(each))
                    each.spooled.write_bytes(message_to_proto(early).SerializeToString())
                    del early
            self._say_who_is_awaited(under_way)
            pause = _POLL_SECONDS + (time.monotonic() - began) / 10 * bool(self._link)
            time.sleep(min(pause, _LOOK_AHEAD_SECONDS))
        return None

    def _undelivered(self, site: str) -> list[str]:
        digests = self._frozen.digests
        names = [name for name in digests if (site, digests[name]) not in self._delivered]
        self._delivered.update((site, digests[name]) for name in names)
        return names

    def _push(self, request: _Request, attach: Iterable[str]) -> None:
        content = self._frozen.named_in(request.message.content, attach)
        self.bytes_down += array_bytes(content)
        sent = request.message.metadata
        # Expiry is no deadline, but it spares a site that comes back the orders that it missed.
        left = max(0, self._deadline - time.monotonic())
        ttl = min(_LONGEST_TTL_SECONDS, left + _TTL_MARGIN_SECONDS)
        message = Message(
            content, sent.dst_node_id, sent.message_type, ttl=ttl, group_id=sent.group_id
        )
        if self._link:
            request.delivery = Delivery(self._link, message, time.monotonic() + ttl)
            request.delivery.begin()
        else:
            request.pending_id = next(iter(self.grid.push_messages([message])), None) or ""

    def _take(self, request: _Request) -> Message | None:
        try:
            reply = self._pull(request)
        except UndeliverableError as why:
            reply = _error(request, str(why))
        if reply is None or time.monotonic() > self._deadline:
            return None
        if reply.has_error():
            request.failed = True
            return reply
        if (lacking := read_lacking(reply.content)) and not request.resent:
            request.resent = True
            self._push(request, lacking)
            return self._take(request)
        self.bytes_up += array_bytes(reply.content)
        request.delivery = None
        return reply

    def _pull(self, request: _Request) -> Message | None:
        if not (delivery := request.delivery):
            if not request.pending_id:
                raise UndeliverableError("Flower did not accept the message")
            return next(iter(self.grid.pull_messages([request.pending_id])), None)
        if (reply := delivery.advance()) is not None:
            return reply
        assert self._remote
        if (patience := self._remote.patience) and delivery.seconds_missing > patience:
            raise UndeliverableError(f"{delivery.describe()}, past federation.patience")
        # Whoever sends a hello looks again for the nodes that were away.
        is_hello = request.message.metadata.message_type == HELLO
        if delivery.is_away(self._remote.join_timeout) and (is_hello or self._enough_are_left()):
            raise UndeliverableError(delivery.describe())
        left = sum(not each.failed for each in self._requests)
        if delivery.awaits_approval and left < min(
            len(self._requests), self._remote.min_sites or math.inf
        ):
            raise UndeliverableError("its operator's answer is no longer needed")
        return None

    def _enough_are_left(self) -> bool:
        """Whether `federation.min_sites` lets the exchange end without the sites that are away."""
        assert self._remote
        least, wait = self._remote.min_sites, self._remote.join_timeout
        left = sum(
            each.message.metadata.dst_node_id != NO_NODE
            and not (each.failed or (each.delivery and each.delivery.is_away(wait)))
            for each in self._requests
        )
        return bool(least and left >= least)

    def _say_who_is_awaited(self, requests: list[_Request]) -> None:
        asking = {r.site for r in requests if r.delivery and r.delivery.awaits_approval}
        if self._link and (time.monotonic() > self._quiet_until or (asking and not self._asking)):
            self._quiet_until, self._asking = time.monotonic() + NOTE_SECONDS, bool(asking)
            awaited = [(r.site, r.delivery) for r in requests if r.delivery and not r.spooled]
            emit(Event("note", "Waiting for " + by_cause({n: d.describe() for n, d in awaited})))


def _error(request: _Request, reason: str) -> Message:
    return Message(Error(_GAVE_UP, reason), reply_to=request.message)
