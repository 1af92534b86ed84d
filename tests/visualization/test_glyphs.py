import numpy as np
import pytest

from mixdet.features.channels import EncodedImage
from mixdet.features.hog import HOG, add_fine_hog
from mixdet.features.pyramid import warp_box
from mixdet.visualization.glyphs import CELL_PIXELS, render_filter

BOX = np.array([8.0, 8.0, 56.0, 56.0])


def compute_features(mask):
    image = np.dstack([255 * mask.astype(np.uint8)] * 3)
    return warp_box(EncodedImage(image), BOX, 6, 6, HOG).astype(float)


@pytest.mark.parametrize("slope", [-1, 1])
def test_render_filter_lines_follow_the_edge(slope):
    y, x = np.indices((64, 64)) - 31.5
    image = render_filter(compute_features(y > slope * 1.2 * x))
    cell = image.reshape(6, CELL_PIXELS, 6, CELL_PIXELS).sum(axis=(0, 2))
    rows, columns = np.nonzero(cell > cell.max() / 2)
    assert slope * np.corrcoef(rows, columns)[0, 1] > 0.9


def test_render_filter_negative_weights():
    image = render_filter(-np.ones((3, 4, 32)))
    assert image.shape == (3 * CELL_PIXELS, 4 * CELL_PIXELS)
    assert image.dtype == np.uint8
    assert not image.any()


def test_render_filter_mirrored_weights():
    weights = np.random.default_rng(0).normal(size=(3, 4, 32))
    flipped = render_filter(weights)[:, ::-1]
    np.testing.assert_allclose(
        render_filter(HOG.flip_features(weights)), flipped.astype(int), atol=1
    )


def test_render_filter_fine_scale_position():
    weights = np.zeros((2, 3, 160))
    weights[1, 0, 2 * 32] = 1  # The upper right quarter of the lower left cell.
    fine = render_filter(weights, add_fine_hog(HOG))[:, -3 * CELL_PIXELS :]
    is_nonzero = fine.reshape(4, CELL_PIXELS // 2, 6, CELL_PIXELS // 2).any(axis=(1, 3))
    assert np.argwhere(is_nonzero).tolist() == [[2, 1]]
