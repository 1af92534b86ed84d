"""mixdet train: train a detector on a dataset, and write the model and its report."""

from pathlib import Path
from typing import Any

import click

from mixdet.cli.options import cores_option, features_option, parse_class_names
from mixdet.training.config import (
    DEFAULT_PRESET,
    FLIPS,
    KERNELS,
    MAX_COMPONENTS,
    MAX_PARTS,
    PRESETS,
    ComponentCount,
)


def _parse_components(_: click.Context, __: click.Parameter, text: str) -> ComponentCount:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or not 1 <= int(text) <= MAX_COMPONENTS:
        raise click.BadParameter(f"must be auto or 1 to {MAX_COMPONENTS}, got {text!r}")
    return int(text)


@click.command(short_help="Train a detector on labelled images.")
@click.argument("data", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The model file. The report is written next to it, as NAME.report.html.",
)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS)),
    default=DEFAULT_PRESET,
    show_default=True,
    help="Trades accuracy against latency and training time.",
)
@features_option
@click.option(
    "--negatives",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A directory of images that contain none of the objects, to reduce false positives.",
)
@click.option("--classes", metavar="A,B", help="The classes to train.  [default: all trainable]")
@click.option(
    "--components",
    metavar="N|auto",
    default="auto",
    show_default=True,
    callback=_parse_components,
    help="The number of mixture components for each class.",
)
@click.option(
    "--parts",
    type=click.IntRange(0, MAX_PARTS),
    metavar="N",
    default=0,
    help="Add a second stage, with N deformable parts for each component. Try 6.",
)
@click.option(
    "--kernel",
    type=click.Choice(KERNELS),
    default="none",
    show_default=True,
    help="The second stage's base kernel; none is the linear part model alone.",
)
@click.option(
    "--colour/--no-colour",
    default=True,
    show_default=True,
    help="Add colour channels to the HOG features.",
)
@click.option(
    "--flip",
    type=click.Choice(FLIPS),
    default="auto",
    show_default=True,
    help="Flip augmentation. auto is horizontal, except for classes that have an orientation.",
)
@click.option("--rotate", is_flag=True, help="Augment with quarter turns, for objects with no up.")
@click.option(
    "--pretrained/--no-pretrained",
    default=True,
    show_default=True,
    help="Start the box head from that of a shipped model, trained on VOC2007.",
)
@cores_option
@click.option(
    "--workdir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep the feature cache in DIR.  [default: a temporary directory in the user cache]",
)
@click.option("--skip-broken", is_flag=True, help="Skip the files that cannot be read.")
def train(data: Path, output: Path, classes: str | None, **options: Any) -> None:
    """Train a detector on DATA: a directory, ZIP or annotation file that `mixdet check` accepts.

    Scores are calibrated on the val split. A test split is used for evaluation only. If training
    is interrupted, the same command resumes it.
    """
    from mixdet.training import pipeline

    pipeline.train(data, output, classes=parse_class_names(classes), **options)
