"""The HTML report of an evaluation: metrics, confusion matrix, curves and worst errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.evaluate.ap import MatchStatus, PrecisionRecallCurve, match_voc
from mixdet.evaluate.formatting import ResultText
from mixdet.evaluate.matching import GroupedBoxes, find_candidate_pairs
from mixdet.evaluate.summary import Evaluation
from mixdet.evaluate.table import DetectionTable
from mixdet.visualization.reports import (
    DETECTION_COLOUR,
    GROUND_TRUTH_COLOUR,
    create_crop_uri,
    render_page,
)


def render_evaluation_report(text: ResultText, evaluation: Evaluation) -> str:
    """Return a self-contained page. It has only `text` if `evaluation` has no records."""
    records, table = evaluation.records, evaluation.table
    if not records:
        return render_page("evaluate/report.html.jinja", **text._asdict(), sections={})
    return render_page(
        "evaluate/report.html.jinja",
        **text._asdict(),
        thresholds=evaluation.summary.thresholds,
        iou=evaluation.iou,
        confusion=compute_confusion_matrix(evaluation).tolist(),
        sections={
            label: build_class_section(
                curve, records, table, label, evaluation.get_threshold(label)
            )
            for label, curve in evaluation.curves.items()
        },
    )


def compute_confusion_matrix(evaluation: Evaluation) -> np.ndarray:
    """Return counts at the score thresholds, (true class, detected class), with background last.

    A false positive that overlaps a missed object of another class is a confusion. They are paired
    greedily by IoU, so that each row sums to the object count of its class.
    """
    candidates = evaluation.candidates
    detections, objects = candidates.detections, candidates.objects
    thresholds = np.array([evaluation.get_threshold(label) for label in candidates.labels])
    outcomes, object_scores = match_voc(candidates, evaluation.iou)
    is_detected = object_scores > thresholds[objects.class_indices]
    is_kept = candidates.scores > thresholds[detections.class_indices]
    false_boxes, false_classes = _merge_classes(
        detections, is_kept & (outcomes == MatchStatus.FALSE_POSITIVE)
    )
    missed_boxes, missed_classes = _merge_classes(objects, ~is_detected & ~candidates.difficult)

    background = len(thresholds)
    predicted = np.full(len(missed_classes), background)
    is_unpaired = np.ones(len(false_classes), bool)
    pairs = find_candidate_pairs(
        false_boxes, missed_boxes, np.zeros(len(predicted), bool), evaluation.iou
    )
    for i, j, _ in sorted(zip(*pairs, strict=True), key=lambda pair: -pair[2]):
        if is_unpaired[i] and predicted[j] == background and false_classes[i] != missed_classes[j]:
            predicted[j], is_unpaired[i] = false_classes[i], False

    correct = objects.class_indices[is_detected & ~candidates.difficult]
    matrix = np.zeros((background + 1, background + 1), int)
    np.add.at(matrix, (np.r_[correct, missed_classes], np.r_[correct, predicted]), 1)
    matrix[background] = np.bincount(false_classes[is_unpaired], minlength=len(matrix))
    return matrix


def _merge_classes(grouped: GroupedBoxes, mask: np.ndarray) -> tuple[GroupedBoxes, np.ndarray]:
    """Return the boxes in `mask` as a single class sorted by image, and their original classes."""
    rows = np.flatnonzero(mask)[np.argsort(grouped.image_indices[mask], kind="stable")]
    merged = GroupedBoxes(np.zeros_like(rows), grouped.image_indices[rows], grouped.boxes[rows])
    return merged, grouped.class_indices[rows]


CROPS_PER_ROW = 8
_MAX_CURVE_POINTS = 400


@dataclass(frozen=True)
class Crop:
    uri: str
    record: ImageRecord
    score: float | None = None


def build_class_section(
    curve: PrecisionRecallCurve,
    records: Sequence[ImageRecord],
    detections: DetectionTable,
    label: str,
    threshold: float,
) -> dict[str, Any]:
    """Return the template context for `curve`, computed from `records` and `detections`."""
    true_positives, false_positives = curve.count_positives(threshold)
    return {
        "curve": _sample_curve(curve),
        "object_count": len(curve.object_boxes),
        "true_positives": true_positives,
        "false_positives": false_positives,
        "false_negative_crops": _crop_false_negatives(curve, records, threshold),
        "false_positive_crops": _crop_false_positives(curve, records, detections, label),
    }


def _sample_curve(curve: PrecisionRecallCurve) -> list[tuple[float, float]]:
    """Return (recall, precision) at, and just before, an even sample of the true positives."""
    true_ranks = np.flatnonzero(curve.outcomes == MatchStatus.TRUE_POSITIVE)
    if not len(true_ranks):
        return []
    true_ranks = true_ranks[np.linspace(0, len(true_ranks) - 1, _MAX_CURVE_POINTS).astype(int)]
    ranks = np.union1d(true_ranks[true_ranks > true_ranks[0]] - 1, true_ranks)
    points = zip(curve.recall[ranks].tolist(), curve.precision[ranks].tolist(), strict=True)
    return [(0.0, float(curve.precision[true_ranks[0]])), *points]


def _crop_false_negatives(
    curve: PrecisionRecallCurve, records: Sequence[ImageRecord], threshold: float
) -> list[Crop]:
    """Return the lowest-scoring objects at or below `threshold`, undetected ones first."""
    scores = np.where(curve.is_detected, curve.object_scores, -np.inf)
    worst = np.argsort(scores, kind="stable")[:CROPS_PER_ROW]
    crops = []
    for i in worst[scores[worst] <= threshold]:
        record, box = records[curve.object_image_indices[i]], curve.object_boxes[i]
        uri = create_crop_uri(record, box, context_scale=1.6, outlines=[(box, GROUND_TRUTH_COLOUR)])
        crops.append(Crop(uri, record, scores[i] if curve.is_detected[i] else None))
    return crops


def _crop_false_positives(
    curve: PrecisionRecallCurve,
    records: Sequence[ImageRecord],
    detections: DetectionTable,
    label: str,
) -> list[Crop]:
    """Return the highest-scoring false positives, with the labelled boxes of class `label`."""
    crops = []
    for rank in np.flatnonzero(curve.outcomes == MatchStatus.FALSE_POSITIVE)[:CROPS_PER_ROW]:
        record, box = records[curve.image_indices[rank]], detections.boxes[curve.rows[rank]]
        outlines = [
            *((target, GROUND_TRUTH_COLOUR) for target in record.get_boxes(label)),
            (box, DETECTION_COLOUR),
        ]
        uri = create_crop_uri(record, box, context_scale=1.6, outlines=outlines)
        crops.append(Crop(uri, record, curve.scores[rank]))
    return crops
