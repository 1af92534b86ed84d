"""`detect_files`: the whole of `mixdet detect`, from its sources to its output files."""

import math
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from mixdet.cli.batch import BatchRunner, SequenceTracker
from mixdet.cli.output import OutputFiles, RunSettings, hash_file, stat_input
from mixdet.cli.run_writer import DetectionSummary, ResultWriter, RunWriter
from mixdet.cli.sources import InputSource, list_input_files
from mixdet.detections import check_classes
from mixdet.detector import Detector, find_model_file
from mixdet.errors import InputError
from mixdet.evaluate.csv_file import write_csv
from mixdet.io.streams import VideoStream
from mixdet.io.urls import get_source_name, is_stream, is_url
from mixdet.utils.files import OutputKind, check_output
from mixdet.utils.process import TERMINATION_SIGNALS

type PathLike = str | os.PathLike[str]

_WARM_UP_SHAPE = (240, 320, 3)


class LoadedModel(NamedTuple):
    """A detector, and the hash of the file that it was loaded from."""

    detector: Detector
    digest: str

    @classmethod
    def load(cls, model: PathLike) -> LoadedModel:
        if is_url(model):  # The loader's error would quote the password.
            name = get_source_name(model)
            raise InputError(f"model must be a file or a shipped model's name, got {name}")
        return cls(Detector.load(model), hash_file(find_model_file(model)))


def detect_files(
    model: PathLike | LoadedModel,
    sources: PathLike | int | Iterable[PathLike | int],
    output: PathLike | None = None,
    *,
    resume: bool = False,
    track: bool = False,
    draw: PathLike | None = None,
    coco_ids: PathLike | None = None,
    include_empty: bool = False,
    **options: Any,
) -> DetectionSummary:
    """Write the detections in `sources` to `output` (default: stdout), as `mixdet detect` does.

    A source is an image, a video, a directory, a camera index or a stream's URL. `options` are
    `stride`, `cores` and the keywords of `Detector.detect`. Sources that cannot be read are
    listed in the returned summary's `errors`; if none can be read, InputError is raised.
    """
    arguments = [sources] if isinstance(sources, str | int | os.PathLike) else sources
    names = [str(name) if isinstance(name, int) else os.fspath(name) for name in arguments]
    path = None if output is None else Path(output)
    _check_arguments(names, path, resume, coco_ids, track, include_empty, options.get("stride", 1))
    detector, model_digest = model if isinstance(model, LoadedModel) else LoadedModel.load(model)
    if (classes := options.get("classes")) is not None:
        options["classes"] = classes = [classes] if isinstance(classes, str) else list(classes)
        check_classes(classes, detector.labels)
    runner = BatchRunner(detector, tracker=SequenceTracker() if track else None, **options)

    with ExitStack() as stack:
        inputs = _open_sources(names, runner, stack)
        if coco_ids:
            write_results, runner = _create_coco_writer(Path(coco_ids), inputs, runner)
        else:
            write_results = _create_writer(path, inputs, runner, include_empty)
        if draw is not None:
            from mixdet.cli.drawings import DrawingWriter

            runner = replace(runner, drawings=DrawingWriter(Path(draw), inputs, runner.stride))
        run = RunWriter(runner, inputs, write_results)
        if path is None:
            return run.write_stdout()
        files = OutputFiles(path)
        stack.enter_context(files.hold_lock())
        if inputs[0].stream:
            return run.write_files(files)
        cli_options = {
            "the model's SHA-256": model_digest,
            "the mixdet version": version("mixdet"),
            **{f"--{key.replace('_', '-')}": value for key, value in runner.detect_options.items()},
            "--no-parts": not runner.parts,
            "--stride": runner.stride,
            "--track": track,
            "--draw": None if draw is None else str(Path(draw)),
            "the SHA-256 of --coco-ids": hash_file(Path(coco_ids)) if coco_ids else None,
            "--include-empty": include_empty,
        }
        settings = RunSettings(cli_options, [stat_input(source.name) for source in inputs])
        return run.write_resumably(files, settings, resume=resume)


