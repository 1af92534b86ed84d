import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core.codegen import get_host_cpu_features

from mixdet.features.pyramid import build_pyramid, create_pyramid_view
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.fft_correlation import FFT_BLOCK_SIZE, pack_levels
from mixdet.modeling.filter_bank import MAX_FILTER_SIDE, FilterBank, ScoredWindows

shape_lists = st.lists(st.tuples(*[st.integers(1, MAX_FILTER_SIDE)] * 2), min_size=1, max_size=10)


def correlate_directly(pyramid, weights):
    """Return the direct correlation, with the filter centred on each cell of each level."""
    rows, columns, _ = weights.shape
    scores = []
    for index in range(len(pyramid.level_offsets)):
        level = pyramid.get_level(index)
        padded = np.tile(pyramid.cells[0], (level.shape[0] + rows, level.shape[1] + columns, 1))
        padded[rows // 2 :, columns // 2 :][: level.shape[0], : level.shape[1]] = level
        windows = np.lib.stride_tricks.sliding_window_view(padded[:-1, :-1] / 255, weights.shape)
        scores.append(np.einsum("yxoabc,abc->yx", windows, weights).ravel())
    return np.concatenate(scores)


def make_filters(shapes, channels=32):
    rng = np.random.default_rng(0)
    filters = [rng.normal(size=(*shape, channels)) for shape in shapes]
    return [weights / np.linalg.norm(weights) for weights in filters], rng.normal(size=len(shapes))


def assert_equals_correlation(pyramid, filters, biases):
    scores = FilterBank(filters, biases).compute_scores(pyramid)
    for i, weights in enumerate(filters):
        expected = correlate_directly(pyramid, weights) + biases[i]
        np.testing.assert_allclose(scores[i // 8, 1:, i % 8], expected, rtol=0, atol=3e-4)


@settings(max_examples=15)
@given(shape_lists, st.integers(8, 130), st.integers(8, 130), st.booleans())
def test_compute_scores_matches_direct_correlation(noise, shapes, height, width, fine):
    pyramid = build_pyramid(
        noise(height, width),
        FeatureSettings(levels_per_octave=3).with_fine_hog()
        if fine
        else FeatureSettings(levels_per_octave=3),
    )
    assert_equals_correlation(pyramid, *make_filters(shapes, pyramid.cells.shape[1]))


@settings(max_examples=15)
@given(shape_lists, st.integers(8, 130), st.integers(8, 130), st.booleans(), st.booleans())
def test_score_windows_matches_direct_correlation(noise, shapes, height, width, fine, colour):
    features = FeatureSettings.from_config(levels_per_octave=3, colour=colour)
    pyramid = build_pyramid(noise(height, width), features.with_fine_hog() if fine else features)
    filters, biases = make_filters(shapes, pyramid.cells.shape[1])
    cells, last = np.arange(1, len(pyramid.cells)), len(filters) - 1
    windows = FilterBank(filters, biases).score_windows(pyramid, cells, np.full(len(cells), last))
    expected = correlate_directly(pyramid, filters[last]) + biases[last]
    np.testing.assert_allclose(windows.scores, expected, rtol=0, atol=3e-4)


def test_score_windows_does_not_overflow(noise):
    weights = np.ones((MAX_FILTER_SIDE, MAX_FILTER_SIDE, 160))
    pyramid = build_pyramid(noise(300, 300), FeatureSettings().with_fine_hog())
    pyramid.cells[:] = 255
    windows = FilterBank([weights], np.zeros(1)).score_windows(
        pyramid, np.array([700]), np.array([0])
    )
    assert windows.scores == pytest.approx([weights.size], rel=1e-3)


def test_compute_scores_across_block_boundaries(noise):
    pyramid = build_pyramid(noise(900, 1300), FeatureSettings(levels_per_octave=2))
    assert_equals_correlation(pyramid, *make_filters([(3, 2), (2, 5)]))


def test_compute_scores_of_zero_filter_is_bias():
    pyramid = build_pyramid(np.zeros((90, 90, 3), np.uint8), FeatureSettings())
    scores = FilterBank([np.zeros((4, 4, 32))], np.array([-1.0])).compute_scores(pyramid)
    assert (scores[0, 1:, 0] == -1).all()


def test_find_windows_applies_per_filter_thresholds(noise):
    pyramid = build_pyramid(noise(200, 300), FeatureSettings())
    filters, biases = make_filters([(6, 10)] * 11)
    bank = FilterBank(filters, biases)
    dense = bank.compute_scores(pyramid).transpose(1, 0, 2).reshape(len(pyramid.cells), -1)[:, :11]
    thresholds = np.quantile(dense, 0.99, axis=0) + 1e-5
    windows = bank.find_windows(pyramid, thresholds)
    assert len(windows.cells) > 500
    assert sorted(zip(windows.cells, windows.filters, strict=True)) == [
        *zip(*np.nonzero(dense > thresholds), strict=True)
    ]
    np.testing.assert_allclose(windows.scores, dense[windows.cells, windows.filters], atol=1e-6)


def test_keep_top_per_filter_selects_highest_scores():
    windows = ScoredWindows(
        np.arange(5), np.array([1, 0, 1, 1, 0]), np.array([0.1, 0.2, 0.5, 0.3, 0.0])
    )
    assert windows.keep_top_per_filter(2).cells.tolist() == [1, 2, 3, 4]


def test_filter_bank_rejects_oversized_filter():
    with pytest.raises(ValueError, match="at most 24 cells"):
        FilterBank([np.zeros((25, 3, 32))], np.zeros(1))


def test_find_windows_with_size_buckets(noise):
    pyramid = build_pyramid(noise(420, 150), FeatureSettings(levels_per_octave=2))
    filters, biases = make_filters([(2, 24), (24, 2), (3, 3)] * 33)
    bank = FilterBank(filters, biases)
    windows = bank.find_windows(pyramid, -np.inf)
    assert len(bank._buckets) > 1
    actual = windows[np.lexsort((windows.cells, windows.filters))]
    assert np.array_equal(actual.cells, np.tile(np.arange(1, len(pyramid.cells)), len(filters)))
    for i in (0, 1, 2, 50, 97, 98):
        expected = correlate_directly(pyramid, filters[i]) + biases[i]
        np.testing.assert_allclose(actual.scores[actual.filters == i], expected, rtol=0, atol=3e-4)


@given(st.integers(1, MAX_FILTER_SIDE), st.integers(1, MAX_FILTER_SIDE), st.integers(8, 1200))
def test_pack_levels_keeps_windows_complete(rows, columns, height):
    pyramid = create_pyramid_view(np.empty(0), 100, height, FeatureSettings(levels_per_octave=3))
    strip = pack_levels(pyramid, rows, columns)
    y, x = np.nonzero(strip.centres)
    assert sorted(strip.centres[y, x]) == pyramid.get_cell_indices()[1:].tolist()
    levels, level_y, level_x = pyramid.locate_cells(strip.centres[y, x])
    heights, widths = pyramid.shapes[levels].T
    for dy in (-(rows // 2), (rows - 1) // 2):
        for dx in (-(columns // 2), (columns - 1) // 2):
            row, column = level_y + dy, level_x + dx
            inside = (row >= 0) & (row < heights) & (column >= 0) & (column < widths)
            expected = inside * (pyramid.level_offsets[levels] + row * widths + column)
            assert np.array_equal(strip.cells[(y + dy) % FFT_BLOCK_SIZE, x + dx], expected)


SCORING_SCRIPT = """
import sys
from dataclasses import replace
import numpy as np
from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.filter_bank import FilterBank

inputs = np.load(sys.argv[1])
pyramid = build_pyramid(inputs["image"], FeatureSettings())
bank = FilterBank(list(inputs["filters"]), np.zeros(16))
scores = bank.compute_scores(replace(pyramid, cells=inputs["cells"]))
np.savez(sys.argv[2], cells=pyramid.cells, scores=scores)
"""


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_compute_scores_agrees_across_instruction_sets(noise, tmp_path, features):
    if features and "+avx2" not in get_host_cpu_features():
        pytest.skip("this processor cannot run AVX2")
    image, (filters, _) = noise(120, 160), make_filters([(6, 10)] * 16)
    pyramid = build_pyramid(image, FeatureSettings())
    np.savez(tmp_path / "inputs.npz", image=image, cells=pyramid.cells, filters=filters)
    command = [
        sys.executable,
        "-c",
        SCORING_SCRIPT,
        tmp_path / "inputs.npz",
        tmp_path / "outputs.npz",
    ]
    cpu_overrides = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run(command, env=os.environ | cpu_overrides, check=True)
    actual = np.load(tmp_path / "outputs.npz")
    assert np.mean(actual["cells"] != pyramid.cells) < 1e-3
    np.testing.assert_allclose(
        actual["scores"], FilterBank(filters, np.zeros(16)).compute_scores(pyramid), atol=1e-4
    )
