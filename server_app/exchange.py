"""Send a round's messages, and hand back the replies one at a time, in the order sent."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.serverapp import Grid

from fedltf_core.protocol import array_bytes, read_lacking, with_frozen
from fedltf_core.weights import Weights, digest

SPOOL_PREFIX = ".spool-"
_POLL_SECONDS = 0.05


class FrozenInputs:
    """Models that stay as they are for a whole phase, and so are sent only where lacking."""

    def __init__(self, weights: Mapping[str, Weights]) -> None:
        self._weights = weights
        self._digests = {name: digest(model) for name, model in weights.items()}

    def named_in(self, content: RecordDict, attach: Iterable[str] = ()) -> RecordDict:
        attached = {name: self._weights[name] for name in attach if name in self._weights}
        return with_frozen(content, self._digests, attached)


@dataclass
class _Request:
    message: Message
    pending_id: str
    resent: bool = False
    spooled: Path | None = None


class Exchange:
    """Holds one reply in memory at a time. One that comes before its turn waits on disk."""

    def __init__(self, grid: Grid, spool_parent: Path, frozen: FrozenInputs | None = None) -> None:
        self.bytes_up = self.bytes_down = 0
        self._grid = grid
        self._spool_parent = spool_parent
        self._frozen = frozen or FrozenInputs({})

    def replies(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Yield exactly one reply for each message."""
        requests = [_Request(message, self._push(message)) for message in messages]
        with tempfile.TemporaryDirectory(prefix=SPOOL_PREFIX, dir=self._spool_parent) as spool:
            for turn, request in enumerate(requests):
                while (reply := self._take(request)) is None:
                    self._spool_early(requests[turn + 1 :], Path(spool))
                    time.sleep(_POLL_SECONDS)
                yield reply

    def _push(self, message: Message, attach: Iterable[str] = ()) -> str:
        content = self._frozen.named_in(message.content, attach)
        self.bytes_down += array_bytes(content)
        sent = message.metadata
        addressed = Message(content, sent.dst_node_id, sent.message_type, group_id=sent.group_id)
        return next(iter(self._grid.push_messages([addressed])), "")

    def _take(self, request: _Request) -> Message | None:
        if request.spooled:
            return message_from_proto(MessageProto.FromString(request.spooled.read_bytes()))
        if not request.pending_id:
            return Message(Error(0, "Flower did not accept the message"), reply_to=request.message)
        reply = next(iter(self._grid.pull_messages([request.pending_id])), None)
        if reply is None or reply.has_error():
            return reply
        if (lacking := read_lacking(reply.content)) and not request.resent:
            request.pending_id, request.resent = self._push(request.message, lacking), True
            return self._take(request)
        self.bytes_up += array_bytes(reply.content)
        return reply

    def _spool_early(self, requests: Iterable[_Request], spool: Path) -> None:
        for request in requests:
            if not request.spooled and (reply := self._take(request)) is not None:
                request.spooled = spool / str(id(request))
                request.spooled.write_bytes(message_to_proto(reply).SerializeToString())
