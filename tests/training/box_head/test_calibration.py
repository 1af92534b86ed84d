"""Calibration on synthetic candidates whose chance of being right is known."""

import numpy as np
import pytest
from scipy.special import expit

from mixdet.box_head.model import Classifier
from mixdet.box_head.proposals import BoxProposals
from mixdet.box_head.scoring import (
    FEATURE_NAMES,
    BoxCandidates,
    score_proposals,
    suppress_candidates,
)
from mixdet.modeling.mixture import Mixture
from mixdet.training.box_head.calibration import calibrate_classes


def test_calibrate_classes_gives_chance_of_true_positive(make_record):
    rng, views, candidates = np.random.default_rng(0), [], []
    boxes = np.array([[x, y, x + 8, y + 8] for x in range(0, 100, 10) for y in range(0, 100, 20)])
    for index in range(60):
        features = np.zeros((len(boxes), len(FEATURE_NAMES) - 2))
        features[:, 0], features[:, FEATURE_NAMES.index("bias")] = rng.normal(size=len(boxes)), 1
        is_true = rng.random(len(boxes)) < expit(2 * features[:, 0])
        views.append(make_record(str(index), boxes[is_true] + np.array([0, 0, 2, 0])))
        zeros = np.zeros(len(boxes), int)
        candidates.append(BoxCandidates(zeros, zeros, boxes / 16, 0 * boxes, features))
    _, table = calibrate_classes(views, ["cat"], candidates)
    expected = np.concatenate([np.sort(expit(2 * c.features[:, 0]))[::-1] for c in candidates])
    assert np.abs(table.scores - expected).max() < 0.06


def test_calibrate_classes_without_val_gives_finite_weights():
    weights, table = calibrate_classes([], ["cat", "dog"], [])
    assert (weights.shape, len(table)) == ((2, len(FEATURE_NAMES)), 0)
    assert (weights[:, 0] > 0).all()


def test_score_proposals_best_component_rival_and_novelty():
    def create_mixture(*filters):
        arrays = {"box_weights": np.ones((5, 4)), "prototype": np.array([1, 0, -0.5])}
        return Mixture(
            "", tuple(np.float32(filters)), np.zeros(len(filters)), False, -1, 0, **arrays
        )

    mixtures = [create_mixture([1, 0], [0, 1]), create_mixture([2, -1])]
    classifier = Classifier.from_mixtures(mixtures, np.float32([[0, 0, 0.5]]))
    proposals = BoxProposals(np.array([[0.0, 0, 1, 1]] * 2), np.zeros(2), np.zeros(2))
    candidates = score_proposals(classifier, proposals, np.eye(2), np.eye(2))
    # The second class's score of the second box does not exceed its minimum.
    assert candidates.class_indices.tolist() == [0, 1, 0]
    assert candidates.components.tolist() == [0, 0, 1]
    features = dict(zip(FEATURE_NAMES, candidates.features.T.tolist(), strict=False))
    assert features["mixture"] == [1, 2, 1]
    assert features["rival"] == [-3, -2, -1.5]
    assert features["novelty"] == [0, 0, -0.5]


def test_suppress_candidates_by_class_with_nesting():
    windows = np.array([[0.0, 0, 4, 4], [0, 0, 4, 3.9], [0, 0, 4, 4], [1, 1, 3, 3]])
    classes, features = np.array([0, 0, 1, 0]), np.array([[0.0], [-1], [-2], [-3]])
    candidates = BoxCandidates(classes, 0 * classes, windows, 0 * windows, features)
    kept = suppress_candidates(candidates, np.ones((2, 3)), np.array([9, 9]), 0.5)
    assert kept.rows.tolist() == [0, 2, 3]
    assert kept.features[:, 1:] == pytest.approx(np.array([[0, 0], [0, 0], [-0.5, -0.5 / 16]]))
