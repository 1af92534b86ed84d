import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.modeling.proposals import Proposals
from mixdet.ops import boxes as geometry
from mixdet.ops.nms import apply_nms, vote_boxes

BOX = [0.0, 0, 100, 100]


def vote_on_first_box(boxes, strengths, filters):
    (total,), (box,) = vote_boxes(*map(np.array, (boxes, strengths, filters, [0])))
    return total, box.tolist()


def test_vote_boxes_counts_each_filter_once():
    assert vote_on_first_box([BOX] * 3, [1.0, 2, 4], [0, 0, 5]) == (6, BOX)


@pytest.mark.parametrize(("width", "factor"), [(20, 0), (30, 0), (55, 0.5), (80, 1), (90, 1)])
def test_vote_boxes_weights_by_iou(width, factor):
    total, box = vote_on_first_box([BOX, [0, 0, width, 100]], [1.0, 1], [0, 1])
    assert total == pytest.approx(1 + factor)
    assert box == pytest.approx([0, 0, (100 + factor * width) / (1 + factor), 100])


def test_vote_boxes_keeps_empty_box():
    assert vote_on_first_box([[5.0, 5, 5, 9], BOX], [1.0, 1], [0, 1]) == (0, [5, 5, 5, 9])


def test_vote_boxes_without_windows():
    totals, boxes = vote_boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), np.zeros(0, int))
    assert (totals.shape, boxes.shape) == ((0,), (0, 4))


def test_vote_boxes_matches_brute_force():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 150, (400, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 120, (400, 2))])
    strengths, filters = rng.uniform(0, 1, 400), rng.integers(6, size=400)
    votes = np.clip((geometry.compute_iou(boxes, boxes) - 0.3) / 0.5, 0, 1) * strengths
    expected = sum(votes[:, filters == index].max(axis=1) for index in range(6))
    np.testing.assert_allclose(vote_boxes(boxes, strengths, filters, np.arange(400))[0], expected)


def test_apply_nms_ioa_is_asymmetric():
    boxes, groups = np.array([[0.0, 0, 10, 10], [2, 2, 5, 5]]), np.zeros(2, int)
    assert apply_nms(boxes, np.array([2.0, 1]), groups).tolist() == [0]
    assert apply_nms(boxes, np.array([1.0, 2]), groups).tolist() == [1, 0]


@given(st.integers(0, 40), st.integers(0, 1000))
def test_apply_nms_ioa_matches_brute_force(count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 20, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, 20, (count, 2))])
    scores, groups = rng.normal(size=count), rng.integers(2, size=count)
    kept = apply_nms(boxes, scores, groups)
    assert (np.diff(scores[kept]) <= 0).all()
    covered = geometry.compute_intersections(boxes[kept], boxes) > 0.5 * geometry.compute_areas(
        boxes
    )
    outranked = (scores[kept, None] > scores) & (groups[kept, None] == groups)
    assert sorted(kept) == np.flatnonzero(~(covered & outranked).any(axis=0)).tolist()


@given(st.integers(0, 40), st.integers(0, 1000))
def test_apply_nms_iou_matches_brute_force(count, seed):
    rng = np.random.default_rng(seed)
    boxes, scores = rng.uniform(0, 8, (count, 4)) + np.array([0, 0, 20, 20]), rng.normal(size=count)
    kept = apply_nms(boxes, scores, metric="iou", threshold=0.7)
    is_duplicate = (geometry.compute_iou(boxes[kept], boxes) > 0.7) & (scores[kept, None] > scores)
    assert sorted(kept) == np.flatnonzero(~is_duplicate.any(axis=0)).tolist()


def test_select_shortlist_keeps_four_per_cluster():
    boxes = np.array([[x, 0, x + 20, 20.0] for x in (0, 1, 2, 50, 3, 4, 51, 5)])
    proposals = Proposals(boxes, np.zeros(8, int), np.zeros(8, bool), -np.arange(8.0), boxes)
    assert proposals.select_shortlist().boxes[:, 0].tolist() == [0, 1, 2, 50, 3, 51]
