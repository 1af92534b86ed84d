import gc
import io
import logging
import queue
import threading
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import av.logging
import cv2
import numpy as np
import pytest
from PIL import Image

from mixdet import Detector, InputError, read_frames
from mixdet.io import connections, streams
from mixdet.io.streams import VideoStream, map_on_demand

FRAME_COUNT = 40
MULTIPART = "multipart/x-mixed-replace; boundary=frame"


def create_image(index):
    """Return an image whose brightness encodes `index`, above noise that makes files large."""
    image = np.random.default_rng(index).integers(0, 256, (96, 128, 3), np.uint8)
    image[:32] = 5 * index
    return image


def decode_index(image):
    return round(image[:8].mean() / 5)


def encode_video(file, format_name, **options):
    with av.open(file, "w", format_name, container_options=options) as container:
        codec_options = {"g": "10", "crf": "10", "preset": "ultrafast"}
        stream = container.add_stream("libx264", 25, codec_options, width=128, height=96)
        for index in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_image(index), "rgb24")))
        container.mux(stream.encode())
    return file


def create_mjpeg_part(index):
    Image.fromarray(create_image(index)).save(buffer := io.BytesIO(), "jpeg", quality=95)
    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % buffer.tell()
    return header + buffer.getvalue() + b"\r\n"


def serve_mjpeg(frame_count, *, stall=False):
    def send_frames(handler):
        handler.send_headers(Content_Type=MULTIPART)
        handler.wfile.write(b"".join(map(create_mjpeg_part, range(frame_count))))
        if stall:
            handler.server.stopped.wait()

    return send_frames


def serve_chunked(content, *, is_complete=True):
    def send_chunks(handler):
        handler.send_headers(Transfer_Encoding="chunked")
        for data in [content, b""] if is_complete else [content]:
            handler.write_chunk(data)

    return send_chunks


def serve_hls(server, directory, **options):
    encode_video(str(directory / "a.m3u8"), "hls", hls_time="0.4", hls_list_size="0", **options)
    server.routes = {f"/{path.name}": path.read_bytes() for path in directory.iterdir()}


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_until_error(source):
    """Return the closed stream, the index and content of each frame, and the error that ends it."""
    frames = []
    with VideoStream(source) as stream, pytest.raises(InputError) as caught:
        frames.extend((frame.index, decode_index(frame.image)) for frame in stream)
    return stream, frames, caught.value


@pytest.mark.parametrize("format_name", ["mp4", "mpegts", "matroska"])
def test_read_frames_finite_http_file_loses_no_frame(http_server, format_name):
    http_server.routes["/a"] = encode_video(io.BytesIO(), format_name).getvalue()
    with read_frames(f"http://{http_server.host}/a", 2) as frames:
        wait_until(lambda: len(frames._frames._buffer) == streams._MAX_BUFFERED_FRAMES)
        assert [decode_index(image) for image in frames] == list(range(0, FRAME_COUNT, 2))
        assert (frames.is_live, frames.dropped_count, frames.frame_index) == (False, 0, 38)


@pytest.mark.parametrize("format_name", ["mp4", "matroska"])
def test_read_frames_chunked_file_is_finite(http_server, format_name):
    http_server.routes["/a"] = serve_chunked(encode_video(io.BytesIO(), format_name).getvalue())
    frames = read_frames(f"http://{http_server.host}/a")
    assert [decode_index(image) for image in frames] == list(range(FRAME_COUNT))
    assert not frames.is_live


