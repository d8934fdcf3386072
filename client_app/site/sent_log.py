"""A deployed site's own record of everything that it sent."""

import json
import math
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import Array, Message

from fedltf_core.storage.files import FORMAT_VERSION, append_to_log
from fedltf_core.wire.protocol import AWAITING_APPROVAL, REFUSED

SENT_LOG = "sent.jsonl"
_MOST_VALUES_SHOWN = 64


def log_sent(folder: Path, reply: Message, **about: object) -> None:
    """Describe the reply itself, not what went into it, so that nothing can be missing."""
    line = {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **about,
    }
    if reply.has_error():
        if reply.error.code == AWAITING_APPROVAL:  # A fixed text, every few seconds.
            return
        line["error"] = reply.error.reason
        line |= {"refused": True} if reply.error.code == REFUSED else {}
    else:
        line["text"] = {name: dict(record) for name, record in reply.content.config_records.items()}
        line["arrays"] = {
            f"{group}/{name}": {
                "shape": array.shape,
                "bytes": len(array.data),
                **({"values": array.numpy().tolist()} if _is_small(array) else {}),
            }
            for group, record in reply.content.array_records.items()
            for name, array in record.items()
        }
    append_to_log(folder / SENT_LOG, json.dumps(line))


def _is_small(array: Array) -> bool:
    return math.prod(array.shape) <= _MOST_VALUES_SHOWN
