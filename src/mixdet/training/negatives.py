"""Selects the images and windows that supply a class's negatives for hard-negative mining."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.errors import InputError
from mixdet.ops import boxes as geometry

NegativeSource = Literal["auto", "free", "all"]
"""`free`: only images without the class, as in the paper. `all`: also around its boxes. `auto`:
`free` if at least half of the images, and at least 300, lack the class."""

_MIN_FREE_IMAGES = 300
_MAX_NEGATIVE_IOU = 0.3
_BATCH_SIZE = 10_000


def select_negative_records(
    records: Sequence[ImageRecord], label: str, source: NegativeSource, rng: np.random.Generator
) -> list[ImageRecord]:
    """Return the `records` that supply negatives for `label` under `source`, shuffled."""
    records = [record for record in records if not record.is_fully_ignored]
    free_records = [record for record in records if label not in record.labels]
    has_enough = len(free_records) >= max(_MIN_FREE_IMAGES, len(records) / 2)
    selected = free_records if source == "free" or (source == "auto" and has_enough) else records
    if not selected:
        raise InputError(f"every training image contains {label!r}: set `negatives` to auto or all")
    return [selected[i] for i in rng.permutation(len(selected))]


def is_background(boxes: np.ndarray, record: ImageRecord, label: str) -> np.ndarray:
    """Return the (n,) mask of `boxes` that match no object of `label` and no ignore region.

    Every negative must pass this test: an image without the class may still have ignore regions.
    """
    background = np.ones(len(boxes), bool)
    if label in record.labels:
        class_mask = record.get_class_mask(label)
        objects, areas = record.boxes[class_mask], geometry.compute_areas(boxes)
        # A much larger window cannot reach the IoU threshold, yet may contain thousands of objects.
        indices = np.flatnonzero(_MAX_NEGATIVE_IOU * areas < geometry.compute_areas(objects).max())
        for rows in np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE)):
            i, j, intersections, ious, _ = geometry.find_overlaps(boxes[rows], objects)
            ignored = record.difficult[class_mask][j] & (intersections > 0.5 * areas[rows[i]])
            background[rows[i[(ious > _MAX_NEGATIVE_IOU) | ignored]]] = False
    if len(record.ignore_regions):
        background[geometry.find_overlaps(boxes, record.ignore_regions).a_indices] = False
    return background
