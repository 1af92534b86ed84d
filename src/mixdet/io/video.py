"""Video decoding and encoding with PyAV, which is imported on first use."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mixdet.errors import InputError
from mixdet.io.files import FileError
from mixdet.io.images import MAX_PIXELS
from mixdet.utils.files import DRAWING_COMMENT, write_atomically

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

_SUFFIXES = {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"}
_SUFFIXES |= {".mts", ".ogv", ".ts", ".webm", ".wmv"}
# No playlist format, since a playlist opens other files and URLs.
VIDEO_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,mpegvideo,m4v,h264,hevc,gif"
_DEMUXER_OPTIONS = {
    "format_whitelist": VIDEO_FORMATS,
    "protocol_whitelist": "file",
    "fflags": "+genpts+sortdts",  # sortdts reads an AVI by its index, which survives damage.
}
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_DATA_LOSS_MESSAGES = ("Packet corrupt", "freeing incomplete packet")  # Not logged as errors.
_MAX_REORDER_FRAMES = 32
_PROBE_BYTES = 2**16
_DEFAULT_FRAME_RATE = 25
_OUTPUT_TIME_BASE = Fraction(1, 90_000)
_LOG_LOCK = threading.Lock()


@dataclass
class VideoFrame:
    """A (height, width, 3) uint8 RGB frame, shown from `start_time` to `end_time` in seconds."""

    image: np.ndarray
    index: int
    start_time: float
    end_time: float


@dataclass
class _Timeline:
    """The timing and integrity of a video stream. Times are in units of its time base."""

    timestamps: np.ndarray
    """The sorted presentation timestamps of the packets."""
    frame_period: float
    start_timestamp: float
    gaps_are_lost_frames: bool
    """Whether a gap in `timestamps` that follows an error stands for lost frames."""
    has_restart: bool
    """Whether the timestamps jump backwards, as where recordings were concatenated."""
    errors: list[str]

    def count_frames(self, start: float, end: float) -> int:
        """Return how many frames, lost ones included, lie in (`start`, `end`]."""
        if self.gaps_are_lost_frames:
            return round((end - start) / self.frame_period)
        return int(np.diff(np.searchsorted(self.timestamps, [start, end], "right"))[0])


def is_video(path: Path) -> bool:
    """Return whether `path` has a video suffix, in any letter case."""
    return path.suffix.lower() in _SUFFIXES


def estimate_frame_count(path: Path) -> int:
    """Return the frame count that the header of a video states or implies, or 0."""
    with _open_video(path) as (container, stream):
        return stream.frames or round((container.duration or 0) / 1e6 * get_frame_rate(stream))


def read_video(path: Path, stride: int = 1) -> Generator[VideoFrame]:
    """Yield the decodable frames whose index is a multiple of `stride`, as a player shows them.

    Lost frames keep their indices. A truncated or damaged file raises FileError at the end.
    """
    timeline = _scan_packets(path)
    pending, decoded_count, orientation = None, 0, None
    with _open_video(path) as (container, stream):
        for frame, index, start_time, end_time in _decode_frames(container, stream, timeline):
            decoded_count += 1
            orientation = orientation or _get_orientation(frame)
            if index % stride == 0:
                if pending:
                    yield pending
                try:
                    image = convert_frame(
                        frame, float(stream.sample_aspect_ratio or 1), orientation
                    )
                except InputError as error:
                    raise FileError(path, str(error)) from None
                pending = VideoFrame(image, index, start_time, end_time)
            elif pending:
                pending.end_time = end_time
    if pending:
        yield pending
    if timeline.errors or not decoded_count:
        detail = f"only {decoded_count} frames could be read ({[*timeline.errors, 'empty'][0]})"
        raise FileError(path, f"truncated or damaged video: {detail}")


def convert_frame(
    frame: av.VideoFrame, aspect_ratio: float, orientation: tuple[bool, int, int] | None = None
) -> np.ndarray:
    """Return `frame` as a player shows it, in uint8 RGB. `aspect_ratio` is that of its samples."""
    width = max(round(frame.width * aspect_ratio), 1)
    if width * frame.height > MAX_PIXELS:
        raise InputError(f"a frame of {width}x{frame.height} pixels is too large")
    image = frame.to_ndarray(format="rgb24", width=width, threads=1)
    is_transposed, x_step, y_step = orientation or _get_orientation(frame)
    image = image.swapaxes(0, 1) if is_transposed else image
    return np.ascontiguousarray(image[::y_step, ::x_step])


@contextmanager
def write_video(path: Path) -> Iterator[Callable[[VideoFrame], None]]:
    """Yield a function that appends a frame to an H.264 MP4 file, which is written atomically.

    Frames are scaled to the size of the first. An odd side is padded by a pixel, as 4:2:0 needs.
    """
    import av

    durations: dict[int | None, int] = {}
    last_timestamp = -1

    def write_frame(frame: VideoFrame) -> None:
        nonlocal last_timestamp
        height, width = frame.image.shape[:2]
        padded = np.pad(frame.image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if last_timestamp < 0:
            stream.cctx.height, stream.cctx.width = padded.shape[:2]
        start, end = (round(t / _OUTPUT_TIME_BASE) for t in (frame.start_time, frame.end_time))
        last_timestamp = max(start, last_timestamp + 1)
        durations[last_timestamp] = max(end - last_timestamp, 1)
        av_frame = av.VideoFrame.from_ndarray(padded, "rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG", threads=1
        )
        av_frame.pts, av_frame.time_base = last_timestamp, _OUTPUT_TIME_BASE
        encode_frame(av_frame)

    def encode_frame(av_frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(av_frame):
            packet.duration = durations.pop(packet.pts)
            container.mux(packet)

    with (
        write_atomically(path) as temporary_path,
        av.open(temporary_path.absolute(), "w", "mp4") as container,
    ):
        container.metadata["comment"] = DRAWING_COMMENT
        # Without B-frames, the MP4's sample durations are the frames' own at any frame rate.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        stream = container.add_stream("libx264", options=options, time_base=_OUTPUT_TIME_BASE)
        yield write_frame
        encode_frame(None)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its main video stream. FFmpeg's errors become FileError."""
    import av

    if not path.is_file():
        raise FileError(path, "no such file")
    try:
        # An absolute path is never parsed as a URL, as "http:x.mp4" would be.
        with av.open(path.absolute(), "r", container_options=_DEMUXER_OPTIONS) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise FileError(path, "not a readable video: no video stream with a known codec")
            yield container, stream
    except av.FFmpegError as error:
        cause = f"not a readable video: damaged, or an unsupported format ({error.strerror})"
        raise FileError(path, cause) from error


