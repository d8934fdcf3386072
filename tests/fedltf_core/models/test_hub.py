"""Backbones from a hub that is a server on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from fedltf_core.errors import DataError, SettingsError
from fedltf_core.models.pretrained.fetch import fetch_pretrained
from tests.support.backbones import MEAN, timm_model, transformers_model

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`fault` gives the status and the headers that a request gets in place of its file."""
    transformers_model("", folder := tmp_path / "files")
    state = SimpleNamespace(fault=lambda path: None, folder=folder)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, name = self.path.partition("?")[0].split("/")[-2:]
            content = (folder / name).read_bytes() if (folder / name).is_file() else b""
            usual = (200, {}) if content else (404, {"X-Error-Code": "EntryNotFound"})
            status, headers = state.fault(self.path) or usual
            self.send_response(status)
            headers |= {"X-Repo-Commit": COMMITS.get(revision, revision)}
            headers |= {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": len(content)}
            for key, value in headers.items():
                self.send_header(key, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        server.shutdown()


def test_a_revision_can_be_named_and_is_recorded(hub):
    specs = [fetch_pretrained(name, None)[0] for name in ("lab/vit", "lab/vit@v1")]
    assert [(x.name, x.revision, x.mean) for x in specs] == [
        ("lab/vit", commit, MEAN) for commit in COMMITS.values()
    ]


def test_only_the_hubs_own_word_means_that_there_is_no_processor(hub):
    hub.fault = lambda path: (429, {}) if path.endswith(f"{COMMITS['main']}/config.json") else None
    with pytest.raises(DataError, match="did not say whether"):
        fetch_pretrained("lab/vit", None)

    hub.fault = lambda path: None
    assert fetch_pretrained("lab/vit", None)[0].mean == MEAN
    (hub.folder / "preprocessor_config.json").unlink()
    assert fetch_pretrained("lab/bare", None)[0].mean == (0.485, 0.456, 0.406)


def test_a_mirror_may_say_not_found_without_the_hubs_error_code(hub):
    hub.fault = lambda path: (404, {}) if path.endswith("/processor_config.json") else None

    assert fetch_pretrained("lab/vit", None)[0].mean == MEAN


def test_a_gated_model_says_to_log_in(hub):
    hub.fault = lambda _: (401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Please log in."})
    with pytest.raises(DataError, match="Please log in"):
        fetch_pretrained("lab/vit", None)


def test_a_backbone_of_one_size_gets_it_or_names_it(tmp_path):
    timm_model("crossvit_tiny_240", tmp_path)

    assert fetch_pretrained(str(tmp_path), None)[0].input_size == 240
    with pytest.raises(SettingsError, match=r"model\.input_size=240"):
        fetch_pretrained(str(tmp_path), 128)
