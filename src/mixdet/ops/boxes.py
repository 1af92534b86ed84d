"""Box geometry.

Boxes are (n, 4) arrays of xmin, ymin, xmax, ymax in 0-based continuous pixels: an image of width W
spans 0 to W. Readers and writers of other conventions convert to and from this one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MATCH_IOU_THRESHOLD = 0.5
"""The minimum IoU of a true positive with its ground-truth box."""

_VOC_OFFSET = np.array([1.0, 1.0, 0.0, 0.0])
_PAIR_BATCH_SIZE = 1 << 15


def from_voc(boxes: np.ndarray) -> np.ndarray:
    """Return `boxes` converted from the VOC devkit's 1-based, inclusive pixels."""
    return boxes - _VOC_OFFSET


def to_voc(boxes: np.ndarray) -> np.ndarray:
    """Return `boxes` converted to the VOC devkit's 1-based, inclusive pixels."""
    return boxes + _VOC_OFFSET


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the widths and heights of `boxes`, (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas of `boxes`, (...,); 0 for an inverted box."""
    return np.maximum(compute_sizes(boxes), 0).prod(axis=-1)


def compute_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection areas of the n boxes `a` and the m boxes `b`."""
    width = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    height = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of `a` and `b`; 0 for two empty boxes."""
    intersections = compute_intersections(a, b)
    unions = compute_areas(a)[:, None] + compute_areas(b) - intersections
    return np.divide(intersections, unions, out=np.zeros(intersections.shape), where=unions > 0)


class Overlaps(NamedTuple):
    """The k intersecting pairs of two box sets `a` and `b`. Every field is (k,)."""

    a_indices: np.ndarray
    b_indices: np.ndarray
    intersection_area: np.ndarray
    iou: np.ndarray
    ioa: np.ndarray
    """Intersection over the area of the box of `a`."""


def find_overlaps(a: np.ndarray, b: np.ndarray) -> Overlaps:
    """Return the intersecting pairs of `a` and `b`, sorted by index in `a`, then in `b`.

    Unlike `compute_iou`, its cost is nearly linear in the sizes of the input and output.
    """
    batches = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for rows, columns in _partition_pairs(a, b):
        intersections = compute_intersections(a[rows], b[columns])
        i, j = np.nonzero(intersections > 0)
        batches.append((rows[i], columns[j], intersections[i, j]))
    i, j, intersections = map(np.concatenate, zip(*batches, strict=True))
    order = np.argsort(i * len(b) + j, kind="stable")
    i, j, intersections = i[order], j[order], intersections[order]
    a_areas = compute_areas(a)[i]
    unions = a_areas + compute_areas(b)[j] - intersections
    return Overlaps(i, j, intersections, intersections / unions, intersections / a_areas)


def find_best_overlaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each box of `a`'s maximum IoU with `b` and the first index that attains it, both (n,).

    They are 0 and -1 for a box that intersects none.
    """
    i, j, _, ious, _ = find_overlaps(a, b)
    best_ious, best_indices = np.zeros(len(a)), np.full(len(a), len(b))
    np.maximum.at(best_ious, i, ious)
    is_best = ious == best_ious[i]
    np.minimum.at(best_indices, i[is_best], j[is_best])
    return best_ious, np.where(best_ious > 0, best_indices, -1)


def _partition_pairs(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield small blocks of the n x m matrix, as index arrays, that cover every overlap once."""
    blocks = [(np.arange(len(a)), np.arange(len(b)))]
    while blocks:
        rows, columns = blocks.pop()
        if len(rows) * len(columns) <= _PAIR_BATCH_SIZE:
            yield rows, columns
        elif len(rows) >= len(columns):
            blocks += _bisect_boxes(a, rows, b, columns)
        else:
            blocks += [block[::-1] for block in _bisect_boxes(b, columns, a, rows)]


def _bisect_boxes(
    boxes: np.ndarray, indices: np.ndarray, others: np.ndarray, candidates: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each half of `indices` with the `candidates` (of `others`) that intersect its hull.

    As in a k-d tree, the split is on the coordinate with the widest range, so it separates sizes.
    """
    edges, candidate_boxes = boxes[indices].T.copy(), others[candidates]
    middle = len(indices) // 2
    for half in np.split(np.argpartition(edges[np.ptp(edges, axis=1).argmax()], middle), [middle]):
        half_edges = edges.take(half, axis=1)
        hull = np.concatenate([half_edges[:2].min(axis=1), half_edges[2:].max(axis=1)])
        yield indices[half], candidates[compute_intersections(hull[None], candidate_boxes)[0] > 0]


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    """Return `boxes` clipped to an image of `width` x `height` pixels."""
    return np.clip(boxes, 0, [width, height, width, height])


def flip_boxes(boxes: np.ndarray, width: float) -> np.ndarray:
    """Return `boxes` after a horizontal flip of an image that is `width` pixels wide."""
    return boxes[..., [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0]
