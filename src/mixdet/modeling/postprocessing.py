"""The last step of inference, on all classes of an image: thresholds, NMS and the count limit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np
import scipy

from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.ops.boxes import compute_areas, find_overlaps
from mixdet.ops.nms import apply_nms

if TYPE_CHECKING:
    from mixdet.data.records import ImageRecord
    from mixdet.evaluate.table import DetectionTable

AGNOSTIC_NMS_IOU = 0.5

# Below `AGNOSTIC_NMS_IOU`, since two predicted boxes may overlap more than their labels do.
_SHARED_OBJECT_IOU = 0.4
_MAX_SHARED_FRACTION = 0.01
_MAX_DECAYED_SCORE = 0.001


@dataclass(frozen=True)
class NMSOptions:
    """The NMS options of `Detector.detect`. Invalid values raise `InputError`."""

    iou: float | None = None
    agnostic_nms: bool = False
    max_detections: int | None = None
    is_soft: bool = False
    """Whether the full ranked list keeps suppressed boxes, with a confidence near 0 (Soft-NMS).

    An object's second-best class is sometimes the right one, so dropping it would lower mAP.
    """

    def __post_init__(self) -> None:
        iou, count = self.iou, self.max_detections
        if iou is not None and not (_is_number(iou, Real) and 0 <= iou <= 1):
            raise InputError(f"iou must be a number from 0 to 1, got {iou!r}")
        if not isinstance(self.agnostic_nms, bool | np.bool):
            raise InputError(f"agnostic_nms must be True or False, got {self.agnostic_nms!r}")
        if count is not None and not (_is_number(count, Integral) and count >= 1):
            raise InputError(f"max_detections must be an integer of at least 1, got {count!r}")


def _is_number(value: object, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def postprocess_detections(
    detections: Detections,
    thresholds: Mapping[str, float],
    default_thresholds: Mapping[str, float],
    options: NMSOptions,
) -> Detections:
    """Return the sorted `detections` that exceed `thresholds` and that `options` keep.

    A box that is not reported suppresses none. Where a threshold is -inf, the boxes above
    `default_thresholds` take priority in NMS, so the full ranked list contains the default result.
    """
    minima = _get_row_thresholds(detections.labels, thresholds)
    if not (is_reported := detections.scores > minima).all():
        detections, minima = detections[is_reported], minima[is_reported]
    if options.agnostic_nms or options.iou is not None:
        scores, is_full_list = detections.scores, minima == -np.inf
        defaults = _get_row_thresholds(detections.labels, default_thresholds)
        groups = None if options.agnostic_nms else detections.class_ids
        iou = AGNOSTIC_NMS_IOU if options.iou is None else float(options.iou)
        has_priority = ~is_full_list | (scores > defaults)
        is_kept = _apply_priority_nms(detections.boxes, scores, has_priority, groups, iou)
        scores = np.where(is_kept, scores, _decay_scores(scores, defaults))
        rows = np.flatnonzero(is_kept | (options.is_soft & is_full_list & (defaults > 0)))
        detections = replace(detections, scores=scores)[
            rows[np.argsort(-scores[rows], kind="stable")]
        ]
    return detections[: options.max_detections] if options.max_detections else detections


def add_nesting_penalties(boxes: np.ndarray, features: np.ndarray, weights: np.ndarray) -> None:
    """Set the last two `features`: how far each of the sorted `boxes` lies inside, and around, a
    better one. Such a box may be an error or the next object of a crowd, so it is not dropped."""
    rows, others, intersections, _, ioa = find_overlaps(boxes, boxes)
    strengths = (others < rows) * scipy.special.expit(features @ weights)[others]
    other_ioa = intersections / compute_areas(boxes)[others]
    np.minimum.at(features[:, -2], rows, -strengths * ioa**2)
    np.minimum.at(features[:, -1], rows, -strengths * other_ioa**2)


def apply_agnostic_nms(table: DetectionTable, thresholds: Mapping[str, float]) -> DetectionTable:
    """Return `table` as the full ranked lists of a calibrated model whose NMS is agnostic.

    `thresholds` are its defaults, by class name. Suppressed rows stay, with a confidence near 0.
    """
    scores, defaults = table.scores, _get_row_thresholds(table.labels, thresholds)
    images = np.unique(table.images, return_inverse=True)[1]
    is_kept = _apply_priority_nms(table.boxes, scores, scores > defaults, images, AGNOSTIC_NMS_IOU)
    return replace(table, scores=np.where(is_kept, scores, _decay_scores(scores, defaults)))


def _get_row_thresholds(labels: Iterable[str], thresholds: Mapping[str, float]) -> np.ndarray:
    return np.array([thresholds[label] for label in labels], float)


def _decay_scores(confidences: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return `confidences` scaled to near 0, so that none exceeds its entry of `thresholds`."""
    return confidences * thresholds.clip(0, _MAX_DECAYED_SCORE)


def _apply_priority_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    has_priority: np.ndarray,
    groups: np.ndarray | None,
    iou: float,
) -> np.ndarray:
    """Return the mask of the `boxes` that NMS keeps if it visits those of `has_priority` first."""
    ranks, is_kept = np.argsort(np.lexsort((-scores, ~has_priority))), np.zeros(len(boxes), bool)
    is_kept[apply_nms(boxes, -ranks, groups, metric="iou", threshold=iou)] = True
    return is_kept


def are_classes_exclusive(records: Iterable[ImageRecord], labels: Sequence[str]) -> bool:
    """Return whether agnostic NMS suits `labels`: they are several, and never share an object.

    A box of `records` is shared if a box of another class has a high IoU with it, which a small
    box inside a large one has not. One shared box of a class, or 1%, is taken for a label error.
    """
    class_indices = {label: index for index, label in enumerate(labels)}
    box_counts, shared_counts = np.zeros((2, len(labels)))
    for record in records:
        classes = np.array([class_indices.get(label, -1) for label in record.labels], int)
        is_counted = (classes >= 0) & ~record.crowd
        boxes, classes = record.boxes[is_counted], classes[is_counted]
        rows, others, _, iou, _ = find_overlaps(boxes, boxes)
        shared = np.unique(rows[(iou > _SHARED_OBJECT_IOU) & (classes[rows] != classes[others])])
        np.add.at(box_counts, classes, 1)
        np.add.at(shared_counts, classes[shared], 1)
    tolerances = np.maximum(_MAX_SHARED_FRACTION * box_counts, 1)
    return len(labels) > 1 and bool((shared_counts <= tolerances).all())
