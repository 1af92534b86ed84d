"""`read_frames`: the frames of a video, a multi-page image, a camera or a stream."""

import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Self

import numpy as np

from mixdet.errors import InputError
from mixdet.io.images import read_pages
from mixdet.io.streams import VideoStream, map_on_demand
from mixdet.io.urls import Source, get_source_name, is_stream
from mixdet.io.video import VideoFrame, is_video, read_video
from mixdet.utils.threads import map_in_order


def read_frames(path: Source, stride: int = 1) -> FrameReader:
    """Return an iterator of frames 0, `stride`, 2 `stride`, ... of `path`, as uint8 RGB arrays.

    `path` is a video, a multi-page image, a camera index, or an RTSP or HTTP(S) URL. A live source
    drops the frames that are not consumed in time. Any other source raises InputError at the first
    of these frames that is lost, and at the end of a truncated or damaged file.
    """
    if stride < 1:
        raise InputError(f"stride must be at least 1, got {stride}")
    return FrameReader(path, stride)


class FrameReader:
    """The iterator that `read_frames` returns. It is also a context manager."""

    def __init__(self, source: Source, stride: int) -> None:
        self.name, self._stride = get_source_name(source), stride
        self.frame_index: int | None = None
        """The source's frame number of the last frame that was returned."""
        self._frames: VideoStream | Generator[VideoFrame]
        if is_stream(source):
            self._frames = VideoStream(source, stride)
        else:
            read_file = read_video if is_video(Path(self.name)) else _read_page_frames
            self._frames = read_file(Path(self.name), stride)
        # A stream's thread keeps the stream alive, so a discarded reader must close it.
        self.close = weakref.finalize(self, self._frames.close)

    @property
    def is_live(self) -> bool:
        """Whether frames are dropped when they are not consumed in time."""
        return getattr(self._frames, "is_live", False)

    @property
    def dropped_count(self) -> int:
        """The number of frames that were dropped so far. Those that `stride` skips are not."""
        return getattr(self._frames, "dropped_count", 0)

    def __repr__(self) -> str:
        return f"<FrameReader of {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> np.ndarray:
        frame = next(self._frames)
        expected = 0 if self.frame_index is None else self.frame_index + self._stride
        if frame.index != expected and not self.is_live:
            self.close()
            raise InputError(f"{self.name}: damaged video: frame {expected} cannot be decoded")
        self.frame_index = frame.index
        return frame.image

    def map_frames[Result](
        self, function: Callable[[np.ndarray, int | None], Result], cores: int | None = None
    ) -> Generator[Result]:
        """Yield `function(image, frame_index)` of each frame in order, on `cores` threads."""
        frames = ((image, self.frame_index) for image in self)
        map_items = map_on_demand if self.is_live else map_in_order
        return map_items(lambda frame: function(*frame), frames, cores)


def _read_page_frames(path: Path, stride: int) -> Generator[VideoFrame]:
    for count, page in enumerate(read_pages(path, stride)):
        yield VideoFrame(page, count * stride, count, count + 1)
