"""From one tile's proposals to its detections: the mixtures' scores, confidences and NMS."""

from typing import NamedTuple

from mixdet.box_head.layers import compute_centres, take_rows
from mixdet.box_head.model import Classifier
from mixdet.box_head.overlaps import (
    compute_areas,
    compute_intersections,
    compute_row_maxima,
    separate_classes,
)
from mixdet.box_head.primitives import Array, compute_log_sigmoid, select_by_nms
from mixdet.box_head.proposals import BoxProposals

FEATURE_NAMES = (
    *("mixture", "log_margin", "rival", "parts", "objectness", "iou"),
    *("novelty", "bias", "inside", "around"),
)
"""The inputs of the logistic regression that gives a box's confidence for a class."""
NMS_IOU = 0.5

_MIN_MARGIN, _MAX_OFFSET = 0.05, 0.4
# Of a tile, over all classes. It bounds the memory of the pairwise overlaps.
_MAX_DETECTION_COUNT = 2000


class BoxCandidates(NamedTuple):
    """The m pairs of a proposal and a class whose mixture scores it above its minimum."""

    class_indices: Array
    components: Array
    windows: Array
    """(m, 4) the proposals, in tokens."""
    offsets: Array
    """(m, 4) the class's regressed move of each edge, as a fraction of the window's sides."""
    features: Array
    """(m, 8) the first of `FEATURE_NAMES`, with 0 for the parts."""


class Selection(NamedTuple):
    """The k candidates that NMS keeps."""

    rows: Array
    class_indices: Array
    boxes: Array
    """(k, 4) in tokens."""
    features: Array
    """(k, len(FEATURE_NAMES))."""
    confidences: Array

    def scale_boxes(self, grid_size: Array, image_size: Array) -> Array:
        """Return `boxes` in the pixels of an image of `image_size`."""
        xp = self.boxes.__array_namespace__()
        return self.boxes / xp.concat([grid_size] * 2) * xp.concat([image_size] * 2)


def score_proposals(
    classifier: Classifier, proposals: BoxProposals, descriptors: Array, embeddings: Array
) -> BoxCandidates:
    """Return the candidates among n `proposals`, from their `descriptors` and `embeddings`."""
    xp, (class_count, _) = descriptors.__array_namespace__(), classifier.template_indices.shape
    responses = descriptors @ classifier.templates + classifier.biases
    by_class = xp.take(responses, xp.reshape(classifier.template_indices, (-1,)), axis=1)
    by_class = xp.reshape(by_class, (-1, *classifier.template_indices.shape))
    scores = xp.max(by_class, axis=2)  # Equation 2.
    floor = xp.max(xp.take(responses, classifier.rival_indices, axis=1), axis=1, keepdims=True)
    is_best = xp.abs(xp.arange(class_count) - xp.argmax(scores, axis=1, keepdims=True)) < 1
    second = xp.max(xp.where(is_best, floor, scores), axis=1, keepdims=True)
    rivals = xp.maximum(xp.where(is_best, second, xp.max(scores, axis=1, keepdims=True)), floor)

    (pairs,) = xp.nonzero(xp.reshape(scores > classifier.min_scores, (-1,)))
    class_indices, selected = pairs % class_count, proposals.select_rows(pairs // class_count)
    offsets = append_box_sizes(descriptors, proposals.boxes) @ classifier.box_weights
    similarities = embeddings @ classifier.prototypes[:-1] + classifier.prototypes[-1]
    scores, rivals, similarities, components = (
        take_rows(xp.reshape(values, (-1,)), pairs)
        for values in (scores, rivals, similarities, xp.argmax(by_class, axis=2))
    )
    min_scores = take_rows(classifier.min_scores, class_indices)
    features = [
        scores,
        # The objects of a rare class score little above the background.
        xp.log(scores - min_scores + _MIN_MARGIN),
        xp.minimum(min_scores - rivals, 0.0),
        0 * scores,
        compute_log_sigmoid(selected.objectness),
        compute_log_sigmoid(selected.iou_logits),
        xp.minimum(similarities, 0.0),
        0 * scores + 1,
    ]
    offsets = take_rows(xp.reshape(offsets, (-1, 4)), pairs)
    return BoxCandidates(
        class_indices, components, selected.boxes, offsets, xp.stack(features, axis=1)
    )


def append_box_sizes(descriptors: Array, boxes: Array) -> Array:
    """Return the inputs of box regression: `descriptors`, the log sides of `boxes`, and 1."""
    xp = boxes.__array_namespace__()
    columns = [descriptors, xp.log(boxes[:, 2:] - boxes[:, :2]), 0 * boxes[:, :1] + 1]
    return xp.concat(columns, axis=1)


def suppress_candidates(
    candidates: BoxCandidates, weights: Array, grid_size: Array, iou: Array
) -> Selection:
    """Return the `candidates` that each class's NMS at `iou` keeps, with their boxes regressed.

    `weights` is the calibration, (classes, len(FEATURE_NAMES)). `grid_size` is in tokens.
    """
    xp, windows = candidates.windows.__array_namespace__(), candidates.windows
    sizes, limits = windows[:, 2:] - windows[:, :2], xp.concat([grid_size, grid_size])
    offsets = xp.clip(candidates.offsets, -_MAX_OFFSET, _MAX_OFFSET)
    moves = offsets * xp.concat([sizes, sizes], axis=1)
    boxes = xp.minimum(xp.maximum(windows + moves, 0.0), limits)
    separated = separate_classes(boxes, candidates.class_indices, grid_size)
    weights = take_rows(weights, candidates.class_indices)
    logits = xp.sum(candidates.features * weights[:, :-2], axis=1)
    rows = select_by_nms(separated, logits, iou)[:_MAX_DETECTION_COUNT]
    logits = take_rows(logits, rows)
    penalties = _compute_nesting_penalties(take_rows(separated, rows), logits)
    logits = logits + xp.sum(penalties * take_rows(weights[:, -2:], rows), axis=1)
    return Selection(
        rows,
        take_rows(candidates.class_indices, rows),
        take_rows(boxes, rows),
        xp.concat([take_rows(candidates.features, rows), penalties], axis=1),
        xp.exp(compute_log_sigmoid(logits)),
    )


def _compute_nesting_penalties(boxes: Array, logits: Array) -> Array:
    """Return (k, 2): how far each of the sorted `boxes` lies inside, and around, a better one.

    Such a box may be an error or the next object of a crowd, so it is not dropped.
    """
    xp, ranks = boxes.__array_namespace__(), compute_centres(boxes, 0)
    intersections, areas = compute_intersections(boxes, boxes), compute_areas(boxes)
    is_better = xp.astype(ranks < ranks[:, None], xp.float32)
    overlaps = is_better * xp.exp(compute_log_sigmoid(logits)) * intersections * intersections
    maxima = [compute_row_maxima(overlaps / (area * area)) for area in (areas[:, None], areas)]
    return -xp.stack(maxima, axis=1)
