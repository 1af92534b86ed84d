"""Calibrating the confidences of a box head's mixtures on val."""

from collections.abc import Sequence

import numpy as np

from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.scoring import FEATURE_NAMES, NMS_IOU, BoxCandidates, suppress_candidates
from mixdet.data.records import ImageRecord
from mixdet.evaluate.ap import MatchStatus, compute_coco_aps, precision_recall
from mixdet.evaluate.matching import find_match_candidates
from mixdet.evaluate.table import DetectionTable
from mixdet.ops import boxes as geometry
from mixdet.training.confidences import WeightPrior, fit_confidences

# By `FEATURE_NAMES`. No feature may lower a confidence.
_RANKING_PRIOR = WeightPrior(
    mean=np.array([0.4, 0.8, 0.5, 0.0, 0.7, 5.0, 10.0, 2.0, 2.0, 1.0]),
    model_std=np.array([0.5, 0.5, 0.7, 1.0, 0.3, 2.0, 2.0, 2.0, 2.0, 2.0]),
    class_std=np.array([0.2, 0.2, 0.2, 0.3, 0.1, 0.7, 2.0, 0.5, 0.7, 0.7]),
    minimum=np.array([0.05, 0, 0, 0, 0, 0, 0, -np.inf, 0, 0]),
)
_SCALING_PRIOR = WeightPrior(
    mean=np.array([1.5, 1.8]),
    model_std=np.array([0.3, 1.0]),
    class_std=np.array([0.15, 0.5]),
    minimum=np.array([0.5, -np.inf]),
)
_BIAS_INDEX = FEATURE_NAMES.index("bias")
_IOU_RANGE = (0.45, 0.95)
"""Over this range a box's share of the IoU thresholds of mAP50-95 rises from 0 to 1."""


def calibrate_classes(
    views: Sequence[ImageRecord], labels: Sequence[str], candidates: Sequence[BoxCandidates]
) -> tuple[np.ndarray, DetectionTable]:
    """Return the (classes, features) calibration weights, and the detections that they give.

    `candidates` is by view. The weights rank boxes by their expected share of
    mAP50-95, and are then scaled so that a confidence is the chance of a true positive. They decide
    NMS, so they are fitted twice.
    """
    weights = np.tile(_RANKING_PRIOR.mean, (len(labels), 1))
    for _ in range(2):
        table, rows = _detect_classes(views, labels, candidates, weights)
        features, is_true, qualities = [], [], []
        for label in labels:
            curve = precision_recall(views, table, label)
            is_counted = curve.outcomes != MatchStatus.IGNORED
            features.append(rows[curve.rows[is_counted]])
            is_true.append(curve.outcomes[is_counted] == MatchStatus.TRUE_POSITIVE)
            ious = np.zeros(len(curve.rows))
            for i in np.flatnonzero(curve.outcomes == MatchStatus.TRUE_POSITIVE):
                objects = views[curve.image_indices[i]].get_positives(label)
                ious[i] = geometry.compute_iou(table.boxes[curve.rows[[i]]], objects).max()
            qualities.append(np.interp(ious[is_counted], _IOU_RANGE, (0, 1)))
        ones = [np.ones(len(x)) for x in features]
        weights = fit_confidences(features, qualities, ones, _RANKING_PRIOR)
        logits = [
            np.column_stack([x @ w, x[:, _BIAS_INDEX]])
            for x, w in zip(features, weights, strict=True)
        ]
        slopes, offsets = fit_confidences(logits, is_true, ones, _SCALING_PRIOR).T
        weights = weights * slopes[:, None]
        weights[:, _BIAS_INDEX] += offsets
    return weights, _detect_classes(views, labels, candidates, weights)[0]


def compute_uncalibrated_map(
    views: Sequence[ImageRecord], labels: Sequence[str], candidates: Sequence[BoxCandidates]
) -> float:
    """Return the mAP50-95 of `candidates` under the prior's weights, summed over the classes."""
    weights = np.tile(_RANKING_PRIOR.mean, (len(labels), 1))
    table, _ = _detect_classes(views, labels, candidates, weights)
    matches = find_match_candidates(views, table, labels)
    return float(np.nansum(list(compute_coco_aps(matches).values())))


def _detect_classes(
    views: Sequence[ImageRecord],
    labels: Sequence[str],
    candidates: Sequence[BoxCandidates],
    weights: np.ndarray,
) -> tuple[DetectionTable, np.ndarray]:
    """Return the detections in `views`, and their features."""
    tables, features = [], [np.zeros((0, len(FEATURE_NAMES)))]
    for view, boxes in zip(views, candidates, strict=True):
        grid_size = np.array([view.width, view.height]) / PIXELS_PER_TOKEN
        kept = suppress_candidates(boxes, weights, grid_size, NMS_IOU)
        names, classes = [view.name] * len(kept.rows), [labels[i] for i in kept.class_indices]
        pixel_boxes = PIXELS_PER_TOKEN * kept.boxes
        tables.append(DetectionTable.from_columns(names, classes, kept.confidences, pixel_boxes))
        features.append(kept.features)
    return DetectionTable.concatenate(tables), np.vstack(features)
