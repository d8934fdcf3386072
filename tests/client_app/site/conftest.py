import pytest

from fedltf.deploy import worker
from server_app.transport import delivery, exchange
from tests.support.nodes import NAMES, Deployed, Nodes
from tests.support.user_data import make_sites


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_PATIENCE_SECONDS", 60)  # Keeps the sites in order.
    monkeypatch.setattr(worker, "_ANSWER_WITHIN_SECONDS", 60)
    monkeypatch.setattr(delivery, "_ASK_AGAIN_SECONDS", 0)
    monkeypatch.setattr(exchange, "_LOOK_AHEAD_SECONDS", 0.01)
    return make_sites(tmp_path / "images", NAMES, count=8)


@pytest.fixture
def nodes(images):
    return Nodes(images.parent)


@pytest.fixture
def deployed(images):
    return Deployed(images.parent)
