"""Window geometry: from centre cells to boxes and features, and from a box to its windows."""

import numpy as np

from mixdet.features.pyramid import Pyramid
from mixdet.native.jit import jit_compile
from mixdet.native.simd import LANES
from mixdet.ops import boxes as geometry


def compute_anchor_offsets(shapes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) anchor offsets of filters with (n, 2) `shapes` in rows and columns.

    Anchor offsets are the box that a filter reports, in cells, from the corner of its centre cell.
    """
    sides = shapes[:, ::-1]
    return np.hstack([-(sides // 2), sides - sides // 2]).astype(np.float64)


def flip_anchor_offsets(anchors: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Return the anchor offsets of the horizontally flipped filters."""
    flipped = anchors.copy()
    flipped[:, [0, 2]] = shapes[:, 1:] % 2 - anchors[:, [2, 0]]
    return flipped


def compute_window_boxes(pyramid: Pyramid, cells: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (n, 4) boxes of `anchors` at `cells`, in pixels and clipped to the image."""
    boxes = compute_unclipped_boxes(pyramid, cells, anchors)
    return geometry.clip_boxes(boxes, pyramid.width, pyramid.height)


def compute_unclipped_boxes(pyramid: Pyramid, cells: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (n, 4) boxes of `anchors` at `cells`, in pixels and unclipped."""
    levels, rows, columns = pyramid.locate_cells(cells)
    corners = np.stack([columns, rows], axis=1)[:, None] + anchors.reshape(-1, 2, 2)
    return (corners * pyramid.strides[levels, None]).reshape(-1, 4)


def extract_windows(
    pyramid: Pyramid, cells: np.ndarray, shapes: np.ndarray, mirrored: np.ndarray, length: int
) -> np.ndarray:
    """Return each window's features, flattened and zero-padded: (n, `length`).

    A `mirrored` window is flipped, so the unflipped filter gives it the flipped filter's score.
    """
    channels = pyramid.cells.shape[1]
    out = np.zeros((len(cells), length // channels, channels), pyramid.cells.dtype)
    levels, rows, columns = pyramid.locate_cells(cells)
    corners = np.stack([rows, columns], axis=1) - shapes // 2
    layout = pyramid.cells, pyramid.level_offsets[levels], pyramid.shapes[levels]
    _copy_windows(*layout, corners, shapes, mirrored, pyramid.channels.flip_permutation, out)
    return out.reshape(len(cells), length)


@jit_compile
def _copy_windows(
    cells: np.ndarray,
    level_offsets: np.ndarray,
    level_shapes: np.ndarray,
    corners: np.ndarray,
    shapes: np.ndarray,
    mirrored: np.ndarray,
    permutation: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copy each window's cells to a row of `out`, padded, and flipped where `mirrored`."""
    for i in range(len(out)):
        rows, columns = shapes[i, 0], shapes[i, 1]
        for dy in range(rows):
            for dx in range(columns):
                y, x = corners[i, 0] + dy, corners[i, 1] + dx
                inside = 0 <= y < level_shapes[i, 0] and 0 <= x < level_shapes[i, 1]
                cell = level_offsets[i] + y * level_shapes[i, 1] + x if inside else 0
                if mirrored[i]:
                    position = dy * columns + columns - 1 - dx
                    for channel in range(cells.shape[1]):
                        out[i, position, channel] = cells[cell, np.uint64(permutation[channel])]
                else:
                    for channel in range(cells.shape[1]):
                        out[i, dy * columns + dx, channel] = cells[cell, channel]


def find_overlapping_windows(
    pyramid: Pyramid, anchors: np.ndarray, box: np.ndarray, min_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre cells and filters of Z(x), equation 2: IoU with `box` >= `min_iou`."""
    layout = pyramid.level_offsets, pyramid.shapes, pyramid.strides
    return _search_windows(*layout, _get_clip_region(pyramid, box), anchors, box, float(min_iou))


def find_best_windows(
    pyramid: Pyramid, scores: np.ndarray, anchors: np.ndarray, box: np.ndarray, min_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and centre cell of each filter's best window in Z(x), or -inf and 0.

    `scores` is the result of `FilterBank.compute_scores`.
    """
    cells, filters = find_overlapping_windows(pyramid, anchors, box, min_iou)
    return _select_best_windows(scores, cells, filters, len(anchors))


def _get_clip_region(pyramid: Pyramid, box: np.ndarray) -> np.ndarray:
    """Return the region to which windows are clipped before their IoU with `box` is computed.

    It is the image, unless `box` nearly fills it: every oversized window would then match.
    """
    image = np.array([0.0, 0.0, pyramid.width, pyramid.height])
    fills_image = np.prod(box[2:] - box[:2]) >= 0.7 * pyramid.width * pyramid.height
    return np.array([-1e9, -1e9, 1e9, 1e9]) if fills_image else image


@jit_compile
def _intersect_axis(
    axis: int,
    count: int,
    stride: float,
    anchor: np.ndarray,
    limits: np.ndarray,
    box: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Write each position's window length and intersection with `box` along `axis` to `out`.

    Returns the range of positions at which the window can intersect `box`.
    """
    first = max(int(box[axis] / stride - anchor[axis + 2]), 0)
    stop = min(int(box[axis + 2] / stride - anchor[axis]) + 1, count)
    for position in range(first, stop):
        low = max((position + anchor[axis]) * stride, limits[axis])
        high = min((position + anchor[axis + 2]) * stride, limits[axis + 2])
        out[0, position] = max(high - low, 0.0)
        out[1, position] = max(min(high, box[axis + 2]) - max(low, box[axis]), 0.0)
    return first, stop


@jit_compile
def _search_windows(
    level_offsets: np.ndarray,
    level_shapes: np.ndarray,
    strides: np.ndarray,
    limits: np.ndarray,
    anchors: np.ndarray,
    box: np.ndarray,
    min_iou: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre cells and filters of the windows with `min_iou` against `box`."""
    area, keys = (box[2] - box[0]) * (box[3] - box[1]), []
    for level in range(len(level_offsets)):
        rows, columns = level_shapes[level, 0], level_shapes[level, 1]
        stride_x, stride_y = strides[level, 0], strides[level, 1]
        y_spans, x_spans = np.empty((2, rows)), np.empty((2, columns))
        for index in range(len(anchors)):
            anchor = anchors[index]
            width, height = (anchor[2] - anchor[0]) * stride_x, (anchor[3] - anchor[1]) * stride_y
            max_width = min(width, box[2] - box[0])
            if max_width * min(height, box[3] - box[1]) < min_iou * area:
                continue
            left, right = _intersect_axis(0, columns, stride_x, anchor, limits, box, x_spans)
            top, bottom = _intersect_axis(1, rows, stride_y, anchor, limits, box, y_spans)
            for y in range(top, bottom):
                if max_width * y_spans[1, y] < min_iou * area:
                    continue
                for x in range(left, right):
                    overlap = y_spans[1, y] * x_spans[1, x]
                    if overlap >= min_iou * (area + y_spans[0, y] * x_spans[0, x] - overlap):
                        keys.append((level_offsets[level] + y * columns + x) * len(anchors) + index)
    return np.divmod(np.array(keys), len(anchors))


@jit_compile
def _select_best_windows(
    scores: np.ndarray, cells: np.ndarray, filters: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    best_scores, best_cells = np.full(count, -np.inf, np.float32), np.zeros(count, np.int64)
    for i in range(len(cells)):
        score = scores[filters[i] // LANES, cells[i], filters[i] % LANES]
        if score > best_scores[filters[i]]:
            best_scores[filters[i]], best_cells[filters[i]] = score, cells[i]
    return best_scores, best_cells
