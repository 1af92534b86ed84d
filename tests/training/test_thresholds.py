import numpy as np
import pytest

from mixdet.evaluate.table import DetectionTable
from mixdet.training.thresholds import compute_val_metrics, select_thresholds

BOX = [10, 10, 50, 50]


@pytest.fixture
def create_val(make_record):
    def create_records_and_table(object_scores, negative_scores):
        positives = [make_record(f"positive {i}", [BOX]) for i in range(len(object_scores))]
        negatives = [make_record(f"negative {i}") for i in range(len(negative_scores))]
        val = positives + negatives
        table = DetectionTable.from_columns(
            [record.name for record in val],
            ["cat"] * len(val),
            object_scores + negative_scores,
            [BOX] * len(val),
        )
        return val, negatives, table

    return create_records_and_table


@pytest.mark.parametrize(
    ("weak_object_count", "negative_scores", "expected"),
    [
        (0, [0.1, 0.3], 0.5),
        (0, [0.1, 0.645], 0.65),
        (1, [0.1, 0.645], 0.65),
        (3, [0.525, 0.645], 0.53),
        (1, [0.1, 0.99], 0.5),
    ],
)
def test_select_thresholds_removes_false_positives_within_recall_loss(
    create_val, weak_object_count, negative_scores, expected
):
    object_scores = [0.555] * weak_object_count + [0.95] * (100 - weak_object_count)
    val, negatives, table = create_val(object_scores, negative_scores)
    assert select_thresholds(val, [], table, ["cat"], agnostic_nms=False)[0] == {"cat": 0.5}
    thresholds, _ = select_thresholds(val, negatives, table, ["cat"], agnostic_nms=False)
    assert thresholds == {"cat": expected}


@pytest.mark.parametrize(("negative_score", "expected"), [(0.1, 0.47), (0.485, 0.5)])
def test_select_thresholds_gains_recall_without_false_positives(
    create_val, negative_score, expected
):
    val, negatives, table = create_val([0.475] + [0.95] * 99, [negative_score])
    thresholds, _ = select_thresholds(val, negatives, table, ["cat"], agnostic_nms=False)
    assert thresholds == {"cat": expected}


@pytest.mark.parametrize(("agnostic_nms", "expected"), [(False, ["cat", "dog"]), (True, ["cat"])])
def test_select_thresholds_applies_agnostic_nms(make_record, agnostic_nms, expected):
    labels = ["cat", "dog"]
    table = DetectionTable.from_columns(["a", "a"], labels, [0.9, 0.8], [BOX, BOX])
    val = [make_record("a", [BOX])]
    _, ranked = select_thresholds(val, [], table, labels, agnostic_nms=agnostic_nms)
    np.testing.assert_array_equal(ranked.labels[ranked.scores > 0.5], expected)


def test_compute_val_metrics_counts_false_positives_per_negative_image(create_val):
    val, negatives, table = create_val([0.9], [0.1, 0.2, 0.3, 0.8])
    metrics = compute_val_metrics(val, negatives, table, "cat", 0.5)
    assert metrics["false_positives_per_negative_image"] == 0.25
    assert (metrics["precision"], metrics["recall"]) == (0.5, 1)