@contextmanager
def _capture_logs() -> Iterator[list[tuple[int, str, str]]]:
    """Collect this thread's FFmpeg log as (level, component, message)."""
    from av import logging

    with _LOG_LOCK, logging.Capture() as logs:
        level, skips_repeated = logging.get_level(), logging.get_skip_repeated()
        try:
            logging.set_level(logging.INFO)
            logging.set_skip_repeated(False)
            yield logs
        finally:
            logging.set_level(level)
            logging.set_skip_repeated(skips_repeated)


def _scan_packets(path: Path) -> _Timeline:
    """Return the timeline of a video, by demuxing it without decoding.

    A demuxer skips damaged data and stops at a truncation with only a log message.
    """
    import av

    packet_times, errors = array("q"), []
    with _capture_logs() as logs, _open_video(path) as (container, stream):
        format_name, indexed_count = container.format.name, len(stream.index_entries)
        if "mp4" in format_name:  # Its demuxer also logs harmless flaws of the header as errors.
            logs.clear()
        try:
            for packet in container.demux():
                timestamp = packet.dts if format_name == "avi" else packet.pts
                if packet.is_corrupt:
                    errors.append("a packet is incomplete")
                if packet.stream is stream and timestamp is not None and not packet.is_discard:
                    packet_times.append(timestamp)
        except av.FFmpegError as error:
            errors.append(str(error.strerror))
        errors += [
            message.strip()
            for level, component, message in logs
            if component == format_name
            and (level <= av.logging.ERROR or message.startswith(_DATA_LOSS_MESSAGES))
        ]
        is_unindexed_avi = format_name == "avi" and indexed_count < len(packet_times)
        if is_unindexed_avi and max(packet_times) + 1 < stream.frames:
            errors.append(f"the header declares {stream.frames} frames")
        start_timestamp = (timestamps := np.sort(packet_times or [0]))[0]
        if errors and "matroska" in format_name and stream.index_entries:
            with suppress(av.FFmpegError):
                container.seek(0)  # Loads the index, which lists a lost first cluster too.
            start_timestamp = min(start_timestamp, stream.index_entries[0].timestamp)
        intervals = np.diff(np.unique(timestamps))
        if not len(intervals):
            intervals = np.array([1 / get_frame_rate(stream) / float(stream.time_base)])
        median = np.quantile(intervals, 0.5, method="lower")
        is_regular = np.abs(intervals - median) < median / 2
        if format_name == "mpegts" and is_regular.all():
            errors.clear()  # No frame is missing: continuity counters also break at a splice.
        if _is_truncated(path, container, stream):
            errors.append("the file is shorter than its format declares")
        has_lost_packets = len(packet_times) != stream.frames and is_regular.mean() >= 0.7
    period = float(intervals[is_regular].mean())
    has_restart = np.diff(packet_times).min(initial=0) < -_MAX_REORDER_FRAMES * period
    return _Timeline(
        timestamps, period, start_timestamp, has_lost_packets, bool(has_restart), errors
    )


