"""mixdet check: the statistics and validation issues of a data set."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zlib import crc32

import click

from mixdet.errors import InputError
from mixdet.utils.files import OutputKind, check_output

if TYPE_CHECKING:
    from mixdet.data.read import Dataset


@click.command(short_help="Validate a data set and count its boxes.")
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--skip-broken", is_flag=True, help="Exclude the files that cannot be used.")
@click.option(
    "--sheet",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Path of the contact sheet, a .jpg or .png file.  [default: in the cache directory]",
)
def check(data: Path, as_json: bool, skip_broken: bool, sheet: Path | None) -> None:
    """Validate DATA, count its boxes and draw a contact sheet.

    DATA is a directory, a ZIP file or an annotation file: VOC, COCO, YOLO, CVAT, LabelMe, Label
    Studio, imglab, PASCAL 1.00 or CSV. The exit status is 1 if training could not start.
    """
    from mixdet.data.parsing import format_issues
    from mixdet.data.read import read_dataset

    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise InputError(f"--sheet must end in .jpg or .png, got {sheet}")
    if sheet:
        check_output(sheet, OutputKind.DRAWING)
    dataset = read_dataset(data, skip_broken=skip_broken)
    if sheet and dataset.contains_path(sheet):
        raise InputError(f"--sheet must be outside the data directory, got {sheet}")
    report = _create_report(dataset, _draw_contact_sheet(dataset, sheet))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        for line in format_issues(dataset.issues):
            click.echo(click.format_filename(line))
        _print_summary(report)  # Last, so that it stays on screen after a long list of issues.
    if report["cannot_train"]:
        raise InputError(f"{data}: training could not start: {report['cannot_train']}")


def _draw_contact_sheet(dataset: Dataset, path: Path | None) -> Path | None:
    """Draw the sheet at `path`, by default in the cache. Return its path, or None if not drawn."""
    from mixdet.backbone.cache import get_cache_directory
    from mixdet.visualization.drawing import write_contact_sheet

    path = path or get_cache_directory() / "sheets" / f"{crc32(bytes(dataset.root)):08x}.jpg"
    if not dataset.pictures or dataset.contains_path(path):
        return None
    try:
        write_contact_sheet(dataset, path)
    except OSError as error:  # A read-only home directory must not prevent the report.
        click.echo(f"{path}: no contact sheet ({error.strerror}); try --sheet", err=True)
        return None
    return path


def _create_report(dataset: Dataset, sheet: Path | None) -> dict[str, Any]:
    from mixdet.data.records import SPLITS
    from mixdet.data.statistics import compute_class_statistics
    from mixdet.training.task import assess_trainability

    statistics, trainability = (
        compute_class_statistics(dataset.pictures),
        assess_trainability(dataset),
    )
    splits = [record.split for record in dataset.pictures]
    return {
        "format": dataset.format,
        "images": {split: splits.count(split) for split in SPLITS},
        "empty_images": sum(not record.labels for record in dataset.pictures),
        "classes": {label: sum(item.boxes.values()) for label, item in statistics.items()},
        "details": {label: asdict(item) for label, item in statistics.items()},
        "learnable": trainability.trainable_classes,
        "skipped_classes": trainability.skipped,
        "skipped_boxes": sum(issue.skipped_box for issue in dataset.issues),
        "problems": [
            {"file": str(issue.file), "cause": issue.message, "fatal": issue.fatal}
            for issue in dataset.issues
        ],
        "sheet": str(sheet) if sheet else None,
        "cannot_train": trainability.error_message,
    }


def _print_summary(report: dict[str, Any]) -> None:
    from mixdet.utils.console import format_table

    if issues := report["problems"]:
        click.echo()
    by_split = ", ".join(f"{count} {split}" for split, count in report["images"].items())
    click.echo(f"Format: {report['format']}")
    click.echo(f"Images: {by_split}; {report['empty_images']} without objects")
    rows = []
    for label, details in report["details"].items():
        sizes = ("/".join(map(str, details[key])) for key in ("widths", "heights"))
        rows.append([label, *map(str, (*details["boxes"].values(), details["difficult"])), *sizes])
    if rows:  # Unlike rich, click can print any name in an ASCII locale.
        click.echo(format_table(["class", *report["images"], "difficult", "width", "height"], rows))
        click.echo("Sizes are in pixels: minimum / median / maximum.\n")
    for label, reason in report["skipped_classes"].items():
        click.echo(f"Class {label!r} will not be trained: it {reason}.")
    error_count = sum(issue["fatal"] for issue in issues)
    counts = f"Errors: {error_count}. Warnings: {len(issues) - error_count}."
    click.echo(f"{counts} Skipped boxes: {report['skipped_boxes']}.")
    if report["sheet"]:
        click.echo(f"Contact sheet: {click.format_filename(report['sheet'])}")
    if not report["cannot_train"]:
        click.echo("Ready to train.")
