"""Test-time augmentation: the mean of the detections in an image and in its mirror image."""

from collections.abc import Mapping

from mixdet.box_head.layers import take_rows
from mixdet.box_head.overlaps import (
    compute_areas,
    compute_intersections,
    compute_row_maxima,
    separate_classes,
)
from mixdet.box_head.primitives import Array, select_by_nms

_MATCH_IOU_RANGE = (0.5, 0.99)


def average_flipped(upright: Mapping[str, Array], flipped: Mapping[str, Array]) -> dict[str, Array]:
    """Return the `boxes`, `scores` and `class_indices` that NMS keeps of both images' values.

    A box is the score-weighted mean of those that match it. Its score is the mean of each image's
    best match, or of 0 where there is none.
    """
    xp, size, iou = upright["boxes"].__array_namespace__(), upright["image_size"], upright["iou"]
    left, top, right, bottom = (flipped["boxes"][:, edge] for edge in range(4))
    restored = xp.stack([size[0] - right, top, size[0] - left, bottom], axis=1)
    boxes = xp.concat([upright["boxes"], restored])
    scores, classes = (xp.concat([upright[k], flipped[k]]) for k in ("scores", "class_indices"))
    separated = separate_classes(boxes, classes, size)
    rows, areas = select_by_nms(separated, scores, iou), compute_areas(separated)
    intersections = compute_intersections(take_rows(separated, rows), separated)
    unions = take_rows(areas, rows)[:, None] + areas - intersections
    is_match = intersections > xp.clip(iou, *_MATCH_IOU_RANGE) * unions
    weights, count = xp.astype(is_match, xp.float32) * (scores + 1e-20), upright["scores"].shape[0]
    means = weights @ boxes / (xp.sum(weights, axis=1, keepdims=True) + 1e-30)
    return {
        "boxes": xp.minimum(means, xp.concat([size, size])),
        "scores": (compute_row_maxima(weights[:, :count]) + compute_row_maxima(weights[:, count:]))
        / 2,
        "class_indices": take_rows(classes, rows),
    }
