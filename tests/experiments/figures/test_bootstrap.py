from dataclasses import replace

import numpy as np
import pytest

from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.figures.bootstrap import (
    Estimate,
    average_estimates,
    average_over_seeds,
    draw_resamples,
    estimate_ap,
)

BOXES = np.array([[0, 0, 20, 20], [40, 0, 60, 20], [0, 50, 20, 70]])


def compute_curve(records, scores):
    """Return the curve for a detection at each of BOXES in every record."""
    names = np.repeat([record.name for record in records], len(BOXES))
    boxes = np.tile(BOXES, (len(records), 1))
    table = DetectionTable.from_columns(names, ["cat"] * len(names), scores.ravel(), boxes)
    return precision_recall(records, table, "cat")


@pytest.mark.parametrize("seed", range(4))
def test_estimate_ap_matches_explicit_resamples(make_record, seed):
    rng = np.random.default_rng(seed)
    records = [
        make_record(str(i), BOXES[:count], difficult=list(rng.random(count) < 0.3))
        for i, count in enumerate(rng.integers(4, size=6))
    ]
    scores = rng.random((len(records), len(BOXES)))
    draws = draw_resamples(len(records), rng, 20)
    expected = []
    for counts in draws.T:
        drawn = np.repeat(np.arange(len(records)), counts.astype(int))
        copies = [replace(records[i], name=str(n)) for n, i in enumerate(drawn)]
        expected.append(compute_curve(copies, scores[drawn]).ap_11_point)
    actual = estimate_ap(compute_curve(records, scores), draws).resampled
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_estimate_ap_without_detections_is_zero(make_record):
    empty_table = DetectionTable.from_columns([], [], [], [])
    curve = precision_recall([make_record("a", BOXES)], empty_table, "cat")
    assert estimate_ap(curve, draw_resamples(1, np.random.default_rng(0))).interval == (0, 0)


def test_estimate_difference_cancels_shared_noise():
    noise = np.random.default_rng(0).normal(size=100)
    assert (Estimate(0.5, noise + 0.5) - Estimate(0.2, noise + 0.2)).interval == pytest.approx(
        (0.3, 0.3)
    )


def test_average_over_seeds_adds_standard_error():
    rng, aps = np.random.default_rng(0), [0.2, 0.3, 0.7]
    pooled = average_over_seeds([Estimate(ap, np.full(20_000, ap)) for ap in aps], rng)
    assert pooled.value == pytest.approx(0.4)
    assert pooled.resampled.std() == pytest.approx(np.std(aps, ddof=1) / np.sqrt(3), rel=0.02)
    single = Estimate(0.5, rng.random(50))
    np.testing.assert_array_equal(average_over_seeds([single], rng).resampled, single.resampled)


def test_average_estimates_ignores_missing_class():
    mean = average_estimates(
        [Estimate(0.2, np.array([0.2, np.nan])), Estimate(0.4, np.array([0.4, 0.6]))]
    )
    assert [mean.value, *mean.resampled] == pytest.approx([0.3, 0.3, 0.6])
