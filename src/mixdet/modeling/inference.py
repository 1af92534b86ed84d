"""The inference sequence: preprocess, propose, rescore and refine, score, postprocess.

Every model runs every step. A step whose component a mixture lacks passes its input on. Calibration
and validation call the same functions.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from mixdet.detections import Detections
from mixdet.features.channels import EncodedImage
from mixdet.features.pyramid import Pyramid
from mixdet.modeling.mixture import Mixture, Thresholds
from mixdet.modeling.part_rescoring import Candidates, rescore_top_proposals
from mixdet.modeling.postprocessing import add_nesting_penalties
from mixdet.modeling.proposals import MixtureBank, Proposals
from mixdet.modeling.refinement import RefinedCandidates, refine_candidates
from mixdet.modeling.refinement_features import EdgeFeatureExtractor
from mixdet.ops.nms import apply_nms


def run_inference(
    bank: MixtureBank,
    mixtures: Sequence[Mixture],
    thresholds: Sequence[Thresholds],
    pyramid: Pyramid,
    encoded: EncodedImage | None,
) -> Detections:
    """Return the detections in one preprocessed tile: its `pyramid` and its `encoded` image.

    `bank` holds the filters of `mixtures`. Only parts and refinement need `encoded`.
    """
    extractor, by_class = EdgeFeatureExtractor(encoded) if encoded else None, []
    all_proposals = bank.propose_boxes(pyramid, thresholds)
    for mixture, limits, proposals in zip(mixtures, thresholds, all_proposals, strict=True):
        if len(proposals):
            candidates = generate_candidates(mixture, extractor, proposals, limits)
            by_class.append(select_detections(mixture, candidates, limits)[0])
    return by_class[0] if len(by_class) == 1 else Detections.merge_ranked(by_class)


def detect_from_proposals(
    mixture: Mixture, image: np.ndarray, proposals: Proposals, min_score: float
) -> Detections:
    """Return the detections above `min_score`, given the stored `proposals` of `image`."""
    thresholds = Thresholds.from_mixture(mixture, min_score)
    extractor = EdgeFeatureExtractor(EncodedImage(image))
    candidates = generate_candidates(mixture, extractor, proposals, thresholds)
    return select_detections(mixture, candidates, thresholds)[0]


def generate_candidates(
    mixture: Mixture,
    extractor: EdgeFeatureExtractor | None,
    proposals: Proposals,
    thresholds: Thresholds,
) -> Candidates:
    """Return one class's `proposals`, rescored with parts, pruned by `thresholds`, and refined."""
    proposals = proposals[proposals.scores > thresholds.proposal_score]
    candidates = Candidates.from_boxes(proposals.boxes, proposals.scores)
    if extractor and mixture.part_rescorer:
        image = extractor.encoded.image
        candidates = rescore_top_proposals(mixture, image, proposals, thresholds.shortlist_ioa)
    scores = candidates.combine_scores(_get_part_gain(mixture))
    if extractor and mixture.refinement:
        kept = apply_nms(candidates.boxes, scores, metric="iou", threshold=thresholds.candidate_iou)
        weights = mixture.get_calibration_weights()
        return refine_candidates(
            mixture.refinement, weights, extractor, candidates[kept], thresholds
        )
    return candidates[scores > thresholds.score]


def select_detections(
    mixture: Mixture, candidates: Candidates, thresholds: Thresholds
) -> tuple[Detections, np.ndarray]:
    """Score `candidates` and apply NMS. Return the detections above `thresholds.score` by
    decreasing score, and their (n, 11) calibration features: (n, 0) without refinement."""
    boxes, scores = candidates.boxes, candidates.combine_scores(_get_part_gain(mixture))
    features = np.zeros((len(candidates), 0))
    if mixture.refinement and isinstance(candidates, RefinedCandidates):
        boxes = candidates.interpolate_boxes(mixture.refinement.step_fraction)
        features, weights = candidates.calibration_features, mixture.get_calibration_weights()
        scores = features @ weights
    kept = apply_nms(
        boxes, scores, metric=thresholds.nms_metric, threshold=thresholds.nms_threshold
    )
    boxes, scores, features = boxes[kept], scores[kept], features[kept]
    if features.size:
        add_nesting_penalties(boxes, features, weights)
        scores = scipy.special.expit(features @ weights)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > thresholds.score)]
    labels, parts = [mixture.label] * len(order), candidates.parts[kept[order]].tolist()
    return Detections(boxes[order], scores[order], labels, parts), features[order]


def _get_part_gain(mixture: Mixture) -> float:
    return mixture.part_rescorer.gain if mixture.part_rescorer else 0