def _check_arguments(
    names: Sequence[str],
    output: Path | None,
    resume: bool,
    coco_ids: PathLike | None,
    track: bool,
    include_empty: bool,
    stride: int,
) -> None:
    if not names:
        raise InputError("sources must name at least one file, directory or stream, got none")
    if stride < 1:
        raise InputError(f"stride must be at least 1, got {stride}")
    if stream := next((get_source_name(name) for name in names if is_stream(name)), None):
        if len(names) > 1:
            raise InputError(f"{stream}: a stream must be the only source, got {len(names)}")
        if resume:
            raise InputError(f"{stream}: a stream cannot be resumed; omit --resume")
    if resume and not output:
        raise InputError("--resume needs an output file; give -o FILE")
    if coco_ids and track:
        raise InputError("COCO results cannot hold track ids; omit --coco-ids or --track")
    if include_empty and (coco_ids or (output and output.suffix.lower() == ".json")):
        raise InputError("--include-empty applies only to CSV output")
    if output:
        suffixes = (".json",) if coco_ids else (".csv", ".json")
        if output.suffix.lower() not in suffixes:
            allowed = " or ".join(suffixes)
            raise InputError(
                f"output must end in {allowed}, got {output}; for drawings, see --draw"
            )
        check_output(output, OutputKind.DETECTIONS)


def _open_sources(names: Sequence[str], runner: BatchRunner, stack: ExitStack) -> list[InputSource]:
    """Return the files under `names`, or its one stream, which `stack` closes."""
    if not is_stream(names[0]):
        files = list_input_files(names, videos=True, natural_order=bool(runner.tracker))
        return [InputSource.from_name(name) for name in files]
    # The first detection loads the graphs or compiled kernels, which would delay the first frame.
    noise = np.random.default_rng(0).integers(256, size=_WARM_UP_SHAPE, dtype=np.uint8)
    runner.detector.detect(noise, cores=1, **replace(runner, threshold=-math.inf).detect_options)
    stream = stack.enter_context(VideoStream(names[0], runner.stride))
    if stream.is_live:
        stack.enter_context(_close_on_signal(stream))
    return [InputSource(stream.name, 0, stream)]


@contextmanager
def _close_on_signal(stream: VideoStream) -> Iterator[None]:
    """End `stream` on a signal, so that the outputs are completed. A second Ctrl-C aborts."""

    def handle_signal(signal_number: int, frame: Any) -> None:
        if signal.SIGINT in handlers:
            signal.signal(signal.SIGINT, handlers[signal.SIGINT])
        with suppress(KeyboardInterrupt):
            handlers[signal_number](signal_number, frame)  # It records the exit status.
        stream.close()

    handlers: dict[int, Any] = {
        number: handler
        for number in signal.Signals
        if number.name in TERMINATION_SIGNALS
        and callable(handler := signal.getsignal(number))
        and threading.current_thread() is threading.main_thread()
    }
    with ExitStack() as stack:
        for number in handlers:
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield


def _create_writer(
    output: Path | None, sources: Sequence[InputSource], runner: BatchRunner, include_empty: bool
) -> ResultWriter:
    if output and output.suffix.lower() == ".json":
        from mixdet.evaluate.coco_file import write_coco

        return partial(write_coco, labels=runner.detector.labels)
    frames, track_ids = any(source.has_frames for source in sources), bool(runner.tracker)
    return partial(write_csv, frames=frames, track_ids=track_ids, include_empty=include_empty)


def _create_coco_writer(
    coco_path: Path, sources: Sequence[InputSource], runner: BatchRunner
) -> tuple[ResultWriter, BatchRunner]:
    """Return a writer of results with the ids in `coco_path`, and a runner of those classes."""
    from mixdet.evaluate.coco_file import read_coco_ids, write_results

    if name := next((source.name for source in sources if source.has_frames), None):
        raise InputError(f"{name}: COCO results cannot identify a frame; omit --coco-ids")
    image_ids, category_ids = read_coco_ids(coco_path, [source.name for source in sources])
    labels = runner.classes or runner.detector.labels
    known_labels = [label for label in labels if label in category_ids]
    if missing := ", ".join(label for label in labels if label not in category_ids):
        if not known_labels:
            raise InputError(f"{coco_path}: has none of the model's classes ({missing})")
        click.echo(f"Skipped the classes that {coco_path} lacks: {missing}.", err=True)
    threshold = -math.inf if runner.threshold is None else runner.threshold
    writer = partial(write_results, image_ids=image_ids, category_ids=category_ids)
    return writer, replace(runner, classes=known_labels, threshold=threshold)
