"""The messages that keep a long or interrupted exchange going. None holds a task's result.

A Flower node does one message at a time, and says nothing meanwhile. So a site's worker answers
that it is `busy`, and the server then polls for the reply by the id of its request.
"""

from contextlib import suppress
from typing import Any, cast

from flwr.app import ConfigRecord, RecordDict
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from google.protobuf.message import DecodeError

# A ping is answered with nothing. Its answer shows that the node is past all earlier messages.
PING, POLL = "query.ping", "query.poll"
LARGEST_PIECE = 2**20  # Two pieces are sent at once, and each must arrive within 30 s.


def with_request_id(content: RecordDict, request_id: str) -> RecordDict:
    return RecordDict({**content, "request": ConfigRecord({"id": request_id})})


def read_request_id(content: RecordDict) -> str:
    return str(content.config_records.get("request", ConfigRecord()).get("id", ""))


def busy_content(doing: str) -> RecordDict:
    return RecordDict({"busy": ConfigRecord({"doing": doing})})


def read_busy(content: RecordDict) -> str | None:
    """Return what the site is doing, if the reply says only that."""
    record = content.config_records.get("busy")
    return None if record is None else f"{record.get('doing', '')!s:.80}"


def packed(content: RecordDict) -> RecordDict:
    """Put the small records into one, since Flower spends requests on each record and array."""
    small, room = dict[str, Any](content.config_records), LARGEST_PIECE
    for name, record in sorted(content.array_records.items(), key=lambda x: x[1].count_bytes()):
        if (room := room - record.count_bytes()) >= 0:
            small[name] = record
    joined = recorddict_to_proto(RecordDict(small)).SerializeToString()
    large = {name: record for name, record in content.items() if name not in small}
    return RecordDict({**large, "packed": ConfigRecord({"records": joined})})


def is_packed(content: RecordDict) -> bool:
    return "packed" in content


def unpacked(content: RecordDict) -> RecordDict:
    """Undo `packed`. What cannot be read is left out, for the usual checks to miss."""
    records = {name: record for name, record in content.items() if name != "packed"}
    with suppress(KeyError, TypeError, ValueError, DecodeError):
        joined = RecordDictProto.FromString(
            cast(bytes, content.config_records["packed"]["records"])
        )
        records |= recorddict_from_proto(joined)
    return RecordDict(records)
