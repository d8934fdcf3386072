"""`fedltf deploy check` names each fault. test_production.py has a site that passes it."""

import shutil
import ssl
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from fedltf.processes import flower_environment, free_port
from tests.support.deployment import init, serving
from tests.support.user_data import cli, make_classes


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "")  # So that what the check does to it is undone.
    folder = init(tmp_path, "--site", "north", server=f"127.0.0.1:{free_port()}")
    return folder / "sites/north"


@contextmanager
def server_for(site, seconds_behind=0):
    class Answer(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"9.9 0123456789ab")

        def date_time_string(self, timestamp=None):
            return super().date_time_string(time.time() - seconds_behind)

    tls, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), site.parents[1] / "server"
    tls.load_cert_chain(server / "server.crt", server / "server.key")
    with serving(Answer, tls) as port:
        lines = (site / "site.toml").read_text().splitlines()
        lines[1] = f'server = "127.0.0.1:{port}"'
        (site / "site.toml").write_text("\n".join(lines))
        yield


def findings(site, *more):
    result = cli("deploy", "check", site, *more)
    assert result.exit_code == 2
    return {line[:12].strip(): line[13:] for line in result.stdout.splitlines()}


def test_a_server_that_is_down_and_missing_images_each_get_their_remedy(site):
    found = findings(site)
    assert list(found) == ["address", "certificate", "clock", "key", "version", "data", "disk"]
    assert found["address"].startswith("FAILED")
    assert "HTTPS_PROXY" in found["address"]
    assert found["key"] == "not tested"
    assert "Set data-path" in found["data"]


@pytest.mark.parametrize(("seconds", "words"), [(8, "s ahead of"), (-400, "s behind")])
def test_a_wrong_clock_is_named_and_the_key_is_not_blamed(site, seconds, words):
    with server_for(site, seconds_behind=seconds):
        found = findings(site)
    assert found["clock"].startswith("FAILED")
    assert words in found["clock"]
    assert found["key"] == "not tested"


def test_another_release_and_a_full_disk_are_named(site, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    with server_for(site, seconds_behind=-100):
        found = findings(site, make_classes(tmp_path / "images", 3))
    assert found["clock"].startswith("ok")
    assert "the server has 9.9" in found["version"]
    assert found["data"].split(None, 1) == [
        "ok",
        "9 images, 3 classes: bag (3), boot (3), trouser (3).",
    ]
    assert "Free some space" in found["disk"]


def test_the_certificate_of_another_deployment_is_not_trusted(site, tmp_path):
    shutil.copy(init(tmp_path / "other", "--site", "a") / "server/ca.crt", site)
    with server_for(site):
        found = findings(site)
    assert found["address"].startswith("ok")
    assert "ca.crt is this deployment's" in found["certificate"]


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        ("", "a.org", "127.0.0.1,localhost,a.org"),
        ("b", "a,b", "127.0.0.1,localhost,b,a"),
        ("", "*", "*"),
    ],
)
def test_the_users_own_exceptions_to_a_proxy_are_kept(
    tmp_path, monkeypatch, lower, upper, expected
):
    monkeypatch.setenv("no_proxy", lower)
    monkeypatch.setenv("NO_PROXY", upper)
    environment = flower_environment(tmp_path)
    assert environment["no_proxy"] == environment["NO_PROXY"] == expected
