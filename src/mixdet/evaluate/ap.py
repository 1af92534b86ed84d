"""Precision, recall and average precision (AP), as the VOC devkit and pycocotools define them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.evaluate.matching import MatchCandidates, find_match_candidates
from mixdet.evaluate.table import DetectionTable
from mixdet.ops.boxes import MATCH_IOU_THRESHOLD
from mixdet.ops.columns import rank_within_groups

COCO_MAX_DETECTIONS = 100
"""Per class and image."""

_COCO_IOUS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)


class MatchStatus(IntEnum):
    FALSE_POSITIVE = 0
    TRUE_POSITIVE = 1
    IGNORED = 2
    """The detection matches a difficult object, or lies inside a crowd."""


@dataclass(frozen=True, eq=False)
class PrecisionRecallCurve:
    """One class's n detections, by descending score, and its m objects that are not difficult."""

    rows: np.ndarray
    """(n,) each detection's row in the table."""
    image_indices: np.ndarray
    """(n,) each detection's image index."""
    scores: np.ndarray
    outcomes: np.ndarray
    """(n,) `MatchStatus` values."""
    object_image_indices: np.ndarray
    """(m,) each object's image index."""
    object_boxes: np.ndarray
    object_scores: np.ndarray
    """(m,) the score of each object's true positive; NaN if it has none."""

    @property
    def is_detected(self) -> np.ndarray:
        """(m,) whether each object has a true positive, at any score."""
        return ~np.isnan(self.object_scores)

    def count_positives(self, threshold: float) -> tuple[int, int]:
        """Return the numbers of true and false positives that score above `threshold`."""
        outcomes = self.outcomes[self.scores > threshold]
        return int(np.sum(outcomes == MatchStatus.TRUE_POSITIVE)), int(
            np.sum(outcomes == MatchStatus.FALSE_POSITIVE)
        )

    @cached_property
    def precision(self) -> np.ndarray:
        """(n,) precision at each rank; 0 while all detections so far are ignored."""
        counts = np.cumsum(self.outcomes != MatchStatus.IGNORED)
        return np.cumsum(self.outcomes == MatchStatus.TRUE_POSITIVE) / np.maximum(counts, 1)

    @cached_property
    def recall(self) -> np.ndarray:
        """(n,) recall at each rank."""
        return np.cumsum(self.outcomes == MatchStatus.TRUE_POSITIVE) / max(
            len(self.object_boxes), 1
        )

    @property
    def ap_11_point(self) -> float:
        """VOC2007's AP: mean precision at recall 0, 0.1, ..., 1. NaN without objects."""
        if not len(self.object_boxes):
            return math.nan
        recalls = np.arange(11) / 10  # Not * 0.1: 3 * 0.1 exceeds a recall of exactly 3 / 10.
        return float(_interpolate_precision(self.outcomes, len(self.object_boxes), recalls).mean())

    @property
    def ap_all_points(self) -> float:
        """VOC2010's AP: the area under the precision envelope. NaN without objects."""
        if not len(self.object_boxes):
            return math.nan
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float((np.diff(self.recall, prepend=0) * envelope).sum())


def precision_recall(
    pictures: Sequence[ImageRecord],
    table: DetectionTable,
    label: str,
    iou: float = MATCH_IOU_THRESHOLD,
) -> PrecisionRecallCurve:
    """Return the precision-recall curve of class `label` at `iou`, for the records `pictures`.

    A detection of `table` in any other image raises an InputError.
    """
    return compute_curves(find_match_candidates(pictures, table, [label], iou), iou)[label]


def compute_curves(candidates: MatchCandidates, iou: float) -> dict[str, PrecisionRecallCurve]:
    """Return the precision-recall curve of each class of `candidates`, by VOC's rule at `iou`."""
    detections, objects = candidates.detections, candidates.objects
    outcomes, object_scores = match_voc(candidates, iou)
    curves = {}
    for index, label in enumerate(candidates.labels):
        rows, object_rows = detections.get_class_slice(index), objects.get_class_slice(index)
        counted = object_rows.start + np.flatnonzero(~candidates.difficult[object_rows])
        curves[label] = PrecisionRecallCurve(
            rows=candidates.rows[rows],
            image_indices=detections.image_indices[rows],
            scores=candidates.scores[rows],
            outcomes=outcomes[rows],
            object_image_indices=objects.image_indices[counted],
            object_boxes=objects.boxes[counted],
            object_scores=object_scores[counted],
        )
    return curves


