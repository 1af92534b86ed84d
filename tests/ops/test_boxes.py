import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.ops import boxes

SIZE = 24
spans = st.lists(st.integers(0, SIZE), min_size=2, max_size=2).map(sorted)
box_arrays = st.lists(st.tuples(spans, spans), max_size=5).map(
    lambda pairs: np.array([[x[0], y[0], x[1], y[1]] for x, y in pairs], int).reshape(-1, 4)
)


def rasterize_box(box):
    mask = np.zeros((SIZE, SIZE), dtype=bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


@given(box_arrays, box_arrays)
def test_compute_iou_matches_pixel_masks(a, b):
    intersections, ious = boxes.compute_intersections(a, b), boxes.compute_iou(a, b)
    assert intersections.shape == ious.shape == (len(a), len(b))
    for i, j in np.ndindex(intersections.shape):
        first, second = rasterize_box(a[i]), rasterize_box(b[j])
        assert intersections[i, j] == (first & second).sum()
        assert ious[i, j] == pytest.approx(intersections[i, j] / max((first | second).sum(), 1))


@given(box_arrays)
def test_flip_boxes_matches_flipped_masks(a):
    mirrored = boxes.flip_boxes(a, SIZE)
    for box, other in zip(a, mirrored, strict=True):
        np.testing.assert_array_equal(rasterize_box(other), rasterize_box(box)[:, ::-1])
    np.testing.assert_array_equal(boxes.flip_boxes(mirrored, SIZE), a)


@given(box_arrays)
def test_clip_boxes_keeps_intersection_with_image(a):
    shifted, image = a - 5, np.array([[0, 0, 12, 8]])
    clipped = boxes.clip_boxes(shifted, 12, 8)
    np.testing.assert_array_equal(
        boxes.compute_areas(clipped), boxes.compute_intersections(shifted, image)[:, 0]
    )
    assert ((clipped >= 0) & (clipped <= [12, 8, 12, 8])).all()


@given(box_arrays)
def test_to_voc_is_inclusive(a):
    voc = boxes.to_voc(a)
    np.testing.assert_array_equal(boxes.compute_sizes(voc) + 1, boxes.compute_sizes(a))
    np.testing.assert_array_equal(boxes.from_voc(voc), a)


def test_from_voc_maps_pixel_one_to_zero():
    assert boxes.from_voc(np.array([[1, 1, 1, 1]])).tolist() == [[0, 0, 1, 1]]


def test_compute_areas_is_zero_for_inverted_boxes():
    assert boxes.compute_areas(np.array([[5, 5, 0, 0], [5, 0, 0, 5]])).tolist() == [0, 0]


def make_random_boxes(rng, count, max_side):
    corners = rng.integers(0, 400, (count, 2))
    return np.hstack([corners, corners + (max_side ** rng.random((count, 2))).astype(int) - 1])


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (20, 7), (3000, 200), (150, 900), (40000, 1)])
def test_find_overlaps_matches_dense_matrix(n, m):
    rng = np.random.default_rng(n)
    a, b = make_random_boxes(rng, n, 300), make_random_boxes(rng, m, 60)
    expected = boxes.compute_intersections(a, b)
    i, j, intersections, ious, ioas = boxes.find_overlaps(a, b)
    np.testing.assert_array_equal((i, j), np.nonzero(expected))
    np.testing.assert_array_equal(intersections, expected[i, j])
    np.testing.assert_allclose(ious, boxes.compute_iou(a, b)[i, j])
    np.testing.assert_allclose(ioas, expected[i, j] / boxes.compute_areas(a)[i])

    padded_ious = np.hstack([np.zeros((n, 1)), boxes.compute_iou(a, b)])
    best_ious, best_indices = boxes.find_best_overlaps(a, b)
    np.testing.assert_allclose(best_ious, padded_ious.max(axis=1))
    np.testing.assert_array_equal(best_indices, padded_ious.argmax(axis=1) - 1)


def test_find_best_overlaps_is_subquadratic(monkeypatch):
    corners = 10.0 * np.indices((150, 150)).reshape(2, -1).T
    cells = np.hstack([corners, corners + 8])
    pair_counts, intersection = [], boxes.compute_intersections

    def count_pairs(a, b):
        pair_counts.append(len(a) * len(b))
        return intersection(a, b)

    monkeypatch.setattr(boxes, "compute_intersections", count_pairs)
    assert boxes.find_best_overlaps(cells + 1, cells)[1].tolist() == list(range(len(cells)))
    assert sum(pair_counts) < len(cells) ** 2 / 100
