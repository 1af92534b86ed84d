"""Cameras and network streams, read on a thread that drops the frames that are not consumed."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Self

from mixdet.errors import InputError
from mixdet.io.connections import Connection, ReceivedFrame, describe_error, open_connection
from mixdet.io.urls import Source, get_source_name, parse_url
from mixdet.io.video import VideoFrame
from mixdet.utils.threads import count_cores, create_thread_pool

RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
"""The delay before each consecutive attempt to reconnect."""

_STABLE_CONNECTION_SECONDS = 10  # A connection that lasted this long resets the retry count.
# The buffer absorbs network jitter, so that a fast consumer loses no frame.
_MAX_BUFFERED_FRAMES = 8
_MAX_FRAME_AGE_SECONDS = 0.2
_CLOSE_TIMEOUT_SECONDS = 0.5
_POLL_SECONDS = 0.25  # On Windows, Ctrl-C does not interrupt a wait without a timeout.

_logger = logging.getLogger(__name__)


class VideoStream:
    """An iterator of the `VideoFrame`s of a camera index, or an RTSP or HTTP(S) URL.

    The constructor connects, or raises InputError. Only frames whose index is a multiple of
    `stride` are returned. A live source's indices count all frames that were received, and its
    times are those of their arrival. Close the stream, or use it as a context manager.
    """

    def __init__(self, source: Source, stride: int = 1) -> None:
        self.name = get_source_name(source)
        """The source without credentials."""
        self.is_live = False
        """False for a finite video, of which no frame is dropped."""
        self.dropped_count = 0
        """The number of frames that were discarded because newer ones had arrived."""
        self.reconnect_count = 0

        text = str(source)
        if isinstance(source, bool) or (isinstance(source, int) and source < 0):
            raise InputError(f"a camera index must be an integer of at least 0, got {source}")
        self._address = int(text) if text.isdecimal() else parse_url(text)
        self._stride, self._next_index, self._last_time = stride, 0, 0.0
        self._start_time = time.monotonic()
        self._buffer: deque[ReceivedFrame] = deque()
        self._condition = threading.Condition()
        self._is_connected = self._is_finished = False
        self._error_message: str | None = None
        self._thread = threading.Thread(target=self._receive_frames, daemon=True)
        self._thread.start()
        try:
            with self._condition:
                self._wait_until(lambda: self._is_connected)
            if not self._is_connected:
                raise InputError(self._error_message)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<VideoStream of {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> VideoFrame:
        with self._condition:
            self._wait_until(lambda: self._buffer)
            if not self._buffer:
                message, self._error_message = self._error_message, None
                raise InputError(message) if message else StopIteration
            min_time = time.monotonic() - self._start_time - _MAX_FRAME_AGE_SECONDS
            is_behind = self.is_live and self._buffer[0].start_time < min_time
            while is_behind and len(self._buffer) > 1:
                self._drop_oldest_frame()
            frame = self._buffer.popleft()
            self._condition.notify_all()
        return VideoFrame(frame.get_image(), frame.index, frame.start_time, frame.end_time)

    def close(self) -> None:
        """Disconnect, and end the iteration on every thread."""
        with self._condition:
            self._buffer.clear()
            self._error_message, self._is_finished = None, True
            self._condition.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_TIMEOUT_SECONDS)  # A stalled read ends only at its timeout.

    def _wait_until(self, predicate: Callable[[], object]) -> None:
        """Wait, with the condition held, until `predicate` is true or the stream is finished."""
        while not (predicate() or self._is_finished):
            self._condition.wait(_POLL_SECONDS)

    def _drop_oldest_frame(self) -> None:
        self._buffer.popleft()
        self.dropped_count += 1

    def _receive_frames(self) -> None:
        """Fill the buffer, and reconnect. Errors are kept as text: exceptions hold the URL."""
        retry_count, message = 0, None
        while not self._is_finished:
            first_time = self._last_time = time.monotonic() - self._start_time
            try:
                with open_connection(self._address) as connection:
                    self._read_connection(connection)
                break
            except Exception as error:
                cause, is_invalid_file = describe_error(error), isinstance(error, InputError)
            if self._last_time - first_time >= _STABLE_CONNECTION_SECONDS:
                retry_count = 0
            if not self._is_connected:
                message = f"{self.name}: cannot be opened ({cause})"
            elif not self.is_live and (self._next_index or is_invalid_file):
                message = f"{self.name}: {cause}"
            elif retry_count == len(RETRY_DELAYS_SECONDS):
                message = (
                    f"{self.name}: connection lost, and {retry_count} retries failed ({cause})"
                )
            if message or self._is_finished:
                break
            delay, retry_count = RETRY_DELAYS_SECONDS[retry_count], retry_count + 1
            retry = f"retry {retry_count} of {len(RETRY_DELAYS_SECONDS)} in {delay:g} s"
            _logger.warning("%s: connection lost (%s); %s", self.name, cause, retry)
            with self._condition:
                self._condition.wait_for(lambda: self._is_finished, delay)
        with self._condition:
            if not self._is_finished:
                self._error_message, self._is_finished = message, True
            self._condition.notify_all()

    def _read_connection(self, connection: Connection) -> None:
        if self.is_live and not connection.is_live:
            return  # The broadcast has ended, and the URL now serves its recording.
        with self._condition:
            self.reconnect_count += self._is_connected
            self.is_live, self._is_connected = connection.is_live, True
            self._condition.notify_all()
        for frame in connection.frames:
            if self.is_live:
                now = time.monotonic() - self._start_time
                end_time = now + (now - self._last_time) * self._stride
                frame = ReceivedFrame(frame.get_image, self._next_index, now, end_time)
                self._last_time = now
            self._next_index = frame.index + 1
            with self._condition:
                self._wait_until(lambda: self.is_live or len(self._buffer) < _MAX_BUFFERED_FRAMES)
                if self._is_finished:
                    return
                if frame.index % self._stride == 0:
                    if len(self._buffer) == _MAX_BUFFERED_FRAMES:
                        self._drop_oldest_frame()
                    self._buffer.append(frame)
                    self._condition.notify_all()


def map_on_demand[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], cores: int | None = None
) -> Generator[Result]:
    """Yield `function` of each of `items` in order, as `map_in_order` does, with no read-ahead.

    An item is read only when one of `cores` threads is free, and a result is yielded as soon as it
    is ready. `items` is iterated on another thread, which ends when its current read returns.
    """
    thread_count = cores or count_cores()
    free_threads, is_closed = threading.Semaphore(thread_count), threading.Event()
    pending: queue.SimpleQueue[Future[Result] | BaseException | None] = queue.SimpleQueue()

    def submit_items() -> None:
        try:
            iterator = iter(items)
            while free_threads.acquire() and not is_closed.is_set():
                pending.put(pool.submit(function, next(iterator)))
        except BaseException as error:
            pending.put(None if isinstance(error, StopIteration) else error)

    with create_thread_pool(thread_count) as pool:
        threading.Thread(target=submit_items, daemon=True).start()
        try:
            while future := pending.get():
                if isinstance(future, BaseException):
                    raise future
                result = future.result()
                free_threads.release()
                yield result
        finally:
            is_closed.set()
            free_threads.release()
