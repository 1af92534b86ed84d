import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.features.settings import FeatureSettings
from mixdet.features.tiling import (
    create_all_tiles,
    get_tile_settings,
    measure_detail,
    plan_zoom_levels,
)

sizes = st.tuples(st.integers(1, 9000), st.integers(1, 6000))
settings = st.builds(
    FeatureSettings, scale=st.floats(0.25, 4), max_megapixels=st.sampled_from([1, 4, 16])
)
references = st.sampled_from([None, 0.2, 8])
magnifications = st.sampled_from([0.5, 1, 2])

SMALL_SIDE = 200
"""In pixels of the first pyramid level: within the tiles' overlap, less their margins."""


@given(sizes, settings, references, magnifications)
def test_plan_zoom_levels_finest_contains_every_small_box(size, features, reference, magnification):
    rng, scale = np.random.default_rng(0), magnification * features.scale
    sides = rng.uniform(0, np.minimum(SMALL_SIDE / scale, size), (300, 2))
    corners = rng.uniform(0, size - sides)
    boxes = np.hstack([corners, corners + sides])
    finest = plan_zoom_levels(*size, features, reference, magnification)[-1]
    assert finest.zoom == pytest.approx(scale / get_tile_settings(features).scale)
    assert np.any([tile.contains_boxes(boxes) for tile in finest.tiles], axis=0).all()


@given(sizes, settings, references, magnifications)
def test_plan_zoom_levels_tiles_are_bounded(size, features, reference, magnification):
    levels = plan_zoom_levels(*size, features, reference, magnification)
    assert [tile.region.tolist() for tile in levels[0].tiles] == [[0, 0, *size]]
    assert levels[0].is_required
    for tile in (tile for level in levels for tile in level.tiles):
        area = (tile.width - 1) * (tile.height - 1) * get_tile_settings(features).scale ** 2
        assert area <= 1.01e6 * features.max_megapixels
        assert (tile.region >= 0).all()
        assert (tile.region[2:] <= size).all()
        corners = np.array([0, 0, tile.width, tile.height])
        assert tile.map_to_image(corners) == pytest.approx(tile.region)


@pytest.mark.parametrize(
    ("reference", "expected"), [(None, [0.25]), (0.25, [0.125]), (1, [0.25]), (4, [0.25, 0.5])]
)
def test_plan_zoom_levels_requires_the_training_resolution(reference, expected):
    levels = plan_zoom_levels(4000, 4000, FeatureSettings(max_megapixels=1), reference)
    assert [level.zoom for level in levels if level.is_required] == pytest.approx(expected)


def test_plan_zoom_levels_small_image_is_unchanged(noise):
    (level,), image = plan_zoom_levels(200, 160, FeatureSettings(scale=2), 0.001), noise(160, 200)
    (tile,) = level.tiles
    np.testing.assert_array_equal(tile.extract_pixels(image), image)
    assert tile.contains_boxes(np.array([[-5, -5, 205, 165]])).all()


def test_map_to_image_inverts_extract_pixels():
    image, box = np.zeros((900, 1300, 3), np.uint8), np.array([[610, 420, 680, 470]])
    image[420:470, 610:680] = 255
    tiles = [
        t
        for t in create_all_tiles(1300, 900, FeatureSettings(max_megapixels=0.2))
        if t.contains_boxes(box)
    ]
    assert len(tiles) >= 3
    for tile in tiles:
        y, x = np.nonzero(tile.extract_pixels(image)[..., 0] > 127)
        tile_box = np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1]])
        assert tile.map_to_image(tile_box) == pytest.approx(box, abs=1 / tile.zoom[0])


def test_contains_boxes_rejects_box_at_seam():
    *_, last = create_all_tiles(3000, 500, FeatureSettings(max_megapixels=1))
    left = last.region[0]
    boxes = np.array([[left, 0, left + 90, 90], [left + 50, 0, 3000, 500]])
    assert last.contains_boxes(boxes).tolist() == [False, True]


def test_measure_detail_is_high_only_at_native_resolution():
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    enlarged = cv2.resize(image, None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
    assert measure_detail(enlarged) < 0.7
    assert measure_detail(image[:1, :1]) < 0.7
    enlarged[60:100, 60:110] = image
    assert measure_detail(enlarged) > 2.5
