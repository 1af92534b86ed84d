"""The second stage at inference: rescoring one image's proposals with deformable parts."""

from dataclasses import dataclass

import numpy as np

from mixdet.detections import NO_PARTS
from mixdet.errors import InputError
from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.patches import PatchExtractor
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.part_models import PartRescorer
from mixdet.modeling.part_placement import (
    compute_part_boxes,
    extract_object_vector,
    get_displacements,
    predict_box_offsets,
    split_object_vectors,
)
from mixdet.modeling.proposals import Proposals
from mixdet.modeling.structure_kernel import compute_kernel_scores
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import ColumnTable
from mixdet.ops.nms import DPM_NMS_IOA


@dataclass(frozen=True, eq=False)
class Candidates(ColumnTable):
    """n proposals of one class, after any rescoring."""

    boxes: np.ndarray
    mixture_scores: np.ndarray
    part_scores: np.ndarray
    """The part rescorer's scores, relative to its mean on background."""
    parts: np.ndarray
    """(n,) objects, each the (parts, 4) part boxes: empty if the proposal was not rescored."""

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, scores: np.ndarray) -> Candidates:
        """Return candidates that have no parts."""
        parts = np.empty(len(scores), object)
        parts.fill(NO_PARTS)
        return cls(boxes, scores, np.zeros(len(scores)), parts)

    def combine_scores(self, gain: float) -> np.ndarray:
        """Return the (n,) mixture scores plus `gain` times the part scores."""
        return self.mixture_scores + gain * self.part_scores


def get_part_rescorer(mixture: Mixture) -> PartRescorer:
    """Return the part rescorer of `mixture`, or raise `InputError` if it has none."""
    if not mixture.part_rescorer:
        raise InputError(f"the model of {mixture.label!r} has no parts")
    return mixture.part_rescorer


def rescore_top_proposals(
    mixture: Mixture, image: np.ndarray, proposals: Proposals, shortlist_ioa: float = DPM_NMS_IOA
) -> Candidates:
    """Return the shortlist of the sorted `proposals`, of which the highest-scoring are rescored."""
    rescorer, shortlist = get_part_rescorer(mixture), proposals.select_shortlist(shortlist_ioa)
    count = min(
        int(np.sum(shortlist.scores >= rescorer.min_proposal_score)), rescorer.max_proposals
    )
    return rescore_proposals(mixture, image, shortlist, count)


def rescore_proposals(
    mixture: Mixture, image: np.ndarray, proposals: Proposals, count: int
) -> Candidates:
    """Return `proposals` with parts, part scores and regressed boxes for the first `count`."""
    rescorer, (height, width) = get_part_rescorer(mixture), image.shape[:2]
    proposals = proposals.map_to_representatives(rescorer.component_groups)
    boxes, scores = proposals.boxes.copy(), np.full(len(proposals), np.nan)
    parts = Candidates.from_boxes(boxes, scores).parts
    extract_patch = PatchExtractor(image, multiscale=rescorer.multiscale)
    for component in set(proposals.components[:count].tolist()) & rescorer.part_models.keys():
        rows = np.flatnonzero(proposals.components[:count] == component)
        model, selected = rescorer.part_models[component], proposals[rows]
        shape, anchors = mixture.filters[component].shape, model.parts.anchors
        windows = zip(selected.windows, selected.mirrored, strict=True)
        patches = (extract_patch(window, shape, is_flipped) for window, is_flipped in windows)
        vectors = np.array([extract_object_vector(patch, model.parts) for patch in patches])
        if component in rescorer.svms:
            scores[rows] = compute_kernel_scores(rescorer.svms[component], vectors)
        else:
            scores[rows] = vectors @ model.weights / FEATURE_SCALE + model.bias
        roots, displacements = (
            split_object_vectors(vectors, len(anchors)).root,
            get_displacements(vectors, len(anchors)),
        )
        boxes[rows] += predict_box_offsets(roots, selected, model.box_weights)
        placements = compute_part_boxes(
            selected.windows, selected.mirrored, shape, anchors, displacements
        )
        for row, placement in zip(rows, placements, strict=True):
            parts[row] = placement
    margins = np.maximum(proposals.scores - rescorer.min_proposal_score, 0)
    scores = _impute_part_scores(scores - rescorer.background_score, margins)
    return Candidates(geometry.clip_boxes(boxes, width, height), proposals.scores, scores, parts)


def _impute_part_scores(scores: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return `scores` with each NaN replaced in proportion to its mixture score's margin.

    This keeps proposals that were not rescored comparable with the others. The slope is at most 1,
    since small margins alone give an unstable ratio.
    """
    is_known = ~np.isnan(scores)
    slope = max(scores[is_known].sum(), 0) / (margins[is_known].sum() or 1)
    return np.where(is_known, scores, min(slope, 1) * margins)
