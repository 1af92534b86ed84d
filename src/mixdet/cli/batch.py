"""Multithreaded detection and tracking in many images, videos and streams."""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from mixdet.backbone.weights import fetch_weights
from mixdet.cli.journal import Journal, SourceEnd
from mixdet.cli.sources import InputSource
from mixdet.errors import InputError
from mixdet.evaluate.table import ImageResult
from mixdet.io.images import read_image, read_pages
from mixdet.io.streams import map_on_demand
from mixdet.io.video import VideoFrame, read_video
from mixdet.utils.threads import count_cores, limit_thread_budget, map_in_order

if TYPE_CHECKING:
    from mixdet.cli.drawings import DrawingWriter
    from mixdet.detector import Detector, Threshold


def filter_errors(
    results: Iterable[ImageResult | InputError], errors: list[InputError]
) -> Iterator[ImageResult]:
    """Yield the successful `results`; print the others and append them to `errors`.

    Raises InputError if none succeeded, so that an earlier output file is not replaced.
    """
    has_result = False
    for result in results:
        if isinstance(result, InputError):
            click.echo(result, err=True)
            errors.append(result)
        else:
            has_result = True
            yield result
    if not has_result:
        raise InputError("no image could be read")


class SequenceTracker:
    """Tracks objects separately in each video, multi-page file or image sequence.

    A sequence is a run of consecutive still images in one directory.
    """

    def __init__(self) -> None:
        from mixdet.tracking import Tracker

        self._tracker, self._image_count = Tracker(), 0
        self._sequence: Path | None = None
        self._earlier_counts: Counter[str] = Counter()

    @property
    def counts(self) -> dict[str, int]:
        """The number of tracks of each class, in all sequences."""
        return dict(self._earlier_counts + Counter(self._tracker.counts))

    def assign_ids(self, result: ImageResult) -> ImageResult:
        """Return `result` with track ids. Call it for each result, in order."""
        sequence = Path(result.image).parent if result.frame is None else Path(result.image)
        if sequence != self._sequence:
            self._earlier_counts.update(self._tracker.counts)
            self._tracker, self._sequence, self._image_count = type(self._tracker)(), sequence, 0
        frame_index = self._image_count if result.frame is None else result.frame
        self._image_count += 1
        return replace(result, detections=self._tracker.update(result.detections, frame_index))


