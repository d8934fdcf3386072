"""A Flower Grid that calls the ClientApp directly: no daemon, and no wait for Ray.

A Grid cannot be written without three of Flower's internals: TaskIdentity, Run and a message's id.
"""

import uuid
from collections.abc import Iterable, Mapping
from functools import partial

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from client_app.app import new_app, work
from client_app.job import KeptBuffers
from fedltf_core.hardware import choose_hardware
from fedltf_core.settings.schema import Settings
from fedltf_core.training.lanes import Lanes
from server_app.app import app as server_app

_RUN_ID, _SERVER_NODE, _SITE_NODE = 1, 1, 2


def run(settings: Settings, run_config: Mapping[str, str]) -> None:
    """Call the ServerApp in this process, with one node that plays every site."""
    context = Context(_RUN_ID, _SERVER_NODE, {}, RecordDict(), {**run_config, "events": "direct"})
    lanes, kept = _lanes_for(settings), KeptBuffers()
    try:
        server_app(InProcessGrid(new_app(partial(work, kept=kept)), lanes), context)
    finally:
        if lanes:
            lanes.close()
        kept.free()


def _lanes_for(settings: Settings) -> Lanes[Message] | None:
    if settings.execution.lanes == 1:
        return None
    device = choose_hardware(settings.device, settings.precision).device
    return None if device.type == "mps" else Lanes(settings.execution.lanes, device)


class InProcessGrid(Grid):
    """One node, which does a message's work when its reply is pulled, so replies never pile up.

    With `lanes`, it also starts on the round's next orders, and keeps their replies for their turn.
    """

    def __init__(self, app: ClientApp, lanes: Lanes[Message] | None = None) -> None:
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, _SERVER_NODE, 1
        self._app, self._lanes = app, lanes
        self._run = Run.create_empty(_RUN_ID)
        self._waiting: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return [_SITE_NODE]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in pushed.items():
            message.metadata.__dict__["_message_id"] = message_id
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._pull(each) for each in message_ids if each in self._waiting]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _pull(self, message_id: str) -> Message:
        message = self._waiting.pop(message_id)
        if not self._lanes:
            return self._reply_to(message)
        if message.metadata.message_type != "train":
            self._lanes.abandon()  # Whatever is left missed its round's deadline.
            return self._reply_to(message)
        ahead = {
            key: partial(self._reply_to, each)
            for key, each in {message_id: message, **self._waiting}.items()
            if each.metadata.group_id == message.metadata.group_id
        }
        return self._lanes.result(message_id, ahead)

    def _reply_to(self, message: Message) -> Message:
        return self._app(message, Context(_RUN_ID, _SITE_NODE, {}, RecordDict(), {}))