def _is_truncated(path: Path, container: InputContainer, stream: av.VideoStream) -> bool:
    """Return whether the file ends early, for the formats whose demuxers do not report it."""
    size = path.stat().st_size
    if any(entry.pos + entry.size > size for entry in stream.index_entries[-1:]):
        return True
    with path.open("rb") as file:
        header = file.read(_PROBE_BYTES)
        file.seek(max(size - _PROBE_BYTES, 0))
        trailer = file.read()
    match container.format.name:
        case "avi":  # The RIFF length is all ones in a file that was written to a pipe.
            return size - 8 < int.from_bytes(header[4:8], "little") < 0xFFFFFFFF
        case "asf":  # File ID (16 bytes) and file size follow the object's own size.
            return size < int.from_bytes(
                header.partition(_ASF_FILE_PROPERTIES_GUID)[2][24:32], "little"
            )
        case "flv" if len(value := header.partition(b"\x08filesize\0")[2]) >= 8:
            return bool(size < np.frombuffer(value, ">f8", 1)[0])
        case "ogg":  # The last page must have the end-of-stream flag and all of its segments.
            page = b"OggS\0" + trailer.rpartition(b"OggS\0")[2].ljust(22, b"\0")
            return not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        case "mpegts":
            return all(size % packet_size for packet_size in (188, 192, 204))
    return False


def _decode_frames(
    container: InputContainer, stream: av.VideoStream, timeline: _Timeline
) -> Iterator[tuple[av.VideoFrame, int, float, float]]:
    """Yield each intact frame with its index, and its start and end time in seconds.

    Frames are counted while `timeline` has no errors, and indexed by their timestamps after one.
    """
    period, time_base = timeline.frame_period, float(stream.time_base)
    index, time, previous = -1, -period, timeline.start_timestamp - period
    for frame, pts in _decode_packets(container, stream, timeline.errors):
        timestamp = previous + period if pts is None else pts
        if timeline.errors and timestamp <= previous and not timeline.has_restart:
            continue  # After an error, a decoder can emit a frame that is already overdue.
        index += max(timeline.count_frames(previous, timestamp), 1) if timeline.errors else 1
        time += timestamp - previous if timestamp > previous and index else period
        previous = timestamp
        if frame.is_corrupt:
            timeline.errors.append(f"frame {index} is corrupt")
        else:
            yield frame, index, time * time_base, (time + (frame.duration or period)) * time_base


def _decode_packets(
    container: InputContainer, stream: av.VideoStream, errors: list[str]
) -> Iterator[tuple[av.VideoFrame, int | None]]:
    """Yield frames with their timestamps, and append decoding errors to `errors`."""
    import av

    decoder = stream.cctx
    decoder.thread_count = 1  # With several threads, decoders do not flag corrupt frames.
    if decoder.codec.intra_only:
        decoder.options = {"err_detect": "explode"}
    # AVI stores no presentation times: frames take the packets' times in order.
    avi_timestamps: deque[int | None] = deque(maxlen=decoder.reorder_depth + 1)
    has_keyframe = False
    for packet in _demux_until_error(container, stream):
        has_keyframe = has_keyframe or packet is None or packet.is_keyframe
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if has_keyframe:  # A recording of a broadcast may start before its first keyframe.
                errors.append(str(error.strerror))
            continue
        if packet is not None and container.format.name == "avi":
            avi_timestamps.append(packet.dts)
        for frame in frames:
            yield frame, avi_timestamps.popleft() if avi_timestamps else frame.pts


def _demux_until_error(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[av.Packet | None]:
    """Yield the packets of `stream`, then None, which flushes a decoder."""
    import av

    with suppress(av.FFmpegError):  # `_scan_packets` has recorded it.
        yield from (packet for packet in container.demux(stream) if packet.size)
    yield None


def _get_orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Return whether the display matrix transposes, and the x and y step (1 or -1) after that."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
    is_transposed = abs(b) > abs(a)
    x_scale, y_scale = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if x_scale < 0 else 1, -1 if y_scale < 0 else 1


def get_frame_rate(stream: av.VideoStream) -> float:
    """Return the frames per second that `stream` declares or implies, or else a default."""
    return float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)
