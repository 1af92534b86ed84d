"""Non-maximum suppression (NMS) and box voting."""

from typing import Any, Literal

import numpy as np

from mixdet.native.jit import jit_compile

type OverlapMetric = Literal["iou", "ioa"]
"""Intersection over union, or over the area of the lower-scoring box."""

DPM_NMS_IOA = 0.5
DUPLICATE_IOU, _DUPLICATE_IOA = 0.45, 0.85
_MIN_VOTE_IOU, _FULL_VOTE_IOU = 0.3, 0.8
_BOXES_PER_GRID_CELL = 16


def apply_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray | None = None,
    *,
    metric: OverlapMetric = "ioa",
    threshold: float = DPM_NMS_IOA,
) -> np.ndarray:
    """Return the indices of the (n, 4) `boxes` that greedy NMS keeps, by decreasing `scores`.

    A box is dropped if it is empty, or if its `metric` with a kept, higher-scoring box of the same
    entry of `groups` exceeds `threshold`. The defaults are the rule of the DPM detector.
    """
    groups = np.zeros(len(boxes), int) if groups is None else groups
    order = np.lexsort((-scores, groups))
    boxes = boxes[order]
    is_kept = _match_boxes(boxes, groups[order], metric, threshold) == np.arange(len(boxes))
    kept = order[is_kept & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
    return kept[np.argsort(-scores[kept], kind="stable")]


def find_unique_objects(
    boxes: np.ndarray, scores: np.ndarray, iou: float = DUPLICATE_IOU
) -> np.ndarray:
    """Return the indices that NMS at `iou` and then by IoA keeps, for tight boxes in a crowd."""
    kept = apply_nms(boxes, scores, metric="iou", threshold=iou)
    ioa = max(_DUPLICATE_IOA, convert_iou_to_ioa(iou))
    return kept[apply_nms(boxes[kept], scores[kept], metric="ioa", threshold=ioa)]


def convert_iou_to_ioa(iou: float) -> float:
    """Return the IoA of two boxes of equal area that have this `iou`."""
    return 2 * iou / (1 + iou)


def find_suppressors(boxes: np.ndarray, scores: np.ndarray, ioa: float = DPM_NMS_IOA) -> np.ndarray:
    """Return for each box the index of the box that NMS at `ioa` keeps instead, or its own."""
    order = np.argsort(-scores, kind="stable")
    suppressors = np.empty_like(order)
    suppressors[order] = order[_match_boxes(boxes[order], 0 * order, "ioa", ioa)]
    return suppressors


def _match_boxes(
    boxes: np.ndarray, groups: np.ndarray, metric: OverlapMetric, threshold: float
) -> np.ndarray:
    """Return for each box, sorted by group and score, the first kept box that suppresses it.

    A kept box has its own index. Kept boxes are listed in every cell of a grid that they touch, so
    a box is compared only with those in the cells at its centre.
    """
    suppressors = np.arange(len(boxes))
    if len(boxes):
        side, low = 1 + int(np.sqrt(len(boxes) / _BOXES_PER_GRID_CELL)), boxes.min()
        grid = float(low), float(side / (boxes.max() - low + 1))
        heads = np.full((side, side), -1)
        _search_grid(boxes, groups, threshold, metric == "iou", grid, heads, suppressors)
    return suppressors


@jit_compile
def _search_grid(
    boxes: np.ndarray,
    groups: np.ndarray,
    threshold: float,
    use_union: bool,
    grid: tuple[float, float],
    heads: np.ndarray,
    suppressors: np.ndarray,
) -> None:
    """Fill `suppressors`. `grid` is the origin and cells per pixel. Each cell has a linked list,
    from its entry of `heads`, of nodes (box index, previous node)."""
    nodes, group_start, centre_inset = [(0, 0)], 0, min(threshold, 0.499)

    def get_cells(i: int, axis: int, inset: float) -> range:
        low, high = boxes[i, axis] - grid[0], boxes[i, axis + 2] - grid[0]
        margin = inset * (high - low)
        return range(int((low + margin) * grid[1]), int((high - margin) * grid[1]) + 1)

    def measure_overlap(i: int, j: int, axis: int) -> Any:
        low = max(boxes[i, axis], boxes[j, axis])
        return max(min(boxes[i, axis + 2], boxes[j, axis + 2]), low) - low

    for i in range(len(boxes)):
        if i and groups[i] != groups[i - 1]:
            group_start = len(nodes)
        area = measure_overlap(i, i, 0) * measure_overlap(i, i, 1)
        for y in get_cells(i, 1, centre_inset):
            for x in get_cells(i, 0, centre_inset):
                node = heads[y, x]
                while node >= group_start:
                    j, node = nodes[node]
                    intersection = measure_overlap(i, j, 0) * measure_overlap(i, j, 1)
                    other_area = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
                    denominator = area + use_union * (other_area - intersection)
                    if intersection > threshold * denominator and j < suppressors[i]:
                        suppressors[i] = j
        if suppressors[i] == i and area > 0:
            for y in get_cells(i, 1, 0.0):
                for x in get_cells(i, 0, 0.0):
                    nodes.append((i, heads[y, x]))
                    heads[y, x] = len(nodes) - 1


def vote_boxes(
    boxes: np.ndarray, strengths: np.ndarray, filters: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's sum of votes, (m,), and the vote-weighted mean box, (m, 4).

    `candidates` indexes n windows, which have `boxes`, positive `strengths` and `filters` indices.
    Each filter votes once for a candidate, with its best window. A vote is the strength times a
    factor that rises from 0 to 1 as the IoU goes from 0.3 to 0.8. An object activates the filters
    of similar components too, so the sum rejects false positives better than the maximum does.
    """
    order = np.argsort(boxes[:, 0], kind="stable")
    filter_count = filters.max(initial=0) + 1
    voters = boxes[order], strengths[order], filters[order]
    return _accumulate_votes(boxes[candidates], *voters, filter_count)


@jit_compile
def _accumulate_votes(
    candidates: np.ndarray,
    boxes: np.ndarray,
    strengths: np.ndarray,
    filters: np.ndarray,
    filter_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return what `vote_boxes` does, for `boxes` that are sorted by xmin."""
    totals, means = np.zeros(len(candidates)), candidates.copy()
    votes, voters = np.empty(filter_count), np.zeros(filter_count, np.int64)
    lefts = boxes[:, 0].copy()
    for i in range(len(candidates)):
        left, top, right, bottom = candidates[i]
        area = (right - left) * (bottom - top)
        votes.fill(0)
        # A box that starts further left is too wide to reach the minimum IoU.
        first = np.searchsorted(lefts, right - (right - left) / _MIN_VOTE_IOU)
        for j in range(first, np.searchsorted(lefts, right)):
            width = min(right, boxes[j, 2]) - max(left, boxes[j, 0])
            height = min(bottom, boxes[j, 3]) - max(top, boxes[j, 1])
            if width > 0 and height > 0:
                other_area = (boxes[j, 2] - boxes[j, 0]) * (boxes[j, 3] - boxes[j, 1])
                iou = width * height / (area + other_area - width * height)
                factor = min((iou - _MIN_VOTE_IOU) / (_FULL_VOTE_IOU - _MIN_VOTE_IOU), 1.0)
                if factor * strengths[j] > votes[filters[j]]:
                    votes[filters[j]], voters[filters[j]] = factor * strengths[j], j
        totals[i] = votes.sum()
        if totals[i] > 0:
            for edge in range(4):
                total = 0.0
                for k in range(filter_count):
                    total += votes[k] * boxes[voters[k], edge]
                means[i, edge] = total / totals[i]
    return totals, means