def match_voc(candidates: MatchCandidates, iou: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's `MatchStatus`, and each object's true positive score or NaN.

    A detection can match only the object of highest IoU, even a difficult or already matched one,
    and only at `iou` or more. As in COCO, a detection with that fraction of its area inside a crowd
    is ignored unless it is a true positive.
    """
    i, j, overlaps = (column[candidates.pairs[2] >= iou] for column in candidates.pairs)
    in_crowd = candidates.crowd[j]
    outcomes = np.full(len(candidates.scores), MatchStatus.FALSE_POSITIVE, dtype=np.int8)
    outcomes[i[in_crowd]] = MatchStatus.IGNORED

    order = np.lexsort((j, -overlaps, i))
    order = order[~in_crowd[order]]
    detections, best_pairs = np.unique(i[order], return_index=True)
    targets = j[order[best_pairs]]
    matched_objects, first_matches = np.unique(targets, return_index=True)
    outcomes[detections[first_matches]] = MatchStatus.TRUE_POSITIVE
    outcomes[detections[candidates.difficult[targets]]] = MatchStatus.IGNORED
    object_scores = np.full(len(candidates.crowd), np.nan)
    object_scores[matched_objects] = candidates.scores[detections[first_matches]]
    return outcomes, object_scores


def compute_coco_aps(candidates: MatchCandidates) -> dict[str, float]:
    """Return each class's AP50-95, equal to that of pycocotools. NaN without objects."""
    detections = candidates.detections
    group_ranks = rank_within_groups(detections.group_ids, candidates.scores)
    outcomes = _match_coco(candidates, group_ranks)
    aps = {}
    for index, label in enumerate(candidates.labels):
        object_count = np.sum(~candidates.difficult[candidates.objects.get_class_slice(index)])
        rows = detections.get_class_slice(index)
        order = np.lexsort((detections.image_indices[rows], -candidates.scores[rows]))
        by_iou = outcomes[rows][order[group_ranks[rows][order] < COCO_MAX_DETECTIONS]].T
        precisions = [_interpolate_precision(row, object_count, _COCO_RECALLS) for row in by_iou]
        aps[label] = float(np.mean(precisions)) if object_count else math.nan
    return aps


def _match_coco(candidates: MatchCandidates, group_ranks: np.ndarray) -> np.ndarray:
    """Return (n, IoU thresholds) `MatchStatus` values by greedy matching, vectorised over groups.

    In rank order, each detection takes the unmatched object of highest overlap, and a difficult
    one only if there is no other. A crowd can be matched any number of times.
    """
    i, j, overlaps = candidates.pairs
    order = np.lexsort((-j, -overlaps, candidates.difficult[j], i, group_ranks[i]))
    bounds = np.searchsorted(group_ranks[i][order], np.arange(1, COCO_MAX_DETECTIONS + 1))
    outcomes = np.full((len(group_ranks), len(_COCO_IOUS)), MatchStatus.FALSE_POSITIVE, np.int8)
    is_matched = np.zeros((len(candidates.crowd), len(_COCO_IOUS)), bool)
    for batch in filter(len, np.split(order, bounds)[:-1]):
        pairs, levels = np.nonzero((overlaps[batch, None] >= _COCO_IOUS) & ~is_matched[j[batch]])
        _, firsts = np.unique(i[batch[pairs]] * len(_COCO_IOUS) + levels, return_index=True)
        matches, levels = batch[pairs[firsts]], levels[firsts]
        is_matched[j[matches], levels] = ~candidates.crowd[j[matches]]
        is_ignored = candidates.difficult[j[matches]]
        outcomes[i[matches], levels] = np.where(
            is_ignored, MatchStatus.IGNORED, MatchStatus.TRUE_POSITIVE
        )
    return outcomes


def _interpolate_precision(
    outcomes: np.ndarray, object_count: int, recalls: np.ndarray
) -> np.ndarray:
    """Return the highest precision at or beyond each of `recalls`; 0 if it is never reached."""
    positions = 1 + np.flatnonzero(
        outcomes[outcomes != MatchStatus.IGNORED] == MatchStatus.TRUE_POSITIVE
    )
    true_positives = 1 + np.arange(len(positions))
    envelope = np.maximum.accumulate((true_positives / positions)[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(true_positives / max(object_count, 1), recalls)]
