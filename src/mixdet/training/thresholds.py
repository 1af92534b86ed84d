"""Selecting each class's default score threshold on val, and the val metrics at that threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.evaluate.ap import PrecisionRecallCurve, compute_coco_aps, precision_recall
from mixdet.evaluate.matching import find_match_candidates
from mixdet.evaluate.table import DetectionTable
from mixdet.modeling.postprocessing import apply_agnostic_nms

_MIN_THRESHOLD, _UNCALIBRATED_THRESHOLD = 0.2, 0.5
_THRESHOLD_OFFSETS = np.arange(-5, 41) / 100
_MAX_RECALL_LOSS = 0.01
_METRIC_NAMES = ("ap", "ap_11_point", "ap_coco", "precision", "recall")


def select_thresholds(
    val: Sequence[ImageRecord],
    negatives: Sequence[ImageRecord],
    table: DetectionTable,
    labels: Sequence[str],
    *,
    agnostic_nms: bool,
) -> tuple[dict[str, float], DetectionTable]:
    """Return the threshold of each of `labels`, and `table` after any class-agnostic NMS.

    `table` has the detections on `val`, and `negatives` are the object-free records of `val`.
    """

    def suppress_rows(thresholds: Mapping[str, float]) -> DetectionTable:
        return apply_agnostic_nms(table, thresholds) if agnostic_nms else table

    ranked = suppress_rows(
        {
            c: _select_f1_threshold(precision_recall(val, _select_class_rows(table, c), c))
            for c in labels
        }
    )
    curves = {
        label: precision_recall(val, _select_class_rows(ranked, label), label) for label in labels
    }
    thresholds = {label: _select_f1_threshold(curve) for label, curve in curves.items()}
    if negatives:
        offset = _select_threshold_offset(curves, thresholds, _select_image_rows(ranked, negatives))
        thresholds = {label: round(value + offset, 2) for label, value in thresholds.items()}
    return thresholds, suppress_rows(thresholds)


def compute_val_metrics(
    val: Sequence[ImageRecord],
    negatives: Sequence[ImageRecord],
    table: DetectionTable,
    label: str,
    threshold: float,
) -> dict[str, Any]:
    """Return the metrics of `label` on `val`, which are None if that has no object of the class.

    With `negatives`, the object-free records of `val`, they include the false positives in those.
    """
    metrics: dict[str, Any] = {"threshold": threshold}
    table = _select_class_rows(table, label)
    if negatives:
        rows = _select_image_rows(table, negatives)
        count = np.count_nonzero(rows.scores > threshold)
        metrics["false_positives_per_negative_image"] = float(count / len(negatives))
    curve = precision_recall(val, table, label)
    if not (object_count := len(curve.object_boxes)):
        return metrics | dict.fromkeys(_METRIC_NAMES)
    true_positives, false_positives = curve.count_positives(threshold)
    return metrics | {
        "ap": curve.ap_all_points,
        "ap_11_point": curve.ap_11_point,
        "ap_coco": compute_coco_aps(find_match_candidates(val, table, [label]))[label],
        "precision": true_positives / max(true_positives + false_positives, 1),
        "recall": true_positives / object_count,
    }


def _select_f1_threshold(curve: PrecisionRecallCurve) -> float:
    """Return half the best F1 of `curve`. For calibrated confidences that is the best threshold,
    and a more stable estimate than the score at which that F1 is reached."""
    if not len(curve.object_boxes):
        return _UNCALIBRATED_THRESHOLD
    f1 = 2 * curve.precision * curve.recall / np.maximum(curve.precision + curve.recall, 1e-12)
    return round(max(float(f1.max(initial=0)) / 2, _MIN_THRESHOLD), 2)


def _select_threshold_offset(
    curves: Mapping[str, PrecisionRecallCurve],
    thresholds: Mapping[str, float],
    false_positives: DetectionTable,
) -> float:
    """Return the change of all `thresholds` that leaves the fewest `false_positives`, within
    `_MAX_RECALL_LOSS` both over all objects and in the mean over classes.

    Ties go to the highest recall, and then to the smallest change. The classes share the change,
    since a small val has too few false positives of each.
    """
    margins = [curve.object_scores[:, None] - thresholds[name] for name, curve in curves.items()]
    losses = [(m > 0).astype(int) - (m > _THRESHOLD_OFFSETS) for m in margins if len(m)]
    if not losses:
        return 0.0
    class_mean = np.mean([class_losses.mean(axis=0) for class_losses in losses], axis=0)
    recall_losses = np.maximum(np.vstack(losses).mean(axis=0), class_mean)
    excess = false_positives.scores - [thresholds[label] for label in false_positives.labels]
    counts = (excess[:, None] > _THRESHOLD_OFFSETS).sum(axis=0)
    keys = np.abs(_THRESHOLD_OFFSETS), recall_losses, counts, recall_losses > _MAX_RECALL_LOSS
    return float(_THRESHOLD_OFFSETS[np.lexsort(keys)[0]])


def _select_class_rows(table: DetectionTable, label: str) -> DetectionTable:
    return table[table.labels == label]


def _select_image_rows(table: DetectionTable, records: Sequence[ImageRecord]) -> DetectionTable:
    names = {record.name for record in records}
    return table[np.array([name in names for name in table.images], bool)]
