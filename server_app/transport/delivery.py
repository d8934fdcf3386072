"""See one message through to its reply, over a link that fails and to a site that takes long."""

import threading
import time
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedltf_core.events import format_duration
from fedltf_core.wire.flower_internals import (
    PING,
    POLL,
    is_packed,
    packed,
    read_busy,
    shorten_pull_backoff,
    unpacked,
    with_request_id,
)
from fedltf_core.wire.protocol import AWAITING_APPROVAL, HELLO, UNKNOWN_REQUEST

_PATIENCE_SECONDS = 2.0
# Flower's codes: the order is gone, the reply is gone, the node is offline, its process died.
_LOST = (3, 4, 5, 8)
_PING_AFTER_SECONDS, _PING_TTL_SECONDS, _ASK_AGAIN_SECONDS = 30.0, 120.0, 2.0
_DOWNLOAD_SECONDS = 20.0  # From the SuperLink, which Flower retries only every 10 s.
_MOST_SENDINGS = 10


class ReplyPoller:
    """A puller of replies that no single one can hold up.

    Each pull is waited for briefly, so replies overlap in memory only if they are slow.
    """

    def __init__(self, grid: Grid) -> None:
        shorten_pull_backoff()
        self._grid = grid
        self._running: dict[str, Future[Message | None]] = {}

    def pull(self, message_id: str) -> Message | None:
        """Return the reply if it has arrived whole. Otherwise the pull goes on in a thread."""
        if message_id not in self._running:
            self._running[message_id] = future = Future[Message | None]()
            # A daemon, which an executor's threads are not: it must not keep the process alive.
            threading.Thread(target=self._fetch, args=(message_id, future), daemon=True).start()
            wait([future], _PATIENCE_SECONDS)
        return self._running.pop(message_id).result() if self._running[message_id].done() else None

    def is_pulling(self, message_id: str) -> bool:
        return message_id in self._running

    def abandon(self) -> None:
        """Forget the pulls that are still under way."""
        self._running.clear()

    def _fetch(self, message_id: str, future: "Future[Message | None]") -> None:
        try:
            future.set_result(next(iter(self._grid.pull_messages([message_id])), None))
        except BaseException as error:
            future.set_exception(error)


class UndeliverableError(Exception):
    """Says why a message will get no reply."""


@dataclass
class Link:
    """What the deliveries of one exchange share.

    Attributes:
        resend: Whether a lost message goes again.
        packs: Whether the sites have a worker, which takes packed messages.
    """

    grid: Grid
    poller: ReplyPoller
    resend: bool
    packs: bool
    _online: frozenset[int] = frozenset()
    _looked_at: float = -1e9

    def is_online(self, node: int) -> bool:
        if time.monotonic() - self._looked_at > 1:
            self._online = frozenset(each.node_id for each in self.grid.get_nodes())
            self._looked_at = time.monotonic()
        return node in self._online


