"""mixdet label: write a model's detections as a dataset, for manual correction."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mixdet.cli.options import (
    PostprocessingOptions,
    add_postprocessing_options,
    classes_option,
    cores_option,
    min_size_option,
    parse_class_names,
    track_progress,
)
from mixdet.errors import InputError

if TYPE_CHECKING:
    from mixdet.data.records import LabelledImage
    from mixdet.data.write import ImageDirectory
    from mixdet.evaluate.table import ImageResult


@click.command(short_help="Pre-label images, as a dataset to correct.")
@click.argument("model")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="OUT",
    help="A new or empty directory for the dataset, or a new .zip file.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["yolo", "voc", "coco"], case_sensitive=False),
    default="yolo",
    show_default=True,
    help="The format of the labels.",
)
@add_postprocessing_options()
@classes_option
@min_size_option
@cores_option
def label(
    model: str,
    directory: Path,
    output: Path,
    format_name: str,
    postprocessing: PostprocessingOptions,
    classes: str | None,
    min_size: float | None,
    cores: int | None,
) -> None:
    """Copy the images under DIRECTORY to a new dataset, labelled with MODEL's detections.

    Class ids are those of the model's training data. No file is overwritten. If an image cannot be
    read, the others are still processed and the exit status is 1.
    """
    from mixdet.cli.batch import BatchRunner, filter_errors
    from mixdet.cli.sources import InputSource, list_input_files
    from mixdet.data.write import WRITERS, ImageDirectory, create_dataset_directory
    from mixdet.detector import Detector

    _check_outside_dataset(output, directory)
    sources = [InputSource.from_name(name) for name in list_input_files([str(directory)])]
    failures: list[InputError] = []
    with create_dataset_directory(output) as root:
        detector = Detector.load(model)
        batch = BatchRunner(
            detector,
            classes=parse_class_names(classes, detector.labels),
            min_size=min_size,
            cores=cores,
            **postprocessing.to_keywords(detector.labels),
        )
        results = filter_errors(
            track_progress(batch.process_sources(sources), batch.estimate_result_count(sources)),
            failures,
        )
        writer = WRITERS[format_name]
        destination = ImageDirectory(root / writer.IMAGE_DIRECTORY)
        images = list(_copy_images(results, directory, destination))
        writer.write_labels(root, images, detector.class_names)
    counts = [len(image.labels) for image in images]
    summary = f"{sum(counts)} boxes in {len(counts)} images, of which {counts.count(0)} have none"
    click.echo(click.format_filename(f"{output}: {summary}. Correct them before you train."))
    if failures:
        raise InputError(f"{len(failures)} of {len(sources)} files failed; the others are labelled")


def _check_outside_dataset(output: Path, directory: Path) -> None:
    """Reject an `output` whose predictions would be read with the labels of `directory`."""
    from mixdet.data.paths import DatasetDirectory
    from mixdet.data.read import read_annotations
    from mixdet.io.files import FileError

    if output.resolve().is_relative_to(directory.resolve()):
        try:
            read_annotations(directory, DatasetDirectory(directory))
        except FileError:
            return
        raise InputError(f"{output}: must be outside {directory}, which already has labels")


def _copy_images(
    results: Iterable[ImageResult], source_root: Path, destination: ImageDirectory
) -> Iterator[LabelledImage]:
    """Copy and yield each image or page, named after its path relative to `source_root`."""
    from mixdet.data.records import LabelledImage
    from mixdet.io.images import read_pages
    from mixdet.ops.boxes import clip_boxes

    for source, source_results in groupby(results, lambda result: Path(result.image)):
        name = "_".join(source.relative_to(source_root).with_suffix("").parts)
        pages = read_pages(source)
        for result in source_results:
            if result.frame is None:
                path = destination.add_image(source, name)
            else:
                path = destination.add_image(source, f"{name}_{result.frame}", next(pages))
            boxes = clip_boxes(result.detections.boxes.astype(float), result.width, result.height)
            yield LabelledImage(path, result.width, result.height, result.detections.labels, boxes)
