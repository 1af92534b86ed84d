"""How far refined edges move, and which boxes lose confidence."""

import numpy as np
import pytest

from mixdet.features.channels import EncodedImage
from mixdet.features.projection import compute_extents, compute_token_centres
from mixdet.modeling.format4 import DensePredictions
from mixdet.modeling.inference import select_detections
from mixdet.modeling.mixture import Mixture, Refinement, Thresholds
from mixdet.modeling.part_rescoring import Candidates
from mixdet.modeling.refinement import RefinedCandidates, compute_calibration_features
from mixdet.ops.resampling import compute_coverage
from mixdet.training.calibration import CALIBRATION_PRIOR, select_step_fraction

TIGHT, LOOSE, SMALL = [20, 20, 60, 60], [16, 16, 64, 64], [24, 24, 56, 56]


def create_candidates(boxes, scores, refined_boxes, penalties=0):
    candidates = Candidates.from_boxes(np.array(boxes, float), np.array(scores, float))
    ones, penalties = np.ones(len(scores)), np.broadcast_to(penalties, (len(scores), 4))
    features = compute_calibration_features(candidates, ones, 0 * ones, penalties)
    return RefinedCandidates(
        *vars(candidates).values(), penalties, np.array(refined_boxes), features
    )


def select_boxes(boxes, scores, penalties=0):
    refinement = Refinement(None, None, 20, 0, 1, CALIBRATION_PRIOR.mean[None])
    mixture = Mixture("cat", (), np.zeros(0), False, 0, 0.5, refinement=refinement)
    candidates = create_candidates(boxes, scores, boxes, penalties)
    return select_detections(mixture, candidates, Thresholds.from_mixture(mixture))[0].boxes


@pytest.mark.parametrize(
    ("objects", "proposed", "refined", "fraction"),
    [
        pytest.param([TIGHT], LOOSE, TIGHT, 1, id="moving helps"),
        pytest.param([TIGHT], LOOSE, SMALL, 0.5, id="it overshoots"),
        pytest.param([TIGHT], TIGHT, LOOSE, 0, id="it hurts"),
        pytest.param([], LOOSE, TIGHT, 0, id="val cannot tell"),
    ],
)
def test_select_step_fraction_maximises_val_iou(make_record, objects, proposed, refined, fraction):
    candidates = {make_record("a", objects): create_candidates([proposed], [1], [refined])}
    assert select_step_fraction("cat", candidates) == fraction


def test_select_detections_drops_duplicate_and_penalises_nested():
    boxes = np.array([TIGHT, [21, 20, 61, 60], [25, 25, 45, 45], [75, 75, 95, 95]], float)
    np.testing.assert_array_equal(select_boxes(boxes, [2, 1.5, 1, 0.9]), boxes[[0, 3, 2]])


@pytest.fixture
def predictions():
    """The predictions of an ideal backbone for one object, in TIGHT."""
    grid, box = (10, 10), np.array([TIGHT]) / 10
    inside = compute_coverage(box, grid).T
    extents = compute_extents(box.repeat(100, axis=0), compute_token_centres(grid))
    tokens = np.hstack([*[inside] * 6, extents, inside, -inside]).reshape(*grid, -1)
    return DensePredictions(EncodedImage(np.zeros((100, 100, 3), np.uint8), tokens), np.eye(15, 14))


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        pytest.param(TIGHT, [], id="the object"),
        pytest.param([30, 30, 50, 50], ["iou", "too small"], id="a part of it"),
        pytest.param([10, 10, 70, 70], ["iou", "too large"], id="loose"),
        pytest.param([60, 60, 100, 100], ["objectness", "iou"], id="elsewhere"),
        pytest.param([100] * 4, ["objectness", "iou", "too small"], id="empty"),
    ],
)
def test_compute_token_penalties_names_the_error(predictions, box, expected):
    boxes = np.array([box, TIGHT], float)
    penalties = predictions.compute_token_penalties(boxes)
    names = np.array(["objectness", "iou", "too large", "too small"])
    assert names[penalties[0] < -0.01].tolist() == expected
    assert select_boxes(boxes, [1.05, 1], penalties)[0].tolist() == TIGHT


def test_compute_token_ious_matches_object_iou(predictions):
    ious = predictions.compute_token_ious(np.array([TIGHT, [20, 20, 60, 40]], float)).reshape(
        2, 10, 10
    )
    np.testing.assert_allclose(ious[:, 3, 4], [1, 0.5], atol=1e-5)
