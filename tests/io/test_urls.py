from pathlib import Path

import pytest

from mixdet.errors import InputError
from mixdet.io.urls import get_source_name, get_source_stem, is_stream, parse_url


def test_is_stream_prefers_an_existing_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("2024").mkdir()
    assert all(map(is_stream, [0, "0", "RTSP://host/a", "https://host/a.mp4"]))
    assert not any(map(is_stream, ["2024", Path("0"), "0.jpg", "C://a.mp4", "http:a.mp4"]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (0, "camera 0"),
        ("a@b?token=1.mp4", "a@b?token=1.mp4"),
        ("http://host/a@2x.mp4?channel=2", "http://host/a@2x.mp4?channel=2"),
        ("rtsp://admin:secret@host:554/a", "rtsp://***@host:554/a"),
        ("rtsp://secret@host/a", "rtsp://***@host/a"),
        ("rtsp://admin:s@e/c?r=e#t\n@host/a", "rtsp://***@host/a"),
        ("http://host/a?n=1&api_key=secret&Pwd=s#t", "http://host/a?n=1&api_key=***&Pwd=***"),
        ("http://host:80/a?password=sec@ret", "http://***"),
        (
            "rtsp://host/user=a&password=secret&channel=1",
            "rtsp://host/user=a&password=***&channel=1",
        ),
        ("http://host/?src=rtsp%3A%2F%2Fa%3Asecret%40b", "http://host/?src=rtsp%3A%2F%2F***%40b"),
    ],
)
def test_get_source_name_redacts_secrets(source, expected):
    assert get_source_name(source) == expected


def test_get_source_stem_is_portable():
    assert get_source_stem("rtsp://a:secret@host:554/../b?token=secret") == "host-554-b"
    assert get_source_stem("1") == "camera-1"


def test_parse_url_encodes_once():
    assert parse_url("HTTP://a:p@[s%2F@host/é b%20").geturl() == (
        "http://a:p%40%5Bs%2F@host/%C3%A9%20b%20"
    )


@pytest.mark.parametrize("url", ["file:///a.mp4", "ftp://a:secret@host", "rtsp://a:secret/1@host"])
def test_parse_url_rejects_without_quoting_secrets(url):
    with pytest.raises(InputError, match="must have the scheme") as caught:
        parse_url(url)
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None
