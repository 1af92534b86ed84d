"""One connection to a camera, an RTSP stream or an HTTP(S) stream.

HTTP is read with urllib, which shows whether the body is a finite file, and whether it ended
normally, and verifies certificates against the system's authorities. FFmpeg opens only RTSP.
"""

import shutil
import ssl
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException, HTTPResponse, responses
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import SplitResult

import numpy as np

from mixdet.io.files import FileError
from mixdet.io.http import HttpClient, ResponseBody
from mixdet.io.images import MAX_PIXELS
from mixdet.io.video import VIDEO_FORMATS, convert_frame, get_frame_rate, read_video

if TYPE_CHECKING:
    from av.container import InputContainer

TIMEOUT_SECONDS = 10.0

_HLS_TIMEOUT_FACTOR = 3  # A read blocks until the server publishes the next segment.
_MAX_TIMESTAMP_GAP_SECONDS = 10
# No whitelist has the protocol "file", so neither a playlist nor a redirect opens a local file.
_BODY_OPTIONS = {"format_whitelist": f"{VIDEO_FORMATS},mpjpeg,mjpeg", "protocol_whitelist": "none"}
_HLS_OPTIONS = {
    "format_whitelist": "hls,mpegts,mov,aac,ac3,eac3,mp3,webvtt",
    "protocol_whitelist": "none",
    "live_start_index": "-2",
    "http_persistent": "0",  # It needs FFmpeg's own HTTP client.
}
_RTSP_OPTIONS = {
    "protocol_whitelist": "tcp,tls,rtp,udp",
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
}
# Frames that are read while probing arrive in one burst, and would be dropped.
_PROBE_OPTIONS = {"analyzeduration": "100000", "fpsprobesize": "0", "fflags": "-genpts"}


@dataclass
class ReceivedFrame:
    """A decoded frame. `get_image` converts it to RGB, which a dropped frame does not need."""

    get_image: Callable[[], np.ndarray]
    index: int = 0
    start_time: float = 0
    end_time: float = 0


class Connection(NamedTuple):
    """An open source. `frames` raises if the connection is lost, and stops at a normal end."""

    is_live: bool
    frames: Iterator[ReceivedFrame]


def open_connection(address: int | SplitResult) -> AbstractContextManager[Connection]:
    """Return a context manager that connects to `address`: a camera index or a parsed URL."""
    if isinstance(address, int):
        return _open_camera(address)
    return _open_http(address) if address.scheme.startswith("http") else _open_rtsp(address)


def describe_error(error: BaseException) -> str:
    """Return the cause of a failed connection, without the URL that `str(error)` may contain."""
    match error:
        case HTTPError(code=code):
            return f"HTTP status {code} {responses.get(code, '')}".strip()
        case URLError(reason=BaseException() as reason):
            return describe_error(reason)
        case URLError():
            return "it refers to a URL that is not plain HTTP(S)"
        case FileError():
            return error.message
        case _ if isinstance(error, TimeoutError) or type(error).__name__ == "ExitError":
            return "timed out"  # PyAV raises ExitError when its timeout interrupts FFmpeg.
        case HTTPException():
            return "incomplete or invalid HTTP response"
    return str(getattr(error, "strerror", None) or type(error).__name__)


@contextmanager
def _open_camera(index: int) -> Iterator[Connection]:
    import cv2

    def read_camera() -> Iterator[ReceivedFrame]:
        while (result := capture.read())[0]:
            yield ReceivedFrame(partial(cv2.cvtColor, result[1], cv2.COLOR_BGR2RGB))
        raise ConnectionError(0, "the camera returned no frame")

    capture = cv2.VideoCapture(index)
    try:
        if not capture.isOpened():
            raise ConnectionError(0, "no such camera, or it is in use or not permitted")
        yield Connection(True, read_camera())
    finally:
        capture.release()


@contextmanager
def _open_rtsp(url: SplitResult) -> Iterator[Connection]:
    options = _RTSP_OPTIONS.copy()
    if url.scheme == "rtsps":
        ca_file = ssl.get_default_verify_paths().cafile
        options |= {"tls_verify": "1"} | ({"ca_file": ca_file} if ca_file else {})
    with _open_container(url.geturl(), "rtsp", options, TIMEOUT_SECONDS) as container:
        yield Connection(True, _raise_at_end(_decode_container(container)))


