"""mixdet detect: detect objects in images, videos and streams."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mixdet.cli.options import (
    PostprocessingOptions,
    add_postprocessing_options,
    classes_option,
    cores_option,
    min_size_option,
    parse_class_names,
)
from mixdet.errors import InputError

if TYPE_CHECKING:
    from mixdet.cli.run_writer import DetectionSummary


@click.command()
@click.argument("model")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv or .json (COCO) file to write. FILE.status lists every image that was processed "
    "or failed.  [default: CSV on standard output]",
)
@click.option(
    "--resume", is_flag=True, help="Continue an interrupted -o file, or start it if there is none."
)
@add_postprocessing_options()
@classes_option
@min_size_option
@click.option(
    "--track", is_flag=True, help="Track objects across frames: add track_id, and count by class."
)
@click.option(
    "--draw",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Draw the detections on each file, as DIR/NAME.boxes.jpg or DIR/NAME.boxes.mp4.",
)
@click.option(
    "--stride",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Process every Nth frame of a video or page of a multi-page image.",
)
@click.option(
    "--include-empty",
    is_flag=True,
    help="Write a CSV row with no label or box for each image without detections.",
)
@click.option(
    "--coco-ids",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="LABELS.json",
    help="Write all detections as pycocotools results, with the ids of this COCO file.",
)
@click.option("--no-parts", is_flag=True, help="Skip the rescoring with parts.")
@cores_option
def detect(
    model: str,
    postprocessing: PostprocessingOptions,
    classes: str | None,
    no_parts: bool,
    **options: Any,
) -> None:
    """Detect objects in images, videos and live streams.

    MODEL is a file from `mixdet train`, or the name of a shipped model, such as voc2007. A SOURCE
    is an image, a video or a directory, which is searched recursively; or one camera index or
    RTSP or HTTP URL, which is read until Ctrl-C. If a file cannot be read or drawn, the others
    are still processed and the exit status is 1.
    """
    from mixdet.cli.pipeline import LoadedModel, detect_files

    loaded = LoadedModel.load(model)
    labels = loaded.detector.labels
    options |= postprocessing.to_keywords(labels)
    summary = detect_files(
        loaded, classes=parse_class_names(classes, labels), parts=not no_parts, **options
    )
    click.echo(format_summary(summary), err=True)
    if summary.errors:
        count = _format_count(len(summary.errors), "error")
        raise InputError(f"{count} above; the detections of all readable images were written")


def format_summary(summary: DetectionSummary) -> str:
    """Return the closing lines of a run: its totals, its latency, and any drops and tracks."""
    totals = (
        f"{_format_count(summary.detection_count, 'detection')} in "
        f"{_format_count(summary.image_count, 'image')} ({summary.empty_image_count} with none)"
    )
    if new_count := summary.image_count - summary.resumed_count:
        resumed = f"{summary.resumed_count} resumed, {new_count} new; " * bool(
            summary.resumed_count
        )
        lines = [f"{totals}; {resumed}{summary.seconds * 1000 / new_count:.1f} ms per image."]
    else:
        lines = [f"{totals}; already complete."]
    if summary.dropped_frame_count is not None:
        dropped = _format_count(summary.dropped_frame_count, "frame")
        lines.append(f"Dropped {dropped} to keep up with the source.")
    if summary.track_counts is not None:
        counts = (f"{label} {count}" for label, count in sorted(summary.track_counts.items()))
        lines.append(f"Tracked objects: {', '.join(counts) or 'none'}")
    return "\n".join(lines)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
