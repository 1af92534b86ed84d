"""Options and helpers that several commands share."""

import csv
import math
import re
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import reduce, wraps
from typing import Any

import click

from mixdet.training.config import FEATURE_TYPES, TrainingConfig
from mixdet.utils.console import log_progress, show_progress

cores_option = click.option(
    "--cores",
    type=click.IntRange(min=1),
    metavar="N",
    help="The number of threads.  [default: one per core]",
)


def parse_class_names(text: str | None, known_names: Container[str] = ()) -> list[str] | None:
    """Return the names in the value of `--classes`, one CSV row, or None if `text` is None.

    A single name that contains a comma needs no quotes if it is in `known_names`.
    """
    if text is None:
        return None
    if text in known_names:
        return [text]
    return [name.strip() for row in csv.reader([text], skipinitialspace=True) for name in row]


def parse_thresholds(
    texts: Iterable[str], labels: Collection[str]
) -> float | dict[str, float] | None:
    """Return the `threshold` of `Detector.detect` for the values `texts` of `--threshold`.

    A value is a comma-separated list of CLASS=T, and of one bare T for the other classes. A CLASS
    is recognised by being in `labels`, so it needs no quotes. A later value overrides an earlier.
    """
    names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    item_pattern = re.compile(rf"\s*(?:({names})\s*=)?([^,=]+)(?:,|\Z)")
    scores: dict[str | None, float] = {}
    for text in texts:
        items = [(match[1], _parse_score(match[2])) for match in item_pattern.finditer(text)]
        is_valid = items and not item_pattern.sub("", text) and len(dict(items)) == len(items)
        if not is_valid or any(math.isnan(score) for _, score in items):
            message = (
                f"must be a number, or CLASS=NUMBER once for any of the classes "
                f"{', '.join(labels)}; got {text!r}"
            )
            raise click.BadParameter(message, param_hint="'--threshold'")
        scores.update(items)
    default = scores.pop(None, None)
    by_class = {label: scores.get(label, default) for label in labels}
    return {k: score for k, score in by_class.items() if score is not None} if scores else default


def _parse_score(text: str) -> float:
    """Return the number in `text`, or NaN if it is none."""
    try:
        return float(text)
    except ValueError:
        return math.nan


@dataclass(frozen=True)
class PostprocessingOptions:
    """The values of the options that `add_postprocessing_options` adds to a command."""

    threshold_texts: tuple[str, ...]
    nms_iou: float | None
    agnostic_nms: bool | None
    max_detections: int | None

    def to_keywords(self, labels: Collection[str]) -> dict[str, Any]:
        """Return the keyword arguments of `Detector.detect` for a model of the classes `labels`."""
        return {
            "threshold": parse_thresholds(self.threshold_texts, labels),
            "iou": self.nms_iou,
            "agnostic_nms": self.agnostic_nms,
            "max_detections": self.max_detections,
        }


type _Command = Callable[..., None]


def threshold_option(help_text: str) -> Callable[[_Command], _Command]:
    """Return the decorator that adds `--threshold`, as the argument `threshold_texts`."""
    return click.option(
        "--threshold",
        "--conf",
        "threshold_texts",
        multiple=True,
        metavar="[CLASS=]T",
        help=f"{help_text} Repeat it, or use commas, for a value by class: "
        "0.4,cat=0.6.  [default: the model's, per class]",
    )


def add_postprocessing_options(
    iou_flag: str = "--iou",
    threshold_help: str = "The minimum score to report; -inf reports all detections.",
) -> Callable[[_Command], _Command]:
    """Return a decorator that adds `--threshold` and the NMS options, with the IoU as `iou_flag`.

    The command receives them as one argument, `postprocessing: PostprocessingOptions`.
    """
    options: list[Callable[[Any], Any]] = [
        threshold_option(threshold_help),
        click.option(
            iou_flag,
            "nms_iou",
            type=click.FloatRange(0, 1),
            metavar="T",
            help="NMS drops a box whose IoU with a better one exceeds T.  [default: the model's]",
        ),
        click.option(
            "--agnostic-nms/--no-agnostic-nms",
            default=None,
            help="Apply NMS across classes, so an object gets one class.  [default: the model's]",
        ),
        click.option(
            "--max-detections",
            type=click.IntRange(min=1),
            metavar="N",
            help="Keep the N best detections of each image.  [default: all]",
        ),
    ]

    def decorate_command(command: _Command) -> _Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            values = [arguments.pop(field.name) for field in fields(PostprocessingOptions)]
            command(**arguments, postprocessing=PostprocessingOptions(*values))

        return reduce(lambda inner, option: option(inner), reversed(options), run_command)

    return decorate_command


def track_progress[Item](
    items: Iterable[Item], count: int, *, resumed_count: int = 0, show_bar: bool = True
) -> Iterator[Item]:
    """Yield `items`, about `count` of them (0 if unknown), and report progress on stderr.

    A terminal gets a bar if `show_bar`; a file or a pipe gets the lines of `log_progress`.
    """
    if not (sys.stderr.isatty() and count):
        yield from log_progress(items, count, resumed_count)
        return
    if not show_bar:
        yield from items
        return
    with show_progress() as report_progress:
        report_progress("Detecting", 0)
        for completed_count, item in enumerate(items, 1):
            report_progress("Detecting", completed_count / max(count, completed_count))
            yield item


features_option = click.option(
    "--features",
    type=click.Choice(FEATURE_TYPES),
    default=TrainingConfig.features,
    show_default=True,
    help="dinov2 uses a frozen backbone (88 MB, downloaded once). hog needs no download.",
)
classes_option = click.option("--classes", metavar="A,B", help="Detect only these classes.")
min_size_option = click.option(
    "--min-size",
    type=click.FloatRange(min=0, min_open=True),
    metavar="PIXELS",
    help="The side of the smallest objects to detect; half the size takes 4x as long.  "
    "[default: the model's]",
)
