import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.features.channels import EncodedImage
from mixdet.features.hog import HOG, add_fine_hog, compute_hog
from mixdet.features.pyramid import build_pyramid, compute_level_sizes, warp_box
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import ComputedPyramids

PADDING = [0] * 31 + [255]


def test_compute_level_sizes_matches_reference():
    sizes = compute_level_sizes(500, 375, FeatureSettings())
    assert len(sizes) == 33
    assert sizes[[0, 10, 20]].tolist() == [[375, 500], [188, 250], [94, 125]]


def test_compute_level_sizes_respects_scale_and_max_megapixels():
    assert compute_level_sizes(400, 300, FeatureSettings(scale=2))[0].tolist() == [600, 800]
    bounded = FeatureSettings(scale=2, max_megapixels=0.12)
    assert compute_level_sizes(4000, 3000, bounded)[0].tolist() == [300, 400]


def test_build_pyramid_first_level_is_padded_hog(noise):
    image = noise(75, 101)
    level = build_pyramid(image, FeatureSettings()).get_level(0)
    assert np.abs(level[1:-1, 1:-1] - 255 * compute_hog(image)).max() <= 0.501
    for edge in (level[0], level[-1], level[:, 0], level[:, -1]):
        assert (edge == PADDING).all()


def test_build_pyramid_stores_four_subcells(noise):
    image = noise(64, 80)
    cell = build_pyramid(image, FeatureSettings().with_fine_hog()).get_level(0)[3, 4].reshape(5, 32)
    subcells = compute_hog(image, 4)[5:7, 7:9].reshape(4, 32)
    assert np.abs(cell - 255 * np.vstack([compute_hog(image)[2, 3], subcells])).max() <= 0.501


@given(st.integers(80, 130), st.integers(80, 130), st.booleans())
def test_build_pyramid_copies_subcells_from_finer_octave(noise, height, width, colour):
    settings = FeatureSettings.from_config(levels_per_octave=2, colour=colour)
    pyramid = build_pyramid(noise(height, width), settings.with_fine_hog())
    level, finer = pyramid.get_level(2), np.tile(pyramid.cells[0, :32], (20, 20, 1))
    finer[: pyramid.shapes[0, 0], : pyramid.shapes[0, 1]] = pyramid.get_level(0)[..., :32]
    for y, x in np.ndindex(level.shape[:2]):
        expected = finer[2 * y : 2 * y + 2, 2 * x : 2 * x + 2].ravel()
        np.testing.assert_array_equal(level[y, x, 32:160], expected)


def test_flip_features_with_fine_hog():
    image = np.random.default_rng(0).uniform(0, 255, (48, 64, 3))
    original, flipped = (
        build_pyramid(pixels, FeatureSettings().with_fine_hog(), dtype=np.float32).get_level(0)
        for pixels in (image, image[:, ::-1])
    )
    np.testing.assert_allclose(add_fine_hog(HOG).flip_features(original), flipped, atol=1e-3)


@given(st.integers(1, 120), st.integers(1, 120), st.booleans())
def test_locate_cells_inverts_cell_indices(noise, height, width, fine):
    pyramid = build_pyramid(
        noise(height, width), FeatureSettings().with_fine_hog() if fine else FeatureSettings()
    )
    indices = np.arange(1, len(pyramid.cells), 7)
    for index, level, row, column in zip(indices, *pyramid.locate_cells(indices), strict=True):
        np.testing.assert_array_equal(pyramid.get_level(level)[row, column], pyramid.cells[index])


def test_warp_box_matches_pyramid_cells(noise):
    image = noise(96, 120)
    warped = warp_box(EncodedImage(image), np.array([24.0, 16, 88, 64]), 6, 8, HOG)
    # The crop truncates the normalisation blocks of the outermost cells.
    expected = build_pyramid(image, FeatureSettings()).get_level(0)[3:7, 4:10]
    np.testing.assert_array_equal(warped[1:-1, 1:-1], expected)


@pytest.mark.parametrize("level_stride", [1, 2])
def test_stored_pyramids_match_computed_pyramids(scenes, level_stride):
    record = scenes.train[5]
    stored = scenes.pyramids(record, level_stride=level_stride)
    computed = ComputedPyramids(FeatureSettings())(record, level_stride=level_stride)
    np.testing.assert_array_equal(stored.strides, computed.strides)
    for level in range(len(stored.level_offsets)):
        np.testing.assert_array_equal(stored.get_level(level), computed.get_level(level))