class Delivery:
    """Call `advance` until it gives the reply. Repeating an order is harmless at a site."""

    def __init__(self, link: Link, message: Message, expires_at: float) -> None:
        self._link, self._message, self._expires_at = link, message, expires_at
        self._request_id = uuid.uuid4().hex
        self._began = self._sent_at = self._not_before = time.monotonic()
        self._pending: str | None = None
        self._ping: str | None = None
        self._passed_at: float | None = None  # When the node answered a later message.
        self._doing: str | None = None  # Set while the site is known to hold the order.
        self._sendings = 0
        self.offline_since: float | None = None
        self._asked_since: float | None = None

    @property
    def seconds_missing(self) -> float:
        """For how long the site has been offline, or has lacked its operator's approval."""
        since = self.offline_since or self._asked_since
        return time.monotonic() - since if since else 0.0

    @property
    def awaits_approval(self) -> bool:
        return self._asked_since is not None

    def is_away(self, approval_seconds: float) -> bool:
        """Whether the site is offline, or its operator has not answered in that time."""
        return bool(self.offline_since) or self.seconds_missing > approval_seconds

    def describe(self) -> str:
        waited = format_duration(self.seconds_missing)
        if self.offline_since:
            return f"it has not been connected for {waited}"
        if self._asked_since:
            return f"it has waited {waited} for its operator's `fedltf deploy approve`"
        return (
            f"{self._doing or 'at work'}, after {format_duration(time.monotonic() - self._began)}"
        )

    def begin(self) -> None:
        """Send the message now, so that all sites are at work before any reply is awaited."""
        with suppress(UndeliverableError):  # `advance` meets it again.
            self._send()

    def advance(self) -> Message | None:
        """Do what is due, and return the reply once it is there. May raise UndeliverableError."""
        if self._link.resend:
            online = self._link.is_online(self._message.metadata.dst_node_id)
            self.offline_since = None if online else self.offline_since or time.monotonic()
        if self._pending is None:
            if self.offline_since or time.monotonic() < self._not_before:
                return None
            self._send()
        assert self._pending
        if (reply := self._link.poller.pull(self._pending)) is None:
            if self._link.resend and self._is_lost(self._pending):
                self._pending = None
            return None
        self._pending = None
        if reply.has_content() and is_packed(reply.content):
            reply.content = unpacked(reply.content)
        return reply if self._is_final(reply) else None

    def _send(self) -> None:
        ttl, kind = self._expires_at - time.monotonic(), self._message.metadata.message_type
        if self._doing is None:
            if (sendings := self._sendings) == _MOST_SENDINGS:
                raise UndeliverableError(
                    f"its order or reply was lost {sendings} times; its link may be failing, or "
                    "its process dying for lack of memory"
                )
            self._sendings += 1
            self._pending = self._push(self._message.content, kind, ttl)
        else:
            self._pending = self._push(RecordDict(), POLL, ttl)
        self._sent_at, self._ping, self._passed_at = time.monotonic(), None, None

    def _push(self, content: RecordDict, kind: str, ttl: float) -> str:
        address = self._message.metadata
        named = with_request_id(content, self._request_id)
        if self._link.packs and kind != HELLO:  # Any release must be able to read that.
            named = packed(named)
        message = Message(named, address.dst_node_id, kind, ttl=ttl, group_id=address.group_id)
        if message_id := next(iter(self._link.grid.push_messages([message])), None):
            return message_id
        raise UndeliverableError("Flower did not accept the message")

    def _is_final(self, reply: Message) -> bool:
        if not reply.has_error():
            self._doing, self._asked_since = read_busy(reply.content), None
            return self._doing is None
        code = reply.error.code
        if code == AWAITING_APPROVAL:
            self._request_id, self._doing, self._sendings = uuid.uuid4().hex, None, 0
            self._asked_since = self._asked_since or time.monotonic()
            self._not_before = time.monotonic() + _ASK_AGAIN_SECONDS
            return False
        if code == UNKNOWN_REQUEST and self._doing is not None:  # The site has restarted.
            self._doing = None
            return False
        if code in _LOST and self._link.resend:
            self._not_before = time.monotonic() + 1  # Until the list of nodes is fresh.
            return False
        return True

    def _is_lost(self, pending: str) -> bool:
        """A node takes messages in order, so one that answers a later ping has dropped ours.

        No clock could tell that from a slow link or a long task.
        """
        now, poller = time.monotonic(), self._link.poller
        if self._passed_at:
            return not poller.is_pulling(pending) or now - self._passed_at > _DOWNLOAD_SECONDS
        if self._ping is None:
            if now - self._sent_at > _PING_AFTER_SECONDS and not self.offline_since:
                self._ping = self._push(RecordDict(), PING, _PING_TTL_SECONDS)
        elif (answer := poller.pull(self._ping)) is not None:
            self._ping, self._passed_at = None, None if answer.has_error() else now
            self._sent_at = now
        elif poller.is_pulling(self._ping) and now - self._sent_at > 2 * _PING_TTL_SECONDS:
            self._ping, self._sent_at = None, now  # Its own answer was cut off.
        return False
