"""Box refinement: edge regression, IoU prediction, and the features that give a confidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from mixdet.modeling.mixture import MLPLayers, Refinement, Thresholds
from mixdet.modeling.part_rescoring import Candidates
from mixdet.modeling.refinement_features import PENALTY_COUNT, EdgeFeatureExtractor
from mixdet.ops import boxes as geometry

_INWARD_SIGNS = np.array([1, 1, -1, -1])
_MAX_OFFSET = 0.4
# The fraction of a box's token penalties that is expected to remain after refinement.
_PERSISTENT_PENALTY_FRACTION = 0.7


@dataclass(frozen=True, eq=False)
class RefinedCandidates(Candidates):
    """Candidates with the output of the box refiner. `boxes` are those before refinement."""

    initial_penalties: np.ndarray
    """(n, PENALTY_COUNT) the token penalties of `boxes`."""
    refined_boxes: np.ndarray
    calibration_features: np.ndarray

    def interpolate_boxes(self, step_fraction: float) -> np.ndarray:
        """Return the (n, 4) boxes `step_fraction` of the way from `boxes` to `refined_boxes`."""
        return self.boxes + step_fraction * (self.refined_boxes - self.boxes)


def refine_candidates(
    refinement: Refinement,
    weights: np.ndarray,
    extractor: EdgeFeatureExtractor,
    candidates: Candidates,
    thresholds: Thresholds,
) -> RefinedCandidates:
    """Return the `candidates` that can pass `thresholds` under the calibration `weights`, refined.

    Refinement is expensive, so the others are pruned first.
    """
    head, no_penalties = refinement.head_weights, np.zeros((len(candidates), PENALTY_COUNT))
    candidates = candidates[bound_confidences(candidates, no_penalties, weights) > thresholds.score]
    penalties = extractor.compute_token_penalties(candidates.boxes, head)
    mask = bound_confidences(candidates, penalties, weights) > thresholds.plausible_confidence
    candidates, boxes, ious = candidates[mask], candidates.boxes[mask], np.zeros(0)
    if len(boxes):
        boxes, edge_features = regress_boxes(
            refinement.refiner.box_regressor, head, extractor, boxes
        )
        ious = evaluate_mlp(refinement.refiner.iou_predictor, edge_features).clip(0, 1)
    relative_areas = np.maximum(geometry.compute_areas(boxes), 1) / refinement.small_object_size**2
    size_penalties = np.log(relative_areas).clip(max=0) / 2
    token_penalties = extractor.compute_token_penalties(boxes, head)
    features = compute_calibration_features(candidates, ious, size_penalties, token_penalties)
    return RefinedCandidates(*[*vars(candidates).values(), penalties[mask], boxes, features])


def compute_calibration_features(
    candidates: Candidates, ious: np.ndarray, size_penalties: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Return (n, 11): the mixture and part scores, the predicted `ious`, `size_penalties`, the four
    token `penalties`, a constant 1, and two zeros that `add_nesting_penalties` fills."""
    scores = candidates.mixture_scores, candidates.part_scores
    constants = np.tile([1, 0, 0], (len(candidates), 1))
    return np.column_stack([*scores, ious, size_penalties, penalties, constants])


def bound_confidences(
    candidates: Candidates, penalties: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the (n,) best confidences after refinement, given the token `penalties` before it."""
    ones, remaining = np.ones(len(candidates)), _PERSISTENT_PENALTY_FRACTION * penalties
    features = compute_calibration_features(candidates, ones, 0 * ones, remaining)
    return scipy.special.expit(features @ weights)


def regress_boxes(
    regressor: MLPLayers, head: np.ndarray, extractor: EdgeFeatureExtractor, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `boxes` after two steps of `regressor`, and the IoU predictor's (n, k) inputs."""
    for _ in range(2):
        profiles = extractor.extract_profiles(boxes, head)
        offsets = evaluate_mlp(regressor, profiles.reshape(4 * len(boxes), -1)).reshape(-1, 4)
        boxes = boxes + offsets.clip(-_MAX_OFFSET, _MAX_OFFSET) * compute_offset_units(boxes)
        boxes = geometry.clip_boxes(boxes, *extractor.image_size)
    # The IoU predictor is invariant to a horizontal flip, and needs fewer samples per edge.
    pooled = profiles.reshape(len(boxes), 4, -1, 4).mean(axis=3)
    sides = np.sort(pooled[:, ::2], axis=1).reshape(len(boxes), -1)
    return boxes, np.hstack([sides, pooled[:, 1], pooled[:, 3], 10 * np.abs(offsets)])


def compute_offset_units(boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) change of each coordinate for an inward offset of 1: a width or height."""
    return _INWARD_SIGNS * np.tile(np.maximum(geometry.compute_sizes(boxes), 1), 2)


def evaluate_mlp(layers: MLPLayers, inputs: np.ndarray) -> np.ndarray:
    """Return the (n,) outputs for (n, features) `inputs`."""
    return compute_activations(layers, inputs)[-1][:, 0]


def compute_activations(layers: Sequence[np.ndarray], inputs: np.ndarray) -> list[np.ndarray]:
    """Return `inputs` and the output of each of `layers`. All but the last have a ReLU."""
    activations = [inputs]
    for layer in layers:
        output = activations[-1] @ layer[:-1] + layer[-1]
        activations.append(output if layer is layers[-1] else np.maximum(output, 0))
    return activations
