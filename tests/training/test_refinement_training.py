"""Confidence calibration on synthetic outcomes of known weights, and the perceptron."""

import numpy as np
import pytest
from scipy.special import expit

from mixdet.modeling.refinement import evaluate_mlp
from mixdet.training.calibration import CALIBRATION_PRIOR
from mixdet.training.confidences import fit_confidences
from mixdet.training.refinement import fit_mlp

PRIOR_WEIGHTS, BIAS = CALIBRATION_PRIOR.mean, -3


def create_row(score, part_score, iou, bias):
    """Return weights or features in which all other entries are 0."""
    values = np.zeros(len(PRIOR_WEIGHTS))
    values[[0, 1, 2, BIAS]] = score, part_score, iou, bias
    return values


TRUE_WEIGHTS = create_row(6, 0, 2, -3)


def draw_samples(count, weights=TRUE_WEIGHTS, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.random((count, len(PRIOR_WEIGHTS)))
    features[:, BIAS] = 1
    return features, rng.random(count) < expit(features @ weights)


def fit_classes(*classes):
    return fit_confidences(
        *zip(*classes, strict=True), [np.ones(len(t)) for _, t in classes], CALIBRATION_PRIOR
    )


def test_fit_confidences_is_calibrated_per_class():
    truths = TRUE_WEIGHTS, create_row(3, 2, 5, -6)
    estimates = fit_classes(*(draw_samples(3000, truth) for truth in truths))
    for truth, weights in zip(truths, estimates, strict=True):
        features, targets = draw_samples(20_000, truth, seed=1)
        for level in (0.2, 0.5, 0.8):
            band = np.abs(expit(features @ weights) - level) < 0.05
            assert targets[band].mean() == pytest.approx(level, abs=0.05)


def test_fit_confidences_empty_class_follows_others():
    populated, empty = fit_classes(draw_samples(3000), draw_samples(0))
    assert np.linalg.norm(empty - populated) < np.linalg.norm(PRIOR_WEIGHTS - populated) / 3
    np.testing.assert_allclose(fit_classes(draw_samples(0)), [PRIOR_WEIGHTS])


def test_fit_confidences_few_true_positives_stay_uncertain():
    features = np.tile(create_row(1, 0, 0.9, 1), (5, 1))
    (weights,) = fit_classes((features, np.ones(5, bool)))
    assert expit(create_row(0, 0, 0.2, 1) @ weights) < 0.5 < expit(features[0] @ weights) < 0.9999


def test_fit_confidences_is_monotonic():
    (weights,) = fit_classes(draw_samples(500, -TRUE_WEIGHTS))
    assert weights[0] > 0
    assert np.delete(weights, BIAS).min() >= 0


def test_fit_mlp_learns_nonlinear_function_at_any_scale():
    rng = np.random.default_rng(0)
    unscaled = rng.uniform(-1, 1, (3000, 3))
    # As in a profile, truth input has many redundant neighbours.
    inputs = (unscaled * [100, 1, 0] + [500, 0, 7]).astype(np.float32).repeat(30, axis=1)
    targets = np.abs(unscaled[:, 0]) - unscaled[:, 1] ** 2
    layers = fit_mlp(inputs[:2500], targets[:2500], (32, 16), 600, 0.02, rng)
    # A linear model has an error of at least 0.3.
    assert np.abs(evaluate_mlp(layers, inputs[2500:]) - targets[2500:]).mean() < 0.12


def test_fit_mlp_predicts_mode_not_mean():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(2000, 2)).astype(np.float32), 0.4 * (rng.random(2000) < 0.7)
    outputs = evaluate_mlp(fit_mlp(inputs, targets, (8,), 500, 0.02, rng), inputs)
    assert np.median(outputs) == pytest.approx(0.4, abs=0.03)
