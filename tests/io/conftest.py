"""HTTP and RTSP servers on loopback."""

import base64
import io
import socketserver
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import av
import numpy as np
import pytest

from mixdet.io import connections, streams


class StreamHandler(BaseHTTPRequestHandler):
    """Answers with `server.routes[path]`: the bytes of a file, or a function of the handler."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.close_connection = True
        self.server.requests.append(path := urlsplit(self.path).path)
        route = self.server.routes.get(path)
        with suppress(ConnectionError):
            if self.server.credentials and not is_authorized(self.server, self.headers):
                self.send_headers(401, WWW_Authenticate='Basic realm="test"', Content_Length=0)
            elif callable(route):
                route(self)
            else:
                self.send_headers(200 if route else 404, Content_Length=len(route or b""))
                self.wfile.write(route or b"")

    def send_headers(self, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def write_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class RtspHandler(socketserver.StreamRequestHandler):
    """Plays `server.images` as H.264 over interleaved RTP, and disconnects."""

    def handle(self):
        with suppress(ConnectionError):
            while request_line := self.rfile.readline():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = dict(line.split(": ", 1) for line in lines)
                method, status, body = request_line.split()[0].decode(), "200 OK", ""
                reply = f"CSeq: {headers['CSeq']}\r\nSession: 1\r\n"
                if not is_authorized(self.server, headers):
                    status = "401 Unauthorized"
                    reply += 'WWW-Authenticate: Basic realm="test"\r\n'
                elif method == "DESCRIBE":
                    body = "v=0\r\ns=test\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
                elif method == "SETUP":
                    reply += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                reply += f"Content-Length: {len(body)}\r\n"
                self.wfile.write(f"RTSP/1.0 {status}\r\n{reply}\r\n{body}".encode())
                if method == "PLAY":
                    self.send_video()
                    return

    def send_video(self):
        buffer = io.BytesIO()
        with av.open(buffer, "w", "h264") as container:
            options = {"tune": "zerolatency", "x264-params": "threads=1"}
            stream = container.add_stream("libx264", 25, options, width=96, height=48)
            for image in self.server.images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        timestamp = 0
        for sequence, unit in enumerate(buffer.getvalue().split(b"\0\0\1")[1:]):
            is_slice = unit[0] & 31 in (1, 5)
            header = struct.pack(">BBHII", 128, 96 + 128 * is_slice, sequence, timestamp, 1)
            packet = header + unit.rstrip(b"\0")
            self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            timestamp += 3600 * is_slice


def is_authorized(server, headers):
    return headers.get("Authorization") == f"Basic {base64.b64encode(server.credentials).decode()}"


def run_server(server):
    server.daemon_threads, server.stopped = True, threading.Event()
    server.host = f"127.0.0.1:{server.server_address[1]}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        yield server
        server.stopped.set()
        server.shutdown()


@pytest.fixture
def short_retries(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(streams, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(connections, "TIMEOUT_SECONDS", 60)


@pytest.fixture
def http_server(short_retries):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StreamHandler)
    server.routes, server.requests, server.credentials = {}, [], None
    yield from run_server(server)


@pytest.fixture
def rtsp_server(short_retries):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), RtspHandler)
    server.images = [np.full((48, 96, 3), 5 * index, np.uint8) for index in range(40)]
    yield from run_server(server)
