import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from mixdet.data.download import fetch_archives
from mixdet.errors import InputError


class FlakyHandler(SimpleHTTPRequestHandler):
    """Responds with each of the server's `failures` before it serves files."""

    def do_GET(self):
        if not self.server.failures:
            super().do_GET()
        elif (status := self.server.failures.pop(0)) != "drop":
            self.send_response(status)
            self.send_header("Content-Length", "100")  # The body is missing.
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()


@pytest.fixture
def failures():
    return []


@pytest.fixture
def publish(tmp_path, monkeypatch, failures):
    """Serve an archive of one file on the loopback interface, and return {url: checksum}."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = tmp_path / "served"
    served.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(FlakyHandler, directory=served))
    server.failures = failures
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish_archive(name, member, link_to=None):
        info = tarfile.TarInfo(member)
        info.size = 2
        with tarfile.open(served / name, "w") as tar:
            tar.addfile(info, io.BytesIO(b"hi"))
            if link_to:
                link = tarfile.TarInfo("link")
                link.type, link.linkname = tarfile.SYMTYPE, link_to
                tar.addfile(link)
        checksum = hashlib.sha256((served / name).read_bytes()).hexdigest()
        return {f"http://127.0.0.1:{server.server_port}/{name}": checksum}

    yield publish_archive
    server.shutdown()
    server.server_close()


def test_fetch_archives_extracts_together_and_once(publish, tmp_path):
    directory = tmp_path / "data/voc"
    archives = publish("a.tar", "kit/a.txt") | publish("b.tar", "kit/b.txt")
    fetch_archives(archives, directory)
    assert [(directory / "kit" / name).read_text() for name in ("a.txt", "b.txt")] == ["hi", "hi"]
    (directory / "kit/a.txt").write_text("mine")
    fetch_archives(archives, directory)
    assert (directory / "kit/a.txt").read_text() == "mine"


@pytest.mark.parametrize(("suffix", "cause"), [("", "SHA256"), (".gone", "not be downloaded")])
def test_fetch_archives_failure_leaves_no_directory(publish, tmp_path, suffix, cause):
    (url,) = publish("a.tar", "a.txt")
    with pytest.raises(InputError, match=cause):
        fetch_archives({url + suffix: "0" * 64}, tmp_path / "data/voc")
    assert not (tmp_path / "data/voc").exists()


def test_fetch_archives_rejects_path_traversal(publish, tmp_path):
    archives = publish("a.tar", "a.txt") | publish("b.tar", "../../outside.txt")
    with pytest.raises(InputError, match=r"b\.tar: cannot be extracted"):
        fetch_archives(archives, tmp_path / "data/voc")
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["downloads"]


def test_fetch_archives_accepts_only_internal_links(publish, tmp_path):
    fetch_archives(publish("a.tar", "a.txt", link_to="a.txt"), tmp_path / "data/one")
    assert (tmp_path / "data/one/link").read_text() == "hi"
    with pytest.raises(InputError, match=r"b\.tar: cannot be extracted"):
        fetch_archives(publish("b.tar", "a.txt", link_to="../one/a.txt"), tmp_path / "data/two")


def test_fetch_archives_survives_transient_failures(publish, failures, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", (delays := []).append)
    failures += [503, 429, "drop", 200]
    fetch_archives(publish("a.tar", "a.txt"), tmp_path / "data/voc")
    assert (tmp_path / "data/voc/a.txt").read_text() == "hi"
    assert delays == [1, 7, 4, 8]
