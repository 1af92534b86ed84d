"""Writing the results of a run of `mixdet detect` as they are made, and their totals."""

import errno
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING

import click

from mixdet.cli.batch import BatchRunner, filter_errors
from mixdet.cli.journal import Journal
from mixdet.cli.options import track_progress
from mixdet.cli.output import OutputFiles, RunSettings, write_status
from mixdet.cli.sources import InputSource
from mixdet.errors import InputError
from mixdet.evaluate.csv_file import PARTIAL_SUFFIX
from mixdet.evaluate.table import ImageResult

if TYPE_CHECKING:
    pass

type ResultWriter = Callable[[IO[str], Iterable[ImageResult]], None]


@dataclass
class DetectionSummary:
    """The totals of a run of `detect_files`. Frames and pages count as images."""

    image_count: int = 0
    empty_image_count: int = 0
    """The number of images without detections."""
    detection_count: int = 0
    errors: list[str] = field(default_factory=list)
    """A message for each source that could not be read, and each drawing that failed."""
    track_counts: dict[str, int] | None = None
    """With `track`, the number of tracked objects by class name."""
    dropped_frame_count: int | None = None
    """For a live source, the number of frames that were dropped to keep up with it."""
    resumed_count: int = 0
    """The number of images whose detections came from an earlier run."""
    seconds: float = 0
    """The wall time of this run, without loading the model and listing the sources."""


@dataclass
class RunWriter:
    """Passes the results of `runner` on `sources` to `write_results`, and fills in `summary`."""

    runner: BatchRunner
    sources: Sequence[InputSource]
    write_results: ResultWriter
    summary: DetectionSummary = field(default_factory=DetectionSummary)

    def write_stdout(self) -> DetectionSummary:
        # Rows on a terminal would break up the progress bar.
        with (
            self._process_sources(show_bar=not sys.stdout.isatty()) as results,
            click.open_file("-", "w", encoding="utf-8") as stdout,
        ):
            self._write_file(stdout, results)
        return self.summary

    def write_files(self, files: OutputFiles, journal: Journal | None = None) -> DetectionSummary:
        # A live source has no end, so its CSV file is valid after every frame.
        stream = self.sources[0].stream
        in_place = bool(stream and stream.is_live) and files.path.suffix.lower() == ".csv"
        with self._process_sources(journal) as results:
            if in_place:  # An earlier file is replaced only once there is a frame.
                results = chain([next(filter_errors(results, []))], results)
            with files.write_files(in_place=in_place) as (file, status_file):
                self._write_file(file, write_status(status_file, results))
        return self.summary

    def write_resumably(
        self, files: OutputFiles, settings: RunSettings, *, resume: bool
    ) -> DetectionSummary:
        if resume and (stored := files.check_resume(settings)):
            for message in stored["errors"]:
                click.echo(message, err=True)
            stored.update(resumed_count=stored["image_count"], seconds=0)
            return DetectionSummary(**stored)
        journal = files.open_journal(settings, resume=resume)
        self.summary.resumed_count = journal.result_count
        try:
            with closing(journal):
                self.write_files(files, journal)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                error.filename = str(files.path)
            if image_count := max(journal.result_count, self.summary.image_count):
                location = f"{files.path}{PARTIAL_SUFFIX}"
                message = f"Stopped after {image_count} images, in {location}; --resume continues."
                click.echo(message, err=True)
            else:
                files.discard_unfinished_run()
            raise
        files.mark_finished(settings, asdict(self.summary))
        return self.summary

    @contextmanager
    def _process_sources(
        self, journal: Journal | None = None, *, show_bar: bool = True
    ) -> Iterator[Iterator[ImageResult | InputError]]:
        summary, start_time = self.summary, time.perf_counter()
        count = self.runner.estimate_result_count(self.sources)
        progress = partial(track_progress, resumed_count=summary.resumed_count, show_bar=show_bar)
        # Closing the generator deletes an unfinished video if writing is interrupted.
        with closing(self.runner.process_sources(self.sources, journal)) as results:
            yield progress(results, count)
        summary.seconds = time.perf_counter() - start_time
        if self.runner.tracker:
            summary.track_counts = self.runner.tracker.counts
        if (stream := self.sources[0].stream) and stream.is_live:
            summary.dropped_frame_count = stream.dropped_count

    def _write_file(self, file: IO[str], results: Iterable[ImageResult | InputError]) -> None:
        summary, errors = self.summary, list[InputError]()

        def count_and_flush() -> Iterator[ImageResult]:
            for result in filter_errors(results, errors):
                summary.image_count += 1
                summary.empty_image_count += not result.detections
                summary.detection_count += len(result.detections)
                yield result
                file.flush()

        self.write_results(file, count_and_flush())
        file.flush()  # Raises for a full disk or closed pipe while that can be reported.
        summary.errors = [str(error) for error in errors]
