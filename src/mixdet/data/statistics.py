"""Per-class statistics of a data set, and the preconditions for training on it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixdet.data.read import Dataset
from mixdet.data.records import SPLITS, ImageRecord
from mixdet.ops import boxes

MIN_BOXES = 5
"""The minimum number of non-difficult train and val boxes of a trainable class."""


@dataclass(frozen=True)
class ClassStatistics:
    """The box counts and sizes of one class. The field names are keys of `check --json`."""

    boxes: dict[str, int]
    """The number of non-difficult boxes in each split."""
    difficult: int
    widths: list[int]
    """Minimum, median and maximum of the non-difficult boxes, in pixels; empty without any."""
    heights: list[int]


def compute_class_statistics(records: Sequence[ImageRecord]) -> dict[str, ClassStatistics]:
    """Return the statistics of each class in `records`, sorted by class name."""
    counts: Counter[tuple[str, str]] = Counter()
    sizes = defaultdict(list)
    for record in records:
        objects = zip(
            record.labels, boxes.compute_sizes(record.boxes), record.difficult, strict=True
        )
        for label, size, difficult in objects:
            counts[label, "difficult" if difficult else record.split] += 1
            if not difficult:
                sizes[label].append(size)
    return {
        label: ClassStatistics(
            boxes={split: counts[label, split] for split in SPLITS},
            difficult=counts[label, "difficult"],
            widths=_compute_quantiles([width for width, _ in sizes[label]]),
            heights=_compute_quantiles([height for _, height in sizes[label]]),
        )
        for label in sorted({label for label, _ in counts})
    }


def find_classes_with_enough_boxes(
    records: Sequence[ImageRecord],
) -> tuple[list[str], dict[str, str]]:
    """Return the sorted classes with enough boxes to train, and the reason for each other one."""
    trainable, skipped = [], {}
    for label, statistics in compute_class_statistics(records).items():
        count = statistics.boxes["train"] + statistics.boxes["val"]
        if count < MIN_BOXES:
            skipped[label] = f"needs {MIN_BOXES} usable boxes outside the test split, has {count}"
        elif not statistics.boxes["train"]:
            skipped[label] = "has boxes in the val split but none in train"
        else:
            trainable.append(label)
    return trainable, skipped


def find_training_error(dataset: Dataset) -> str | None:
    """Return the first precondition for training that `dataset` violates, or None."""
    if any(issue.fatal for issue in dataset.issues):
        return "some files cannot be used; fix them, or exclude them with --skip-broken"
    if not dataset.pictures:
        return "there are no usable images"
    splits = sorted({record.split for record in dataset.pictures})
    if "train" not in splits:
        return f"there is no train split: the paths assign all images to {' or '.join(splits)}"
    if not find_classes_with_enough_boxes(dataset.pictures)[0]:
        return f"no class has {MIN_BOXES} usable boxes outside the test split, with some in train"
    if all(record.is_fully_ignored for record in dataset.pictures if record.split == "train"):
        return "every train image has a skipped box of unknown position, so none supplies negatives"
    return None


def _compute_quantiles(values: list[float]) -> list[int]:
    return [round(value) for value in np.quantile(values, [0, 0.5, 1])] if values else []
