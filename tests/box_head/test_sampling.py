import numpy as np
import pytest

from mixdet.box_head.descriptors import compute_hog, pool_boxes, warp_boxes
from mixdet.box_head.sampling import PIXELS_PER_TOKEN, build_mipmap, sample_pixels


@pytest.mark.parametrize("spacing", [0.01, 1 / 8, 1 / 2, 9])
def test_sample_pixels_interpolates_a_ramp_on_every_level(spacing):
    rows, columns = np.indices((64, 96))
    mipmap = build_mipmap(np.dstack([rows, columns, 0 * rows]).astype(np.uint8))
    ys, xs = np.float32([[0.7, 2.1]]), np.float32([[0.9, 3.3, 5.2]])
    samples = 64 * (sample_pixels(mipmap, ys, xs, np.float32([spacing]))[0] + 2)
    np.testing.assert_allclose(samples[:, 0, 0], PIXELS_PER_TOKEN * ys[0] - 0.5, atol=1e-3)
    np.testing.assert_allclose(samples[0, :, 1], PIXELS_PER_TOKEN * xs[0] - 0.5, atol=1e-3)


def test_sample_pixels_repeats_the_border(noise):
    image, positions = noise(32, 48), np.float32([[-5, 50]])
    samples = sample_pixels(build_mipmap(image), positions, positions, np.float32([0.01]))[0]
    np.testing.assert_allclose(64 * (samples + 2), image[::31, ::47], atol=1e-3)


def test_pool_boxes_of_a_ramp_gives_cell_centres():
    features = np.dstack(np.indices((12, 16), np.float32)) + 0.5
    pooled = pool_boxes(features, np.float32([[4, 3, 10, 6]]), 3)[0]
    np.testing.assert_allclose(pooled[:, 0, 0], [3.5, 4.5, 5.5], atol=1e-4)
    np.testing.assert_allclose(pooled[0, :, 1], [5, 7, 9], atol=1e-4)


@pytest.mark.parametrize(("is_inverted", "expected"), [(False, 0), (True, 9)])
def test_compute_hog_signed_and_unsigned_bins(is_inverted, expected):
    image = np.zeros((64, 64, 3), np.uint8)
    image[:, 32:] = 200
    mipmap = build_mipmap(200 - image if is_inverted else image)
    cell = compute_hog(warp_boxes(mipmap, np.float32([[1, 1, 3, 3]])))[0, 2, 3]
    assert (cell[:18].argmax(), cell[18:].argmax()) == (expected, 0)
