"""`mixdet detect` on a live source: Motion JPEG from a server on the loopback interface."""

import csv
import io
import json
import re
import signal
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mixdet.cli.pipeline import detect_files
from mixdet.errors import InputError
from mixdet.io.video import read_video


@pytest.fixture
def stream_url(create_frames):
    """Yield the URL, with a password, of an endless stream."""
    buffer, is_stopped = io.BytesIO(), threading.Event()
    create_frames(1)[0].save(buffer, "jpeg")
    header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {buffer.tell()}\r\n\r\n"

    class StreamHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                while not is_stopped.wait(0.005):
                    self.wfile.write(header.encode() + buffer.getvalue() + b"\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), StreamHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://user:hunter2@127.0.0.1:{server.server_port}/video"
        is_stopped.set()
        server.shutdown()


@pytest.mark.parametrize("output", ["out/out.csv", "out/out.json"])
def test_detect_stream_ctrl_c_completes_outputs(
    run_detect, stub_detector, stream_url, monkeypatch, output
):
    growing_path = Path(output if output.endswith(".csv") else f"{output}.partial")
    detect, interruptions = stub_detector.detect, []

    def interrupt_once_rows_exist(*arguments, **options):
        if not interruptions and growing_path.exists() and growing_path.read_text().count("\n") > 6:
            interruptions.append(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return detect(*arguments, **options)

    monkeypatch.setattr(stub_detector, "detect", interrupt_once_rows_exist)
    options = f"--classes car --track --draw out -o {output} --cores 1"
    result = run_detect(stream_url, *options.split())
    assert result.exit_code == 128 + signal.SIGINT
    assert re.search(r"per image.\nDropped \d+ frames? .*\nTracked objects: car 1\n", result.stderr)
    with Path(output).open() as file:
        rows = json.load(file)["images"] if output.endswith(".json") else list(csv.DictReader(file))
    assert len(rows) == len(list(read_video(next(Path("out").glob("*.boxes.mp4"))))) > 4
    assert "hunter2" not in result.output
    for path in Path("out").iterdir():
        assert b"hunter2" not in path.name.encode() + path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["data"], "must be the only source"), (["--resume", "-o", "out.csv"], "cannot be resumed")],
)
def test_detect_stream_rejects_arguments(run_detect, stream_url, arguments, message):
    result = run_detect(stream_url, *arguments)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert "hunter2" not in result.output


def test_detect_files_url_as_model_is_redacted(stream_url):
    with pytest.raises(InputError, match=r"model must be .* got http://\*\*\*@127"):
        detect_files(stream_url, "data")