def test_read_frames_interrupted_download_is_retried(http_server):
    content = encode_video(io.BytesIO(), "mp4").getvalue()

    def send_half(handler):
        http_server.routes["/a"] = content
        handler.send_headers(Content_Length=len(content))
        handler.wfile.write(content[: len(content) // 2])

    http_server.routes["/a"] = send_half
    assert len(list(read_frames(f"http://{http_server.host}/a"))) == FRAME_COUNT
    assert len(http_server.requests) == 2


@pytest.mark.parametrize(("segment_type", "segment"), [("mpegts", "/a2.ts"), ("fmp4", "/a2.m4s")])
def test_read_frames_finite_hls(http_server, tmp_path, segment_type, segment):
    serve_hls(http_server, tmp_path, hls_segment_type=segment_type)
    url = f"http://{http_server.host}/a.m3u8"
    assert [decode_index(image) for image in read_frames(url)] == list(range(FRAME_COUNT))
    del http_server.routes[segment]
    with pytest.raises(InputError, match=r"a\.m3u8: HTTP status 404"):
        list(read_frames(url))


def test_read_frames_hls_byte_ranges(http_server, tmp_path):
    def send_range(handler):
        start, end = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
        handler.send_headers(206, Content_Length=end + 1 - start)
        handler.wfile.write((tmp_path / "a.ts").read_bytes()[start : end + 1])

    serve_hls(http_server, tmp_path, hls_flags="single_file")
    http_server.routes["/a.ts"] = send_range
    frames = read_frames(f"http://{http_server.host}/a.m3u8")
    assert [decode_index(image) for image in frames] == list(range(FRAME_COUNT))


def test_video_stream_live_hls_ends_with_the_broadcast(http_server, tmp_path):
    serve_hls(http_server, tmp_path)
    playlist = http_server.routes["/a.m3u8"]
    http_server.routes["/a.m3u8"] = playlist.replace(b"#EXT-X-ENDLIST", b"")
    with VideoStream(f"http://{http_server.host}/a.m3u8") as stream:
        http_server.routes["/a.m3u8"] = playlist
        indices = [decode_index(frame.image) for frame in stream]
    assert stream.is_live
    assert (indices[-1], len(indices) + stream.dropped_count) == (39, 20)


@pytest.mark.parametrize("prefix", ["file://", "file:", "crypto+file://", "concat:"])
def test_read_frames_playlist_cannot_open_local_file(http_server, tmp_path, prefix):
    path = encode_video(str(tmp_path / "a.ts"), "mpegts")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.6,\n{prefix}{path}\n#EXT-X-ENDLIST\n"
    http_server.routes = {
        "/hls": playlist.encode(),
        "/concat": serve_chunked(f"ffconcat version 1.0\nfile {prefix}{path}\n".encode()),
        "/redirect": lambda handler: handler.send_headers(302, Location=f"{prefix}{path}"),
    }
    for route in http_server.routes:
        with pytest.raises(InputError, match="cannot be opened"):
            next(read_frames(f"http://{http_server.host}{route}"))


def test_video_stream_drops_old_frames_and_keeps_indices(http_server, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_FRAME_AGE_SECONDS", -1)
    http_server.routes["/a"] = serve_mjpeg(FRAME_COUNT, stall=True)
    with VideoStream(f"http://{http_server.host}/a", stride=3) as stream:
        wait_until(lambda: stream._next_index == FRAME_COUNT and stream._buffer[-1].index == 39)
        frame = next(stream)
    assert (frame.index, decode_index(frame.image), stream.dropped_count) == (39, 39, 13)


@pytest.mark.parametrize(
    ("format_name", "options"), [("mpegts", {}), ("mp4", {"movflags": "frag_keyframe+empty_moov"})]
)
def test_video_stream_chunked_live_stream_ends_normally(http_server, format_name, options):
    content = encode_video(io.BytesIO(), format_name, **options).getvalue()
    http_server.routes["/a"] = serve_chunked(content)
    with VideoStream(f"http://{http_server.host}/a") as stream:
        frames = list(stream)
    assert all(frame.index == decode_index(frame.image) for frame in frames)
    assert (stream.is_live, len(frames) + stream.dropped_count) == (True, FRAME_COUNT)
    http_server.routes["/a"] = serve_chunked(content, is_complete=False)
    assert "2 retries failed" in str(read_until_error(f"http://{http_server.host}/a")[2])


@pytest.mark.parametrize("stall", [False, True])
def test_video_stream_retries_are_bounded(http_server, monkeypatch, caplog, stall):
    monkeypatch.setattr(connections, "TIMEOUT_SECONDS", 1 if stall else 60)
    monkeypatch.setattr(streams, "RETRY_DELAYS_SECONDS", (0,))
    http_server.routes["/a"] = serve_mjpeg(4, stall=stall)
    stream, frames, error = read_until_error(f"http://{http_server.host}/a")
    assert all(index % 4 == content for index, content in frames)
    assert (frames[-1][0], stream.reconnect_count, len(http_server.requests)) == (7, 1, 2)
    assert ("timed out" if stall else "closed the connection") in str(error)
    assert "retry 1 of 1" in caplog.text


def test_video_stream_close_ends_a_blocked_read(http_server):
    http_server.routes["/a"] = serve_mjpeg(4, stall=True)
    stream = VideoStream(f"http://{http_server.host}/a")
    (consumer := threading.Thread(target=list, args=[stream])).start()
    stream.close()
    consumer.join(30)
    assert not consumer.is_alive()


def test_video_stream_rtsp(rtsp_server):
    rtsp_server.credentials = b"admin:p@ss:/w"
    stream, frames, error = read_until_error(f"rtsp://admin:p@ss:%2Fw@{rtsp_server.host}/a")
    assert (stream.is_live, stream.reconnect_count) == (True, 2)
    assert frames[-1] == (3 * FRAME_COUNT - 1, FRAME_COUNT - 1)
    assert len(frames) + stream.dropped_count == 3 * FRAME_COUNT
    assert str(error).startswith(f"rtsp://***@{rtsp_server.host}/a: connection lost")


@pytest.mark.parametrize("password", ["hunter2@x", "hunter2-wrong"])
@pytest.mark.parametrize("protocol", ["rtsp", "mjpeg", "a.m3u8"])
def test_read_frames_never_shows_a_secret(
    http_server, rtsp_server, tmp_path, caplog, capfd, protocol, password
):
    serve_hls(http_server, tmp_path)
    del http_server.routes["/a3.ts"]
    http_server.routes["/mjpeg"] = serve_mjpeg(4)
    scheme, server = ("rtsp", rtsp_server) if protocol == "rtsp" else ("http", http_server)
    server.credentials = b"admin:hunter2@x"
    url, texts = f"{scheme}://admin:{password}@{server.host}/{protocol}?token=hunter2", []
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.DEBUG)
    try:
        with pytest.raises(InputError) as caught:
            texts.extend(repr(frames) for frames in [read_frames(url)] for _ in frames)
    finally:
        av.logging.set_level(None)
    assert bool(texts) == ("wrong" not in password)
    assert texts or "401" in str(caught.value)
    assert caught.value.__context__ is None
    texts += [caplog.text, *capfd.readouterr(), *traceback.format_exception(caught.value)]
    assert "hunter2" not in "".join(texts)


@pytest.fixture
def camera(monkeypatch, short_retries):
    """Mock camera 0. Put BGR images in its `frames`; None makes a read fail."""

    class MockCapture:
        frames, released = queue.SimpleQueue(), threading.Event()

        def __init__(self, index):
            self.isOpened = lambda: index == 0

        def read(self):
            return (image := self.frames.get()) is not None, image

        def release(self):
            self.released.set()

    monkeypatch.setattr(cv2, "VideoCapture", MockCapture)
    yield MockCapture
    MockCapture.frames.put(None)


def test_read_frames_camera_is_rgb_and_released(camera):
    camera.frames.put(image := create_image(0))
    for frame in read_frames(0):
        np.testing.assert_array_equal(frame, image[:, :, ::-1])
        break
    gc.collect()
    camera.frames.put(image)
    assert camera.released.wait(30)


@pytest.mark.parametrize(("index", "message"), [(1, "camera 1: cannot be"), (-1, "at least 0")])
def test_read_frames_invalid_camera(camera, index, message):
    with pytest.raises(InputError, match=message):
        read_frames(index)


def test_detect_many_live_source_is_not_read_ahead(camera):
    detector = Detector.load(Path(__file__).parents[1] / "files/format1.h5")
    with read_frames(0) as frames, closing(detector.detect_many(frames, cores=2)) as results:
        for index in range(3):
            camera.frames.put(create_image(index))
            detections = next(results)  # It would block if a later frame were needed.
            assert detections.frame_index == decode_index(detections.image) == index


def test_detect_rejects_url_without_showing_it():
    detector = Detector.load(Path(__file__).parents[1] / "files/format1.h5")
    for detect in (detector.detect, detector.detect_many, Detector.load):
        with pytest.raises(InputError, match=r"^rtsp://\*\*\*@127.0.0.1/a: .*(read_frames|model)"):
            detect("rtsp://admin:secret@127.0.0.1/a")


def test_map_on_demand_bounds_reads_and_raises_in_order():
    read_items = []

    def generate_items():
        yield from (read_items.append(item) or item for item in range(10))
        raise InputError("lost")

    results = map_on_demand(str, generate_items(), 2)
    for count, result in enumerate(islice(results, 10)):
        assert (result, len(read_items) <= count + 3) == (str(count), True)
    with pytest.raises(InputError, match="lost"):
        next(results)