@dataclass(slots=True)
class _FrameTask:
    """An image, page or frame, whose fields are filled in as it is processed."""

    source: InputSource
    frame_index: int | None = None
    content: VideoFrame | np.ndarray | None = None
    """None for a still image, until its worker thread decodes it."""
    read_error: str | None = None
    recorded_result: ImageResult | None = None
    """The result from the journal, which makes detection unnecessary."""
    result: ImageResult | None = None
    drawn_frame: VideoFrame | None = None
    drawing_errors: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BatchRunner:
    """Runs a detector on sources, with the options of `mixdet detect`.

    Construction raises InputError for invalid options or missing backbone weights.
    """

    detector: Detector
    threshold: Threshold = None
    iou: float | None = None
    agnostic_nms: bool | None = None
    max_detections: int | None = None
    classes: Sequence[str] | None = None
    min_size: float | None = None
    parts: bool = True
    stride: int = 1
    cores: int | None = None
    tracker: SequenceTracker | None = None
    drawings: DrawingWriter | None = None

    def __post_init__(self) -> None:
        self.detector.check_options(**self.detect_options)
        if backbone := self.detector.inference.backbone:
            fetch_weights(backbone[0])

    @property
    def detect_options(self) -> dict[str, Any]:
        """The keywords that `Detector.detect` and `Detector.check_options` share."""
        names = ("threshold", "iou", "agnostic_nms", "max_detections", "classes", "min_size")
        return {name: getattr(self, name) for name in names}

    def estimate_result_count(self, sources: Iterable[InputSource]) -> int:
        """Return the approximate number of results for `sources`. Streams count as 0."""
        return sum(math.ceil(max(s.frame_count, 1) / self.stride) for s in sources if not s.stream)

    def process_sources(
        self, sources: Sequence[InputSource], journal: Journal | None = None
    ) -> Generator[ImageResult | InputError]:
        """Yield the result of each image or frame in order, and each read or drawing error.

        What `journal` holds is replayed, and the rest is appended to it. A source that was
        interrupted is decoded and drawn from its start, but not detected again.
        """
        records = journal.read_records(self.detector.class_names) if journal else iter(())
        completed_count = journal.source_count if journal else 0
        for source in sources[:completed_count]:
            while isinstance(record := next(records), ImageResult):
                yield self.tracker.assign_ids(record) if self.tracker else record
            yield from record.create_errors(source.name)

        tasks = (
            task
            for position, source in enumerate(sources[completed_count:])
            for task in self._create_tasks(source, iter(()) if position else records)
        )
        # The cores share a single image, and otherwise take one each.
        cores, image_cores = self.cores, 1
        if len(sources) == 1 and not sources[0].has_frames:
            cores, image_cores = 1, self.cores or count_cores()
        process_task = limit_thread_budget(image_cores)(self._process_task)
        is_live = any(source.stream and source.stream.is_live for source in sources)
        map_tasks = map_on_demand if is_live else map_in_order
        with (
            self.drawings or nullcontext(),
            closing(map_tasks(process_task, tasks, cores)) as processed,
        ):
            for source, source_tasks in groupby(processed, lambda task: task.source):
                yield from self._finish_source(source, source_tasks, journal)

    def _create_tasks(self, source: InputSource, records: Iterator[Any]) -> Iterator[_FrameTask]:
        """Yield the tasks of `source`, the first of them with the results in `records`."""
        frames: Iterable[tuple[int | None, VideoFrame | np.ndarray | None]] = [(None, None)]
        try:
            if source.name.encode(errors="replace").decode() != source.name:
                raise InputError(f"{source.name!a}: the file name is not valid Unicode; rename it")
            if source.is_video:
                video = source.stream or read_video(Path(source.name), self.stride)
                frames = ((frame.index, frame) for frame in video)
            elif source.has_frames:
                pages = read_pages(Path(source.name), self.stride)
                frames = ((i * self.stride, page) for i, page in enumerate(pages))
            for index, content in frames:
                yield _FrameTask(source, index, content, recorded_result=next(records, None))
        except InputError as error:
            yield _FrameTask(source, read_error=str(error))

    def _process_task(self, task: _FrameTask) -> _FrameTask:
        """Decode, detect and, unless track ids are needed first, draw. Runs on a worker thread."""
        if task.read_error:
            return task
        try:
            content = read_image(Path(task.source.name)) if task.content is None else task.content
        except InputError as error:
            return replace(task, read_error=str(error))
        image = content.image if isinstance(content, VideoFrame) else content
        task.content, task.result = content, task.recorded_result or self._detect_image(task, image)
        if not self.tracker:
            self._draw_task(task)
        if not (self.tracker and self.drawings):
            task.content = None  # The pixels need not wait in the queue.
        return task

    def _detect_image(self, task: _FrameTask, image: np.ndarray) -> ImageResult:
        detections = self.detector.detect(image, **self.detect_options, parts=self.parts)
        height, width = image.shape[:2]
        if not (detections or task.frame_index or self.detector.fits(width, height)):
            message = f"{width}x{height} pixels is too small for the model's filters; enlarge it."
            click.echo(f"{task.source.name}: {message}", err=True)
        detections = replace(  # As the journal restores them.
            detections,
            boxes=detections.boxes.astype(float),
            scores=detections.scores.astype(float),
            parts=detections.parts if self.drawings else (),
            image=None,
        )
        return ImageResult(task.source.name, width, height, detections, task.frame_index)

    def _draw_task(self, task: _FrameTask) -> None:
        if self.drawings and task.result and task.content is not None:
            detections, errors = task.result.detections, task.drawing_errors
            task.drawn_frame = self.drawings.draw_frame(
                task.source, task.frame_index, task.content, detections, errors
            )

    def _finish_source(
        self, source: InputSource, tasks: Iterable[_FrameTask], journal: Journal | None
    ) -> Iterator[ImageResult | InputError]:
        """Record, track and encode the `tasks` of `source`; yield results, then errors."""
        read_error, errors = None, list[str]()
        video = self.drawings.open_video(source, errors) if self.drawings else nullcontext(None)
        with video as write_frame:
            for task in tasks:
                if not task.result:
                    read_error = task.read_error
                    continue
                if journal and not task.recorded_result:
                    journal.append_record(task.result)
                if self.tracker:
                    task.result = self.tracker.assign_ids(task.result)
                    self._draw_task(task)
                yield task.result
                errors += task.drawing_errors
                if write_frame and task.drawn_frame:
                    write_frame(task.drawn_frame)
        end = SourceEnd(read_error, list(dict.fromkeys(errors)))
        if journal:
            journal.append_record(end)
        yield from end.create_errors(source.name)
