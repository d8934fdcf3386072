import pytest

from server_app.transport import reply_poller
from tests.support.nodes import NAMES, Nodes
from tests.support.user_data import (
    make_sites,
)


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_poller, "_PATIENCE_SECONDS", 60)  # Keeps the sites in order.
    make_sites(tmp_path / "images", NAMES, count=8)
    return Nodes(tmp_path)
