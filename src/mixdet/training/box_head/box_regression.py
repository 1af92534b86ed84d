"""Each class's linear box regression, which adds what the class-agnostic refiner cannot know."""

from collections.abc import Sequence

import numpy as np

from mixdet.box_head.descriptors import DESCRIPTOR_LENGTH
from mixdet.box_head.scoring import append_box_sizes
from mixdet.ops import boxes as geometry
from mixdet.training.box_head.examples import BoxExamples

_MIN_IOU, _MAX_SAMPLE_COUNT = 0.4, 1500
_RIDGE_PENALTY = 50
_SIZE_SCALE, _BIAS_SCALE = 8, 2
"""Larger inputs are penalised less. A rigid class is told most by its usual size."""


def fit_box_weights(
    examples: Sequence[BoxExamples], label: str, rng: np.random.Generator
) -> np.ndarray:
    """Return the `Mixture.box_weights` of `label`: a ridge regression from the proposals that
    overlap its objects to the offsets of their edges."""
    inputs, targets, count = (
        [np.zeros((0, DESCRIPTOR_LENGTH + 3), np.float32)],
        [np.zeros((0, 4))],
        0,
    )
    for item in (examples[i] for i in rng.permutation(len(examples))):
        if count < _MAX_SAMPLE_COUNT and len(objects := item.view.get_positives(label)):
            ious, matches = geometry.find_best_overlaps(item.boxes[: item.proposal_count], objects)
            rows = np.flatnonzero(ious > _MIN_IOU)[:_MAX_SAMPLE_COUNT]
            boxes, count = item.boxes[rows], count + len(rows)
            inputs.append(
                append_box_sizes(item.dequantise_proposed()[rows], item.proposals.boxes[rows])
            )
            targets.append(
                (objects[matches[rows]] - boxes) / np.tile(geometry.compute_sizes(boxes), 2)
            )
    x = np.vstack(inputs)
    mean = x.sum(axis=0) / max(count, 1)
    mean[-1] = 0
    scales = np.array([*[1] * DESCRIPTOR_LENGTH, _SIZE_SCALE, _SIZE_SCALE, _BIAS_SCALE], np.float32)
    scaled = (x - mean) * scales
    duals = np.linalg.solve(scaled @ scaled.T + _RIDGE_PENALTY * np.eye(count), np.vstack(targets))
    weights = scales[:, None] * (scaled.T @ duals.astype(np.float32))
    weights[-1] -= mean @ weights
    return weights
