"""Calibrating out-of-fold detections against the labels of the audited dataset."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logit
from scipy.stats import median_abs_deviation
from sklearn.linear_model import LogisticRegression

from mixdet.data.records import ImageRecord
from mixdet.detections import Detections
from mixdet.ops import boxes as geometry

MATCH_IOU = 0.5
NESTED_IOA = 0.8
"""The intersection over a box's own area above which it is nested in another box."""

_MAX_BACKGROUND_IOU = 0.1
_MIN_LOG_ASPECT_STD = 0.1


class Probabilities(NamedTuple):
    """(n,) probabilities for the n detections of an image."""

    correct: np.ndarray
    """That the detection is an object of its class."""
    foreground: np.ndarray
    """That it is an object of any class."""


@dataclass(frozen=True)
class ClassProfile:
    """The statistics of one class's boxes and detections."""

    recall: float
    median_iou: float
    """Between true positives and their labelled boxes."""
    nested_fraction: float
    """The fraction of boxes that lie inside another, as a helmet does in a person."""
    confusion: Mapping[str, float]
    """For each other class, the expected number of its boxes that are detected as this class."""
    median_log_aspect: float
    log_aspect_std: float

    def compute_aspect_anomaly(self, box: np.ndarray) -> float:
        """Return from 0, for a typical aspect ratio, to 1 at three standard deviations."""
        deviation = abs(_compute_log_aspects(box) - self.median_log_aspect) / self.log_aspect_std
        return float(np.interp(deviation, [1, 3], [0, 1]))


def calibrate_predictions(
    records: Sequence[ImageRecord], predictions: Sequence[Detections]
) -> tuple[list[Probabilities], dict[str, ClassProfile]]:
    """Return the probabilities of each image's `predictions`, and a profile per detected class.

    Scores are recalibrated against the labels of all `records`, so a poorly detected class gets
    low probabilities and yields few findings.
    """
    matches = map(_match_detections, records, predictions, strict=True)
    class_ious, any_ious, matched_labels = map(np.concatenate, zip(*matches, strict=True))
    logits = logit(np.concatenate([item.scores for item in predictions]).clip(1e-4, 1 - 1e-4))
    boxes = np.concatenate([record.boxes for record in records])
    is_nested = np.concatenate([_find_nested_boxes(record.boxes) for record in records])
    box_indices = _group_by_label(records)

    probabilities, profiles = np.zeros((2, len(logits))), {}
    for label, rows in _group_by_label(predictions).items():
        is_correct, is_foreground = class_ious[rows] >= MATCH_IOU, any_ious[rows] >= MATCH_IOU
        if not is_correct.any():
            continue
        # A detection that partly overlaps an object is neither foreground nor background.
        is_unambiguous = is_foreground | (any_ious[rows] < _MAX_BACKGROUND_IOU)
        probabilities[0, rows] = _calibrate_logits(
            logits[rows], is_correct, np.ones_like(is_correct)
        )
        probabilities[1, rows] = _calibrate_logits(logits[rows], is_foreground, is_unambiguous)
        confusion: dict[str, float] = defaultdict(float)
        for row in np.array(rows)[is_foreground & ~is_correct]:
            confusion[matched_labels[row]] += probabilities[0, row]
        log_aspects = _compute_log_aspects(boxes[box_indices[label]])
        robust_std = median_abs_deviation(log_aspects, scale="normal")
        profiles[label] = ClassProfile(
            recall=min(probabilities[0, rows][is_correct].sum() / len(log_aspects), 1),
            median_iou=np.median(class_ious[rows][is_correct]),
            nested_fraction=is_nested[box_indices[label]].mean(),
            confusion=confusion,
            median_log_aspect=np.median(log_aspects),
            log_aspect_std=max(robust_std, _MIN_LOG_ASPECT_STD),
        )
    offsets = np.cumsum([len(detections) for detections in predictions])[:-1]
    return [Probabilities(*block) for block in np.split(probabilities, offsets, axis=1)], profiles


def _group_by_label(items: Iterable[ImageRecord | Detections]) -> dict[str, list[int]]:
    """Return, for each label, its indices in the concatenated labels of `items`."""
    indices = defaultdict(list)
    for index, label in enumerate(label for item in items for label in item.labels):
        indices[label].append(index)
    return indices


def _match_detections(record: ImageRecord, detections: Detections) -> tuple[np.ndarray, ...]:
    """Return each detection's best IoU within its class, best IoU overall, and that box's label."""
    class_ious, labels = np.zeros(len(detections)), np.array(detections.labels, object)
    for label in set(record.labels):
        mask = labels == label
        class_ious[mask], _ = geometry.find_best_overlaps(
            detections.boxes[mask], record.get_boxes(label)
        )
    any_ious, best_indices = geometry.find_best_overlaps(detections.boxes, record.boxes)
    return class_ious, any_ious, np.array([*record.labels, ""], object)[best_indices]


def _find_nested_boxes(boxes: np.ndarray) -> np.ndarray:
    i, j, intersections, _, _ = geometry.find_overlaps(boxes, boxes)
    is_nested = (i != j) & (intersections > NESTED_IOA * geometry.compute_areas(boxes)[i])
    return np.isin(range(len(boxes)), i[is_nested])


def _compute_log_aspects(boxes: np.ndarray) -> np.ndarray:
    return np.log(geometry.compute_sizes(boxes)) @ [1, -1]


def _calibrate_logits(logits: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return probabilities for `logits`, from a logistic regression on `targets[mask]`."""
    # One extra negative below all samples guarantees two classes.
    regression = LogisticRegression(alpha=0.1).fit(
        np.append(logits[mask], logits.min() - 1)[:, None], np.append(targets[mask], False)
    )
    return regression.predict_proba(logits[:, None])[:, 1]
