"""All that a deployment needs of Flower beyond its public interface. Written for Flower 1.42.

It also has the messages that keep a long or interrupted exchange going. None holds a result.

A Flower node does one message at a time, and says nothing meanwhile. So a site's worker answers
that it is `busy`, and the server then polls for the reply by the id of its request.
"""

import logging
import shutil
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import (
    HEARTBEAT_PATIENCE,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    Status,
)
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.control_pb2 import ListNodesRequest
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.message import DecodeError

# A ping is answered with nothing. Its answer shows that the node is past all earlier messages.
PING, POLL = "query.ping", "query.poll"
LARGEST_PIECE = 2**20  # Two pieces are sent at once, and each must arrive within 30 s.
# The seconds by which a node's clock may be ahead of the server's, and behind it.
MOST_FAST, MOST_SLOW = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
SITE_ENVIRONMENT = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(LARGEST_PIECE)}  # Flower's is 5 MiB.
_FIRST_BACKOFF_SECONDS, _SHORTEST_PAUSE_SECONDS, _AWAIT_WORKER_SECONDS = 0.05, 0.1, 0.01
_LOOK_FOR_ENDED_RUNS_SECONDS, _FORGET_RUNS_SECONDS = 1, 5
Address = tuple[str, int]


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


def shorten_pull_backoff() -> None:
    """Flower waits a second for any part of a message that is not there at the first look."""
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        cast(dict[str, Any], pull.__kwdefaults__)["initial_backoff"] = _FIRST_BACKOFF_SECONDS


def run_supernode(tell_worker: Callable[[int], object]) -> None:
    """Run Flower's SuperNode. It tells its worker 0 for a new task, or the id of a run that ended.

    Flower pauses 3 s between looks for work, so look sooner while messages keep coming. It also
    keeps every task and bundle, and searches them all at each look, so drop those that are done.
    """
    from flwr.supercore.run import RunNotRunningException
    from flwr.supernode import start_client_internal as node
    from flwr.supernode.cli import flower_supernode

    pull_message, push_messages = node._pull_and_store_message, node._push_messages
    last_reply = last_look = time.monotonic()

    def pull_or_tidy(**arguments: Any) -> int | None:
        nonlocal last_look
        if (pulled := pull_message(**arguments)) is not None:
            tell_worker(0)
            return pulled
        state = arguments["state"]
        with state.lock_task_store:
            tasks = state.task_store.items()
            state.task_store = {n: x for n, x in tasks if x.status.status != Status.FINISHED}
        if time.monotonic() - max(last_look, last_reply) > _LOOK_FOR_ENDED_RUNS_SECONDS:
            last_look = time.monotonic()
            for run in list(state.run_store.values()):
                try:
                    arguments["get_run"](run.run_id)
                except httpx.HTTPStatusError:  # The server is in trouble, which ends no run.
                    continue
                except RunNotRunningException:
                    del state.run_store[run.run_id]
                    state.run_series_context_store.pop(run.series_id, None)
                    if all(other.fab_hash != run.fab_hash for other in state.run_store.values()):
                        state.fab_store.pop(run.fab_hash, None)
                    tell_worker(run.run_id)
        return None

    def push_and_note(**arguments: Any) -> None:
        nonlocal last_reply
        push_messages(**arguments)
        last_reply = time.monotonic()

    def pause(seconds: float) -> None:
        between_looks = _SHORTEST_PAUSE_SECONDS + (time.monotonic() - last_reply) / 20
        time.sleep(min(seconds, between_looks) if seconds > 1 else _AWAIT_WORKER_SECONDS)

    vars(node).update(
        time=SimpleNamespace(sleep=pause),
        _pull_and_store_message=pull_or_tidy,
        _push_messages=push_and_note,
    )
    flower_supernode()


def run_superlink(is_allowed: Callable[[Address, Address], bool]) -> None:
    """Run Flower's SuperLink, which asks for no password, for the connections that are allowed.

    Any may use the nodes' routes, which need a key. `is_allowed` takes a connection's two ends.
    """
    from flwr.supercore.logger import console_handler
    from flwr.superlink import main
    from flwr.superlink.cli import flower_superlink
    from starlette.responses import PlainTextResponse

    create_app, middleware = main.create_app, main._get_middleware()

    def guarded_app(*arguments: Any) -> Any:
        app, allowed = create_app(*arguments), dict[Address, Address]()
        state = app.state.linkstate_factory.state()
        threading.Thread(target=_forget_ended_runs, args=(state,), daemon=True).start()

        async def guard(scope: Any, receive: Any, send: Any) -> None:
            is_open = scope["type"] == "lifespan" or scope["path"].startswith("/v1/fleet/")
            # Uvicorn has one such object for each connection, and a port may be used again.
            if not is_open and allowed.get(client := scope["client"]) is not client:
                if not is_allowed(client, scope["server"]):
                    refusal = "Only the account that runs this server may control it."
                    return await PlainTextResponse(refusal, 403)(scope, receive, send)
                allowed[client] = client
            return await app(scope, receive, send)

        return guard

    console_handler.setLevel(logging.WARNING)  # Else it has a line for each message.
    # Without --enable-event-log, these only pass each request on, and that takes a while.
    needed = [x for x in middleware if "EventLog" not in str(x.cls)]
    vars(main).update(create_app=guarded_app, _get_middleware=lambda: needed)
    flower_superlink()


