import math

import numpy as np
import pytest

from mixdet.detections import Detections
from mixdet.evaluate.table import DetectionTable
from mixdet.modeling.postprocessing import (
    NMSOptions,
    apply_agnostic_nms,
    are_classes_exclusive,
    postprocess_detections,
)

DEFAULTS = {"cat": 0.6, "dog": 0.3}
FULL_LIST = dict.fromkeys(DEFAULTS, -math.inf)
BOX, SHIFTED, DISTANT, NESTED = [0, 0, 40, 40], [4, 0, 44, 40], [50, 50, 90, 90], [5, 5, 15, 15]
# The cat has the higher score, but only the dog exceeds its class's default threshold.
RIVALS = Detections(np.array([BOX, SHIFTED], float), np.array([0.5, 0.4]), ["cat", "dog"])


def create_random_detections(seed):
    rng = np.random.default_rng(seed)
    corners, scores = rng.uniform(0, 60, (80, 2)), np.sort(rng.random(80))[::-1]
    labels = rng.choice(list(DEFAULTS), 80).tolist()
    return Detections(np.hstack([corners, corners + 40]), scores, labels)


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [(DEFAULTS, ["dog"]), (FULL_LIST, ["dog"]), ({"cat": 0.1, "dog": 0.1}, ["cat"])],
)
def test_postprocess_detections_unreported_box_suppresses_none(thresholds, expected):
    options = NMSOptions(agnostic_nms=True)
    assert postprocess_detections(RIVALS, thresholds, DEFAULTS, options).labels == expected


@pytest.mark.parametrize("is_soft", [False, True])
def test_postprocess_detections_full_list_contains_default_result(is_soft):
    detections, options = create_random_detections(0), NMSOptions(None, True, None, is_soft)
    expected = postprocess_detections(detections, DEFAULTS, DEFAULTS, options)
    ranked = postprocess_detections(detections, FULL_LIST, DEFAULTS, options)
    actual = ranked[ranked.scores > [DEFAULTS[label] for label in ranked.labels]]
    assert actual.records() == expected.records() != []
    assert (len(ranked) == len(detections)) == is_soft
    assert (np.diff(ranked.scores) <= 0).all()


def test_postprocess_detections_soft_nms_decays_only_in_full_list():
    options = NMSOptions(agnostic_nms=True, is_soft=True)
    ranked = postprocess_detections(RIVALS, FULL_LIST, DEFAULTS, options)
    assert (ranked.labels, ranked.scores.tolist()) == (["dog", "cat"], [0.4, 0.0005])
    assert postprocess_detections(RIVALS, {"cat": 0, "dog": 0}, DEFAULTS, options).labels == ["cat"]


def test_postprocess_detections_max_detections_applies_after_nms():
    boxes = np.array([BOX, SHIFTED, DISTANT, NESTED], float)
    detections = Detections(boxes, np.array([0.95, 0.9, 0.8, 0.7]), ["cat", "dog", "dog", "cat"])
    actual = postprocess_detections(detections, DEFAULTS, DEFAULTS, NMSOptions(None, True, 2))
    assert actual.boxes.tolist() == [BOX, DISTANT]


def test_apply_agnostic_nms_equals_inference_per_image():
    images = [(f"{seed}.jpg", create_random_detections(seed)) for seed in range(3)]
    options = NMSOptions(agnostic_nms=True, is_soft=True)
    expected = DetectionTable.from_detections(
        (name, postprocess_detections(detections, FULL_LIST, DEFAULTS, options))
        for name, detections in images
    )
    actual = apply_agnostic_nms(DetectionTable.from_detections(images), DEFAULTS)
    assert sorted(actual.scores) == sorted(expected.scores)
    assert len(apply_agnostic_nms(actual[:0], DEFAULTS)) == 0


@pytest.mark.parametrize(
    ("other_box", "count", "total", "expected"),
    [
        pytest.param(NESTED, 20, 20, True, id="nested"),
        pytest.param([25, 0, 65, 40], 20, 20, True, id="touching"),
        pytest.param(BOX, 1, 20, True, id="one label error"),
        pytest.param(BOX, 3, 300, True, id="one percent"),
        pytest.param(BOX, 2, 20, False, id="two labels per object"),
        pytest.param([0, 15, 40, 55], 4, 20, False, id="rider"),
    ],
)
def test_are_classes_exclusive_by_overlap(make_record, other_box, count, total, expected):
    other_boxes = [other_box] * count + [DISTANT] * (total - count)
    records = [make_record("a", [BOX, box], labels=["cat", "dog"]) for box in other_boxes]
    assert are_classes_exclusive(records, ["cat", "dog"]) is expected


def test_are_classes_exclusive_protects_rare_class(make_record):
    records = [make_record("a", [BOX, BOX], labels=["cat", "dog"])] * 3
    assert not are_classes_exclusive([*records, *[make_record("b", [BOX])] * 700], ["cat", "dog"])


def test_are_classes_exclusive_ignores_crowds_and_other_classes(make_record):
    labels, crowd = ["cat", "cat", "dog", "bird"], [False, False, True, False]
    records = [make_record("a", [BOX] * 4, labels=labels, crowd=crowd), make_record("b")] * 5
    assert are_classes_exclusive(records, ["cat", "dog"])
    assert not are_classes_exclusive(records, ["cat"])
