import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mixdet.features.hog import HOG
from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.filter_bank import ScoredWindows
from mixdet.modeling.templates import TemplateBank
from mixdet.modeling.windows import (
    compute_anchor_offsets,
    compute_window_boxes,
    find_best_windows,
    flip_anchor_offsets,
)
from mixdet.ops import boxes

SHAPES = np.array([(4, 7), (6, 6), (9, 3)])


@pytest.fixture(scope="module")
def pyramid(noise):
    return build_pyramid(noise(160, 200), FeatureSettings())


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.03, (*shape, 32)) for shape in SHAPES]


def test_compute_window_boxes_covers_cells(pyramid):
    centre = pyramid.level_offsets[0] + 5 * 25 + 10
    actual = compute_window_boxes(pyramid, np.array([centre]), compute_anchor_offsets(SHAPES[:1]))
    assert actual.tolist() == [[56, 24, 112, 56]]


def test_flip_anchor_offsets_swaps_insets():
    anchors = compute_anchor_offsets(SHAPES)
    np.testing.assert_array_equal(flip_anchor_offsets(anchors, SHAPES), anchors)
    inset = flip_anchor_offsets(anchors + np.array([0.5, 0.25, -1, 0]), SHAPES)
    np.testing.assert_array_equal(inset, anchors + np.array([1, 0.25, -0.5, 0]))


def test_extract_features_reproduces_scanner_scores(pyramid, weights):
    templates = TemplateBank(weights, np.zeros(3), HOG, mirrored=True)
    windows = templates.bank.find_windows(pyramid, -np.inf)
    windows = windows[np.arange(0, len(windows), 37)]
    flat = np.array([np.pad(w.ravel(), (0, 36 * 32 - w.size)) for w in weights])
    features = templates.extract_features(pyramid, windows, 36 * 32) / 255
    np.testing.assert_allclose(
        (features * flat[templates.get_template_indices(windows)]).sum(axis=1),
        windows.scores,
        atol=3e-4,
    )


@settings(max_examples=25)
@given(
    st.integers(0, 90),
    st.integers(0, 50),
    st.integers(10, 110),
    st.integers(10, 110),
    st.sampled_from([0.5, 0.7]),
)
def test_find_best_windows_matches_brute_force(pyramid, weights, x, y, width, height, min_iou):
    templates = TemplateBank(weights, np.zeros(3), HOG, mirrored=True)
    box = np.array([x + 0.13, y + 0.29, x + width, y + height])
    scores = templates.bank.compute_scores(pyramid)
    best_scores, _ = find_best_windows(pyramid, scores, templates.anchor_offsets, box, min_iou)
    cells = np.arange(1, len(pyramid.cells))
    for i in range(6):
        windows = ScoredWindows(cells, np.full(len(cells), i), scores[0, 1:, i])
        valid = (
            boxes.compute_iou(templates.compute_boxes(pyramid, windows), box[None])[:, 0] >= min_iou
        )
        assert best_scores[i] == windows.scores[valid].max(initial=-np.inf)
