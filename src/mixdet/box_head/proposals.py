"""Class-agnostic proposals: the dense head's best boxes, refined."""

from typing import NamedTuple

from mixdet.box_head.layers import Parameters, get_grid_size, take_rows
from mixdet.box_head.network import (
    constrain_boxes,
    decode_boxes,
    refine_boxes,
    run_dense_head,
)
from mixdet.box_head.primitives import Array, compute_log_sigmoid, select_by_nms
from mixdet.box_head.sampling import Mipmap

_MIN_OBJECTNESS_LOGIT, _LIKELY_OBJECTNESS_LOGIT = -5.5, -1.5
_MAX_PROPOSAL_COUNT = 1000
_DENSE_NMS_IOU, _REFINED_NMS_IOU = 0.6, 0.75


class ProposalConfig(NamedTuple):
    refinement_count: int = 2
    """How often the refiner is applied."""
    unlikely_count: int = 40
    """The number of proposals beyond the likely ones."""


class BoxProposals(NamedTuple):
    """n boxes of one image, in tokens."""

    boxes: Array
    objectness: Array
    """Logits."""
    iou_logits: Array

    def select_rows(self, rows: Array) -> BoxProposals:
        return BoxProposals(*(take_rows(column, rows) for column in self))


def propose_boxes(
    parameters: Parameters,
    tokens: Array,
    mipmap: Mipmap,
    config: ProposalConfig,
    min_nms_iou: Array,
) -> BoxProposals:
    """Return all likely boxes and a few unlikely ones, refined. There is at least one box.

    No NMS is stricter than `min_nms_iou`.
    """
    xp, size = tokens.__array_namespace__(), get_grid_size(tokens)
    dense = run_dense_head(parameters, tokens, mipmap)
    minimum = xp.minimum(xp.max(dense.objectness), _MIN_OBJECTNESS_LOGIT)
    (cells,) = xp.nonzero(dense.objectness >= minimum)
    boxes = constrain_boxes(take_rows(decode_boxes(dense), cells), size)
    objectness = take_rows(dense.objectness, cells)
    kept = select_by_nms(boxes, objectness, xp.maximum(min_nms_iou, _DENSE_NMS_IOU))
    count = xp.sum(xp.astype(take_rows(objectness, kept) > _LIKELY_OBJECTNESS_LOGIT, xp.int64))
    kept = kept[: xp.minimum(count + config.unlikely_count, _MAX_PROPOSAL_COUNT)]
    proposals = BoxProposals(boxes, objectness, 0 * objectness).select_rows(kept)
    for _ in range(config.refinement_count):
        refined = refine_boxes(parameters, dense.edge_features, mipmap, proposals.boxes)
        boxes, objectness = constrain_boxes(refined.boxes, size), proposals.objectness
        # Boxes that converge on one object are merged.
        scores = objectness + 4 * compute_log_sigmoid(refined.iou_logits)
        kept = select_by_nms(boxes, scores, xp.maximum(min_nms_iou, _REFINED_NMS_IOU))
        proposals = BoxProposals(boxes, objectness, refined.iou_logits).select_rows(kept)
    return proposals
