import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from hypothesis import given
from hypothesis import strategies as st

from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.errors import RunError
from fedltf_core.events import Event, decode_event
from fedltf_core.settings.groups import FederationSettings
from fedltf_core.wire import protocol
from server_app.transport import site_registry
from server_app.transport.exchange import Exchange, FrozenInputs


def numbered_app(worked, on_work=lambda: None):
    app = ClientApp()

    @app.train()
    def reply(message, context):
        number = int(message.metadata.group_id)
        worked.append(number)
        on_work()
        report = protocol.TaskResult(number, {"m": {"float32": np.float32([number])}})
        return Message(protocol.result_content(report), reply_to=message)

    return app


def three_messages():
    return [(str(n), Message(RecordDict(), 2, "train", group_id=str(n))) for n in range(3)]


class FirstIsSlowGrid(InProcessGrid):
    def pull_messages(self, message_ids):
        first_must_wait = len(self._waiting) > 1 and next(iter(self._waiting)) in message_ids
        return [] if first_must_wait else super().pull_messages(message_ids)


def test_a_site_works_only_when_its_reply_is_wanted(tmp_path):
    worked = []
    replies = Exchange(InProcessGrid(numbered_app(worked)), tmp_path).replies(three_messages())
    next(replies)
    assert worked == [0]


def test_early_replies_wait_on_disk_for_their_turn(tmp_path):
    worked, on_disk = [], []
    app = numbered_app(worked, lambda: on_disk.append(len(list(tmp_path.glob("*/*")))))

    replies = list(Exchange(FirstIsSlowGrid(app), tmp_path).replies(three_messages()))

    assert (worked, on_disk) == ([1, 2, 0], [0, 1, 2])
    values = [protocol.read_result(reply.content).models["m"]["float32"][0] for reply in replies]
    assert values == [0, 1, 2]
    assert not list(tmp_path.iterdir())


def test_the_wait_for_nodes_has_a_deadline(tmp_path, monkeypatch):
    grid = InProcessGrid(ClientApp())
    monkeypatch.setattr(grid, "get_node_ids", list)
    with pytest.raises(RunError, match="No Flower node joined"):
        site_registry.SimulatedSiteRegistry(
            Exchange(grid, tmp_path), FederationSettings(fraction=1, join_timeout=0.2)
        )


def test_all_sites_are_sent_one_copy_of_a_frozen_model():
    frozen = FrozenInputs({"teacher": {"float32": np.zeros(9, np.float32)}})
    first, second = (frozen.named_in(RecordDict(), ["teacher"])["frozen"] for _ in range(2))
    assert first["teacher/float32"].data is second["teacher/float32"].data


def test_no_more_messages_are_under_way_than_the_window_allows(tmp_path):
    waiting = []
    grid = InProcessGrid(numbered_app([], lambda: waiting.append(len(grid._waiting))))
    list(Exchange(grid, tmp_path, window=2).replies(three_messages()))
    assert waiting == [1, 1, 0]


@given(st.text(), st.floats(0, 1), st.text("INFO :[]{}"))
def test_an_event_survives_a_shared_log_line(text, done, other_output):
    event = Event("note", text, done)
    assert len(event.encoded().splitlines()) == 1
    assert decode_event(other_output + event.encoded() + other_output) == event
    assert decode_event(event.encoded()[:-1]) is None
    assert decode_event(other_output) is None
