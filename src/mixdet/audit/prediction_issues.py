"""Label errors that are found where out-of-fold detections disagree with an image's labels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mixdet.audit.calibration import MATCH_IOU, NESTED_IOA, ClassProfile, Probabilities
from mixdet.audit.findings import Finding, FindingKind
from mixdet.data.records import ImageRecord
from mixdet.detections import Detections
from mixdet.ops import boxes as geometry

type _Profiles = Mapping[str, ClassProfile]

_MIN_PROBABILITY = 0.02
# The prior odds that a real object is unlabelled.
_MISSING_ODDS = 0.03


class _LabelOverlap(NamedTuple):
    """The overlap of a detection with a labelled box."""

    box_index: int
    iou: float
    ioa: float
    """The intersection over the area of the smaller box."""
    is_same_class: bool


def find_prediction_issues(
    record: ImageRecord, detections: Detections, probabilities: Probabilities, profiles: _Profiles
) -> list[Finding]:
    """Return the findings for `record` by decreasing score, at most one per box and per object."""
    auditor = _ImageAuditor(record, detections, probabilities, profiles)
    candidates = list(auditor.find_misplaced_boxes())
    for index in np.flatnonzero(np.maximum(*probabilities) >= _MIN_PROBABILITY).tolist():
        candidates += [*auditor.find_wrong_classes(index), *auditor.find_loose_boxes(index)]
        candidates += auditor.find_missing_box(index)
    return _deduplicate_findings(sorted(candidates, key=lambda finding: -finding.score))


def _deduplicate_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Return the first of the sorted `findings` for each labelled box and each object."""
    boxes = np.reshape([f.box if f.other_box is None else f.other_box for f in findings], (-1, 4))
    neighbours = defaultdict(set)
    for i, j, _, iou, _ in zip(*geometry.find_overlaps(boxes, boxes), strict=True):
        if iou > MATCH_IOU:
            neighbours[i].add(j)
    kept: dict[tuple[float, ...], Finding] = {}
    suppressed: set[int] = set()
    for index, finding in enumerate(findings):
        if index not in suppressed and tuple(finding.box) not in kept:
            kept[tuple(finding.box)] = finding
            suppressed |= neighbours[index]
    return list(kept.values())


def scale_odds(probability: float, factor: float) -> float:
    """Return the probability whose odds are `factor` times those of `probability`."""
    return probability * factor / (probability * factor + 1 - probability)


