"""Fetching the weights, from a loopback server that emulates the hub."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from mixdet.backbone import weights
from mixdet.backbone.weights import BackboneWeights, fetch_weights, get_default_weights
from mixdet.errors import InputError

CONTENT = b"the weights"
KNOWN = BackboneWeights("maker/network", "a" * 40, hashlib.sha256(CONTENT).hexdigest())


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        failures = self.server.failures.get(self.command, [])
        status = failures.pop(0) if failures else self.server.status
        if status == "drop":
            return
        self.send_response(200 if status == "truncate" else status)
        self.send_header("X-Repo-Commit", KNOWN.revision)
        self.send_header("ETag", KNOWN.sha256)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(self.server.content[: 3 if status == "truncate" else None])

    def do_GET(self):
        self.do_HEAD()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.content, server.status = [], CONTENT, 200
        server.failures, server.delays = {}, []
        monkeypatch.setattr("time.sleep", server.delays.append)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(weights, "DINOV2_SMALL", KNOWN)
        weights._resolve_weights.cache_clear()
        monkeypatch.delenv("MIXDET_WEIGHTS", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_fetch_weights_downloads_pinned_revision_once_without_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert fetch_weights(get_default_weights()).read_bytes() == CONTENT
    assert set(hub.requests) == {(f"/maker/network/resolve/{'a' * 40}/model.safetensors", None)}
    hub.requests.clear()
    weights._resolve_weights.cache_clear()
    assert fetch_weights(KNOWN).read_bytes() == CONTENT
    assert not hub.requests


def test_fetch_weights_rejects_wrong_hash(hub):
    hub.content = b"something else"
    with pytest.raises(InputError, match=r"SHA-256.*Delete"):
        fetch_weights(KNOWN)


def test_fetch_weights_retries_are_bounded(hub):
    hub.status = 503
    with pytest.raises(InputError, match=r"model.safetensors.*MIXDET_WEIGHTS.*--features hog"):
        fetch_weights(KNOWN)
    assert len(hub.requests) == 6
    assert hub.delays == [1, 2, 4, 8, 16]


def test_fetch_weights_offline_fails_without_retries(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match=r"MIXDET_WEIGHTS.*--features hog"):
        fetch_weights(KNOWN)
    assert not hub.delays


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("failure", [429, 500, 503, "drop", "truncate"])
def test_fetch_weights_survives_transient_failures(hub, method, failure):
    hub.failures[method] = [failure] * 2
    assert fetch_weights(KNOWN).read_bytes() == CONTENT


def test_fetch_weights_does_not_retry_missing_file(hub):
    hub.status = 404
    with pytest.raises(InputError, match=r"Cannot download(?s:.*)404"):
        fetch_weights(KNOWN)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("field", ["repository", "revision", "sha256"])
def test_fetch_weights_never_downloads_other_weights(hub, field):
    with pytest.raises(InputError, match="MIXDET_WEIGHTS"):
        fetch_weights(replace(KNOWN, **{field: "other/thing"}))
    assert not hub.requests


def test_fetch_weights_verifies_user_file(hub, tmp_path, monkeypatch):
    path = tmp_path / "local.safetensors"
    monkeypatch.setenv("MIXDET_WEIGHTS", str(path))
    with pytest.raises(InputError, match=r"local.safetensors: cannot read"):
        fetch_weights(KNOWN)
    path.write_bytes(CONTENT[:-1])
    with pytest.raises(InputError, match=r"local.safetensors: .*damaged"):
        fetch_weights(KNOWN)
    path.write_bytes(CONTENT)
    assert fetch_weights(KNOWN) == path
    assert not hub.requests