def _forget_ended_runs(state: Any) -> None:
    """Flower keeps each run's log and bundle in memory, and an unpacked copy on disk."""
    from flwr.common.config import get_project_dir

    forgotten, ended = set[int](), list[Any]()
    while True:
        time.sleep(_FORGET_RUNS_SECONDS)  # For the last lines of the log to be fetched.
        runs = [run for run in state.get_run_info() if run.run_id not in forgotten]
        in_use = {run.fab_hash for run in runs if run.status.status != Status.FINISHED}
        for run in ended:
            forgotten.add(run.run_id)
            state.task_logs.pop(run.primary_task_id, None)
            if run.fab_hash not in in_use:
                state.fab_store.pop(run.fab_hash, None)
                shutil.rmtree(get_project_dir(run.fab_id, run.fab_version, run.fab_hash), True)
        ended = [
            x for x in runs if x.status.status == Status.FINISHED and x.run_id not in forgotten
        ]


@dataclass
class Task:
    """A message that the SuperNode holds for its worker. `bundle` is the run's code, unopened."""

    message: Message
    context: Context
    bundle: bytes
    reply: Message | None = None


class TaskQueue:
    """The worker's end of a SuperNode that was started with `--isolation=process`.

    Flower's own worker would install each bundle and import it. This one never does.
    """

    def __init__(self, port: int, secret: bytes) -> None:
        shorten_pull_backoff()
        acquire = frozenset({"/flwr.proto.Runtime/AcquireTask"})
        self._address = f"127.0.0.1:{port}"
        self._client = self._connect(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=acquire)
        )

    @contextmanager
    def next_task(self) -> Iterator[Task | None]:
        """Yield a task if there is one, and send the reply that the block leaves in it."""
        from flwr.supernode.runtime import run_clientapp as flower

        # A task of the second kind is refused. Left alone, it would hold the node for ever.
        kinds = [TaskType.CLIENT_APP, TaskType.AGENT_APP]
        acquired = self._client.AcquireTask(AcquireTaskRequest(supported_task_types=kinds))
        if not acquired.token:
            yield None
            return
        with self._connect(RuntimeTokenHttpInterceptor(acquired.token)) as client:
            heartbeat = HeartbeatSender(lambda: _send_heartbeat(client))
            heartbeat.start()
            try:
                message, context, _, bundle = flower.pull_task_input(client)
                if came_packed := message.has_content() and is_packed(message.content):
                    message.content = unpacked(message.content)
                task = Task(message, context, bundle.content)
                yield task if acquired.task.type == TaskType.CLIENT_APP else None
                reply = task.reply or Message(
                    Error(0, "this node runs only FedLTF"), reply_to=message
                )
                if came_packed and reply.has_content():
                    reply.content = packed(reply.content)
                flower.push_message(client, reply, context)
                flower.push_task_output(client, None, "completed", "")
            finally:
                heartbeat.stop()

    def _connect(self, interceptor: Any) -> RuntimeHttpClient:
        # Plain HTTP on loopback. An empty context spares each task the loading of certificates.
        unused = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return RuntimeHttpClient(
            f"http://{self._address}", interceptors=[interceptor], verify=unused
        )


def _send_heartbeat(client: RuntimeHttpClient) -> bool:
    """Never ask for a retry: if the task has expired, sending its reply says so."""
    with suppress(httpx.HTTPError):
        client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
    return True


def is_key_registered(server: str, authority: Path, key_file: Path) -> bool:
    """Ask the server, without going online. Raise httpx.HTTPError if it gives no such answer."""
    key: Any = load_ssh_private_key(key_file.read_bytes(), None)
    signing = NodeAuthHttpInterceptor(key, key.public_key())
    # The server looks the key up before it finds fault with this interval.
    request = ActivateNodeRequest(
        public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=1
    )
    with FleetHttpClient.from_server_address(
        server, False, authority.read_bytes(), [signing]
    ) as client:
        try:
            client.ActivateNode(request)
        except httpx.HTTPStatusError as error:
            if (answer := FlowerError.from_json(error.response.text)) is None:
                raise
            return answer.code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL
    return True


def last_heartbeats(port: int, authority: Path) -> dict[str, tuple[bool, float]]:
    """Give, for each node that has joined, whether it is online and, to a minute, its last beat."""
    with ControlHttpClient.from_server_address(
        f"127.0.0.1:{port}", False, authority.read_bytes(), []
    ) as client:
        nodes = client.ListNodes(ListNodesRequest()).nodes_info
    return {
        node.name: (
            node.status == "online",
            node.online_until - HEARTBEAT_PATIENCE * node.heartbeat_interval,
        )
        for node in nodes
        if node.status in ("online", "offline")
    }