class _ImageAuditor:
    """Compares one image's detections with its labels. `index` is that of a detection."""

    def __init__(
        self,
        record: ImageRecord,
        detections: Detections,
        estimates: Probabilities,
        profiles: _Profiles,
    ) -> None:
        self.record, self.detections, self.profiles = record, detections, profiles
        self.p_correct, self.p_foreground = estimates
        self.overlaps: dict[int, list[_LabelOverlap]] = defaultdict(list)
        self.matches: dict[int, list[tuple[float, float]]] = defaultdict(list)
        areas = geometry.compute_areas(record.boxes)
        pairs = geometry.find_overlaps(detections.boxes, record.boxes)
        for index, box_index, intersection, iou, ioa in zip(*pairs, strict=True):
            is_same_class = detections.labels[index] == record.labels[box_index]
            max_ioa = max(ioa, intersection / areas[box_index])
            self.overlaps[index].append(_LabelOverlap(box_index, iou, max_ioa, is_same_class))
            if is_same_class and iou >= MATCH_IOU:
                self.matches[box_index].append((iou, self.p_correct[index]))
        ignore_regions = np.concatenate([record.ignore_regions, record.boxes[record.crowd]])
        pairs = geometry.find_overlaps(detections.boxes, ignore_regions)
        self.ignored_indices = set(pairs.a_indices[pairs.ioa > MATCH_IOU])

    def find_wrong_classes(self, index: int) -> Iterator[Finding]:
        """Yield the boxes that the detection matches, unless one of them has its class."""
        matches = [overlap for overlap in self.overlaps[index] if overlap.iou >= MATCH_IOU]
        label, probability = self.detections.labels[index], self.p_correct[index]
        if any(overlap.is_same_class for overlap in matches):
            return
        for box_index, *_ in matches:
            given_label = self.record.labels[box_index]
            # If the two classes are often confused, a model error is more likely.
            confusion = self.profiles[label].confusion.get(given_label, probability) - probability
            score = scale_odds(probability, 3 / (1 + confusion)) * self._estimate_miss(box_index)
            reason = f"Labelled “{given_label}”, but detected as “{label}”."
            yield self._flag_box(FindingKind.WRONG_CLASS, box_index, score, reason, index, label)

    def find_loose_boxes(self, index: int) -> Iterator[Finding]:
        """Yield the boxes of the detection's class that fit it worse than is typical."""
        best_iou = max((overlap.iou for overlap in self.overlaps[index]), default=0)
        label = self.detections.labels[index]
        p_correct, p_foreground = self.p_correct[index], self.p_foreground[index]
        for box_index, iou, ioa, is_same_class in self.overlaps[index]:
            if is_same_class and (iou == best_iou or best_iou < MATCH_IOU):
                profile = self.profiles[label]
                misfit = np.interp(iou, [0.4, profile.median_iou], [1, 0]) ** 2
                containment = np.interp(ioa, [0.2, NESTED_IOA], [0, 1])
                # Detections can be loose too, but an unusual aspect ratio implicates the label.
                anomaly = profile.compute_aspect_anomaly(self.record.boxes[box_index])
                score = anomaly * p_foreground + (1 - anomaly) * 0.7 * p_correct
                score = score * misfit * containment * self._estimate_miss(box_index, iou)
                reason = f"This “{label}” is detected with different edges (IoU {iou:.2f})."
                yield self._flag_box(FindingKind.LOOSE_BOX, box_index, score, reason, index)

    def find_missing_box(self, index: int) -> Iterator[Finding]:
        """Yield the detection as an unlabelled object, unless it is in an ignore region."""
        if index in self.ignored_indices:
            return
        label, box = self.detections.labels[index], self.detections.boxes[index]
        # Inside another box it is probably a part of that object, unless its class is often nested.
        nested_weight = np.interp(self.profiles[label].nested_fraction, [0, 0.3], [0.05, 1])
        weights = [
            np.interp(iou, [0.2, 0.6], [1, 0])
            * np.interp(ioa, [0.3, NESTED_IOA], [1, nested_weight])
            for _, iou, ioa, _ in self.overlaps[index]
        ]
        # A confident foreground detection counts even if its class is uncertain.
        p_correct, p_foreground = self.p_correct[index], self.p_foreground[index]
        score = max(0.8 * scale_odds(p_foreground, _MISSING_ODDS) + 0.2 * p_correct, p_correct**2)
        score *= min(weights, default=1)
        reason = f"Detected as “{label}”, but has no box."
        yield Finding(FindingKind.MISSING_BOX, self.record, box, label, score, reason)

    def find_misplaced_boxes(self) -> Iterator[Finding]:
        """Yield the labelled boxes, with high scores for unmatched ones of high-recall classes."""
        for box_index, label in enumerate(self.record.labels):
            if (profile := self.profiles.get(label)) and label in self.detections.classes:
                # False negatives are far more common than boxes around background.
                weight = 0.3 + 0.3 * profile.compute_aspect_anomaly(self.record.boxes[box_index])
                score = weight * profile.recall * self._estimate_miss(box_index) ** 2
                reason = f"No “{label}” is detected here."
                yield self._flag_box(FindingKind.MISPLACED_BOX, box_index, score, reason)

    def _estimate_miss(self, box_index: int, min_iou: float = 0) -> float:
        """Return the probability that no detection matches the box with an IoU above `min_iou`."""
        if self.record.difficult[box_index]:
            return 0
        return 1 - max((p for iou, p in self.matches[box_index] if iou > min_iou), default=0)

    def _flag_box(
        self,
        kind: FindingKind,
        box_index: int,
        score: float,
        reason: str,
        index: int | None = None,
        suggested_label: str | None = None,
    ) -> Finding:
        box, label = self.record.boxes[box_index], self.record.labels[box_index]
        detected_box = None if index is None else self.detections.boxes[index]
        return Finding(kind, self.record, box, label, score, reason, suggested_label, detected_box)
