import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.box_head.tiling import compute_grid_size, plan_tiles


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_compute_grid_size_keeps_token_count(width, height):
    columns, rows = compute_grid_size(np.float32([width, height]), 432)
    assert rows * columns == pytest.approx(432, rel=0.05)
    assert (rows, columns) == tuple(
        compute_grid_size(np.float32([height, width]), 432)
    ) or width == height


def test_plan_tiles_without_zoom_is_the_image():
    (tile,) = plan_tiles(4000, 3000, 1)
    assert tile.region.tolist() == [0, 0, 4000, 3000]
    assert tile.accepts_boxes(np.array([[0, 0, 4000, 3000]])).all()


@given(st.integers(200, 5000), st.integers(200, 5000), st.floats(1.2, 8), st.integers(0, 99))
def test_plan_tiles_finest_level_accepts_every_small_box(width, height, zoom, seed):
    tiles, area = plan_tiles(width, height, zoom), width * height / zoom**2
    side = 0.2 * min(math.sqrt(area), width, height)
    corners = np.random.default_rng(seed).uniform(0, [width - side, height - side], (30, 2))
    boxes = np.hstack([corners, corners + side])
    finest = [tile for tile in tiles if tile.max_size == tiles[-1].max_size]
    assert np.any([tile.accepts_boxes(boxes) for tile in finest], axis=0).all()
    for tile in finest:
        assert np.prod(tile.region[2:] - tile.region[:2]) == pytest.approx(area, rel=0.1)
        assert (tile.region[2:] <= [width, height]).all()


def test_accepts_boxes_rejects_a_box_at_a_seam():
    tile = plan_tiles(1000, 1000, 2)[1]
    boxes = np.array([[0, 0, 50, 50], [450, 0, 500, 50], [0, 0, 400, 400]])
    assert tile.accepts_boxes(boxes).tolist() == [True, False, False]
