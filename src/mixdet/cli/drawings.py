"""The files of `mixdet detect --draw`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np

from mixdet.cli.sources import InputSource
from mixdet.detections import Detections
from mixdet.io.urls import get_source_stem
from mixdet.io.video import VideoFrame, write_video
from mixdet.utils.files import DRAWING_SUFFIX, OutputKind, check_output, create_temp_directory
from mixdet.visualization.drawing import create_drawing_names, draw_detections, save_drawing


class DrawingWriter:
    """Writes the drawings of `sources` in `directory`, after checking that all can be written.

    Files are staged in a temporary directory, so the next run deletes what a killed one left.
    Methods report failures in a list of `errors`, since a drawing must not cost the detections.
    """

    def __init__(self, directory: Path, sources: Sequence[InputSource], stride: int) -> None:
        self._directory = directory
        paths = [Path(get_source_stem(s.name) if s.stream else s.name) for s in sources]
        self._names = dict(zip(sources, create_drawing_names(paths), strict=True))
        for position, source in enumerate(sources):
            has_pages = source.has_frames and not source.is_video
            for page in range(0, source.frame_count, stride) if has_pages else [None]:
                path = self._get_path(source, page)
                # The check writes a probe file, which is needed only once per directory.
                if position == 0 or page == 0 or path.exists():
                    check_output(path, OutputKind.DRAWING)

    def __enter__(self) -> Self:
        self._directory.mkdir(parents=True, exist_ok=True)
        self._stack = ExitStack()
        self._staging_directory = self._stack.enter_context(create_temp_directory(self._directory))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def draw_frame(
        self,
        source: InputSource,
        frame_index: int | None,
        content: VideoFrame | np.ndarray,
        detections: Detections,
        errors: list[str],
    ) -> VideoFrame | None:
        """Return a video's drawn frame, or save the drawing of an image or page. Thread-safe."""
        path = self._get_path(source, frame_index)
        with _collect_error(path, errors):
            if isinstance(content, VideoFrame):
                return replace(content, image=np.array(draw_detections(content.image, detections)))
            with self._stage_file(path) as staged_path:
                save_drawing(draw_detections(content, detections), staged_path)
        return None

    @contextmanager
    def open_video(
        self, source: InputSource, errors: list[str]
    ) -> Iterator[Callable[[VideoFrame], None]]:
        """Yield a function that appends a drawn frame to the video of `source`, until one fails."""
        path, stack = self._get_path(source, None), ExitStack()
        encode_frame, has_failed = None, False

        def write_frame(frame: VideoFrame) -> None:
            nonlocal encode_frame, has_failed
            if has_failed:
                return
            try:
                if encode_frame is None:
                    staged_path = stack.enter_context(self._stage_file(path))
                    encode_frame = stack.enter_context(write_video(staged_path))
                encode_frame(frame)
            except Exception:
                has_failed = True
                with _collect_error(path, errors), stack:
                    raise  # Makes the writer delete its incomplete file.

        with stack:
            yield write_frame
            with _collect_error(path, errors):
                stack.close()

    def _get_path(self, source: InputSource, page: int | None) -> Path:
        path = self._directory / self._names[source]
        if source.is_video:
            return path.with_suffix(".mp4")
        return path if page is None else path.with_suffix("") / f"{page}{DRAWING_SUFFIX}"

    @contextmanager
    def _stage_file(self, path: Path) -> Iterator[Path]:
        staged_path = self._staging_directory / f"{uuid4().hex}{path.suffix}"
        yield staged_path
        path.parent.mkdir(exist_ok=True)
        staged_path.replace(path)


@contextmanager
def _collect_error(path: Path, errors: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        errors.append(f"{path}: the drawing could not be written ({cause})")
