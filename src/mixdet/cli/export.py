"""mixdet export: write a model as one ONNX file."""

import json
from pathlib import Path

import click

from mixdet.backbone.config import PRECISIONS
from mixdet.cli.options import parse_thresholds, threshold_option


@click.command(short_help="Write a model as one self-contained ONNX file.")
@click.argument("model")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The ONNX file.",
)
@threshold_option("The minimum confidence that the graph reports.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default=PRECISIONS[0],
    show_default=True,
    help="Of the backbone. int8 is tuned for ONNX Runtime on a CPU; float32 suits other runtimes.",
)
def export(model: str, output: Path, threshold_texts: tuple[str, ...], precision: str) -> None:
    """Export MODEL, a model file or the name of a shipped model, with its backbone and NMS.

    The graph takes `image`, uint8 RGB of shape (height, width, 3) and any size. It returns `boxes`
    in that image's pixels, `scores` and `class_ids`, which index the metadata `labels`.
    """
    from mixdet.detector import Detector

    detector = Detector.load(model)
    detector.export(output, parse_thresholds(threshold_texts, detector.labels), precision=precision)
    click.echo(click.format_filename(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB)."))
    click.echo(f"Labels by class id: {json.dumps(detector.class_names, ensure_ascii=False)}")
