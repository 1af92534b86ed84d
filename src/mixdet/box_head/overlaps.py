"""Dense overlaps of (n, 4) boxes, against the Array API. `ops.boxes` has numpy's sparse ones."""

from mixdet.box_head.primitives import Array


def compute_areas(boxes: Array) -> Array:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def compute_intersections(boxes: Array, others: Array) -> Array:
    """Return the (boxes, others) areas of intersection."""
    xp = boxes.__array_namespace__()
    widths, heights = (
        xp.minimum(boxes[:, i + 2, None], others[:, i + 2])
        - xp.maximum(boxes[:, i, None], others[:, i])
        for i in (0, 1)
    )
    return xp.maximum(widths, 0.0) * xp.maximum(heights, 0.0)


def compute_row_maxima(values: Array) -> Array:
    """Return the maximum of each row of non-negative `values`, or 0 if there is no column."""
    xp = values.__array_namespace__()
    return xp.max(xp.concat([values, 0 * xp.sum(values, axis=1, keepdims=True)], axis=1), axis=1)


def separate_classes(boxes: Array, class_indices: Array, size: Array) -> Array:
    """Return `boxes`, which lie within `size`, shifted so that different classes do not overlap."""
    xp = boxes.__array_namespace__()
    return boxes + xp.astype(class_indices, xp.float32)[:, None] * (xp.concat([size, size]) + 1)