@contextmanager
def _open_http(url: SplitResult) -> Iterator[Connection]:
    client = HttpClient(url, TIMEOUT_SECONDS)
    with ExitStack() as stack:
        response = stack.enter_context(client.send_request(client.url))
        is_multipart = response.headers.get_content_maintype() == "multipart"
        header = response.peek(64)[:64]
        if header.startswith(b"#EXTM3U"):
            response.close()
            timeout = _HLS_TIMEOUT_FACTOR * TIMEOUT_SECONDS
            hls = _open_container(response.url, "hls", _HLS_OPTIONS, timeout, client.open_file)
            container = stack.enter_context(hls)
            frames = client.check_errors(_decode_container(container))
            is_live = not container.duration
            yield Connection(is_live, _raise_at_end(_pace_frames(frames)) if is_live else frames)
        elif not is_multipart and (response.length is not None or b"mdat" in header):
            yield Connection(False, stack.enter_context(closing(_download_video(response))))
        else:
            body, format_name = ResponseBody(client, response), "mpjpeg" if is_multipart else None
            container = stack.enter_context(_open_container(body, format_name, _BODY_OPTIONS))
            # The duration of a fragmented MP4 is that of the fragments so far.
            is_fragmented = "mp4" in container.format.name and not container.streams[0].frames
            is_live = is_fragmented or not container.duration
            frames = client.check_errors(_decode_container(container))
            has_end_marker = response.chunked or not is_live
            yield Connection(is_live, frames if has_end_marker else _raise_at_end(frames))


def _download_video(response: HTTPResponse) -> Generator[ReceivedFrame]:
    """Yield the frames of a finite file from a temporary copy, since formats need seeking."""
    with TemporaryDirectory(prefix="mixdet-") as directory:
        with (path := Path(directory, "video")).open("wb") as file:
            shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError(0, f"the last {response.length} bytes were not received")
        with closing(read_video(path)) as frames:
            for frame in frames:
                yield ReceivedFrame(frame.image.view, frame.index, frame.start_time, frame.end_time)


@contextmanager
def _open_container(
    file: str | ResponseBody,
    format_name: str | None,
    options: dict[str, str],
    timeout: float | None = None,
    io_open: Callable[..., ResponseBody] | None = None,
) -> Iterator[InputContainer]:
    """Yield an FFmpeg demuxer. This thread's FFmpeg log, which quotes URLs, is discarded."""
    import av
    import av.logging

    options = options | _PROBE_OPTIONS
    with (
        av.logging.Capture(),
        av.open(
            file, "r", format_name, container_options=options, timeout=timeout, io_open=io_open
        ) as container,
    ):
        yield container


def _decode_container(container: InputContainer) -> Iterator[ReceivedFrame]:
    """Yield the frames of the main video stream, with their timestamps in seconds."""
    import av

    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise ConnectionError(0, "no video stream with a known codec")
    stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
    stream.cctx.thread_type = "SLICE"  # Frame threading delays the output by a frame per thread.
    period, indices, origin = 1 / get_frame_rate(stream), count(), 0.0
    for packet in container.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:  # Data was lost, or the first keyframe is still to come.
            continue
        for frame, index in zip(frames, indices, strict=False):
            timestamp = index * period if frame.time is None else frame.time
            origin = origin if index else timestamp
            duration = float(frame.duration * stream.time_base) if frame.duration else period
            get_image = partial(convert_frame, frame, float(stream.sample_aspect_ratio or 1))
            yield ReceivedFrame(get_image, index, timestamp - origin, timestamp - origin + duration)


def _pace_frames(frames: Iterator[ReceivedFrame]) -> Iterator[ReceivedFrame]:
    """Yield `frames` at the rate of their timestamps. HLS delivers a whole segment at once."""
    origin, previous_time = 0.0, np.inf
    for frame in frames:
        if not 0 <= frame.start_time - previous_time < _MAX_TIMESTAMP_GAP_SECONDS:
            origin = time.monotonic() - frame.start_time
        previous_time = frame.start_time
        time.sleep(max(origin + frame.start_time - time.monotonic(), 0))
        yield frame


def _raise_at_end(frames: Iterator[ReceivedFrame]) -> Iterator[ReceivedFrame]:
    """Yield `frames` of a protocol whose end cannot be told from a lost connection."""
    yield from frames
    raise ConnectionError(0, "the server closed the connection")
