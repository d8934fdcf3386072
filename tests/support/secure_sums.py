"""Tiny runs with secure sums, and a tap on the messages between the server and the sites."""

from dataclasses import dataclass

from flwr.app import Error, Message

from fedltf_core.wire import secure_parts as wire
from fedltf_core.wire.protocol import Order, order_content, read_order
from tests.support.runs import EIGHT_PX

SECURE = "privacy.secure_aggregation=true"
SMALL = (EIGHT_PX, "partition.sites=3", "data.train_images=90", "data.test_images=20")
FEDAVG = (*SMALL, "method=fedavg", "model=small_cnn", "train.rounds=2")


@dataclass
class Call:
    """One order on its way to a site. `deliver` has the site answer it, at every call."""

    order: Order
    message: Message
    tap: "Tap"
    grid: object

    def deliver(self):
        reply = self.tap.honest(self.grid, self.message)
        self.tap.replies.append((self, reply))
        return reply

    def part(self, kind):
        return wire.read_part(self.message.content, kind)

    def error(self, code, reason=""):
        return Message(Error(code, reason), reply_to=self.message)

    def alter(self, *parts, **fields):
        """Replace parts of the message, and fields of its order."""
        order = order_content(self.order.model_copy(update=fields))["order"]
        self.message.content = wire.with_parts({**self.message.content, "order": order}, *parts)
        return self


class Tap:
    """Keeps every reply that a site gave, whether or not it reached the server."""

    def __init__(self, monkeypatch, grid_class):
        self.honest, self.replies, self._faults = grid_class._reply_to, [], []

        def reply_to(grid, message):
            if "order" not in message.content:
                return self.honest(grid, message)
            call = Call(read_order(message.content)[0], message, self, grid)
            for fault in self._faults:
                if fault[0] == (call.order.site, call.order.task):
                    self._faults.remove(fault)
                    return fault[1](call)
            return call.deliver()

        monkeypatch.setattr(grid_class, "_reply_to", reply_to)

    def once(self, site, task, act):
        """Have `act` answer the next such order. Several for one site and task take turns."""
        self._faults.append(((site, task), act))

    @property
    def all_faults_happened(self):
        return not self._faults

    def answers(self, kind):
        """List the calls whose reply had this part, with the part and the reply's content."""
        return [
            (call, part, reply.content)
            for call, reply in self.replies
            if not reply.has_error() and (part := wire.read_part(reply.content, kind))
        ]
