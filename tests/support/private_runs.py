"""Tiny runs with differential privacy, and deployed sites whose orders can be sent again."""

from flwr.app import Context, Message, RecordDict

from client_app import app as client
from fedltf_core.privacy import account
from fedltf_core.wire import protocol
from tests.support.nodes import NAMES, Nodes
from tests.support.user_data import KINDS, make_sites

FROZEN = ("method=fedltf_plus", "model=lenet5", "pretrain.rounds=0", "finetune.rounds=0")
NAMED = (f"data.classes={','.join(KINDS)}", "data.channels=1", "data.image_size=8")
PRIVATE = (*FROZEN, *NAMED, "privacy.epsilon=2")


class RecordedNodes(Nodes):
    """Three sites of 12 images. `messages` has each site's orders and its replies, in order."""

    def __init__(self, root):
        super().__init__(make_sites(root / "images", NAMES, count=4).parent)
        self.messages = {name: [] for name in NAMES}

    def _reply_to(self, message):
        reply = super()._reply_to(message)
        self.messages[self.configs[message.metadata.dst_node_id]["site"]].append((message, reply))
        return reply

    def orders(self, site="north"):
        """Return the site's orders by task, each with the frozen models attached."""
        sent = [message for message, _ in self.messages[site] if "order" in message.content]
        encoder = next(m.content["frozen"] for m in sent if m.content.get("frozen"))
        for message in sent:
            if message.content.get("frozen_digests"):
                message.content["frozen"] = encoder
        return {protocol.read_order(message.content)[0].task: message for message in sent}


def ask(config, message, settings=None, **fields):
    """Send an order to the site with that node config, with other settings and fields if given."""
    order = protocol.read_order(message.content)[0]
    fields["settings"] = order.settings.with_values(settings or {})
    header = protocol.order_content(order.model_copy(update=fields))["order"]
    content = RecordDict({**message.content, "order": header})
    return client.app(
        Message(content, metadata=message.metadata), Context(1, 2, config, RecordDict(), {})
    )


def released(reply):
    assert not reply.has_error(), reply.error.reason
    return protocol.read_result(reply.content).statistics


def set_noise_aside(monkeypatch):
    monkeypatch.setattr(account, "with_noise", lambda values, sigma: values)
