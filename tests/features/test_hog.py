import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.features.hog import HOG, compute_hog


@pytest.mark.parametrize("cell_size", [8, 4])
@pytest.mark.parametrize("name", ["photo", "grey", "noise"])
def test_compute_hog_matches_reference(shared, name, cell_size):
    oracle = np.load(shared / "oracle/hog.npz")
    expected = oracle[f"{name}_cell{cell_size}"]
    np.testing.assert_allclose(
        compute_hog(oracle[f"{name}_image"], cell_size), expected, rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("dx", "dy", "channels"),
    [(4, 0, [0, 18]), (0, 4, [4, 22]), (0, -4, [13, 22]), (-4, 0, [9, 18])],
)
def test_compute_hog_of_ramp_has_one_orientation(dx, dy, channels):
    y, x = np.mgrid[:32, :32]
    ramp = np.repeat((128 + dx * x + dy * y)[:, :, None], 3, axis=2)
    expected = np.zeros(32)
    expected[channels], expected[27:31] = 0.4, 0.04714
    np.testing.assert_allclose(compute_hog(ramp)[0, 0], expected, atol=1e-6)


@given(st.integers(24, 60), st.integers(3, 8), st.integers(0, 1000))
def test_flip_features_matches_flipped_image(height, cells, seed):
    # Real-valued pixels and a width of whole cells: ties and partial cells break the symmetry.
    image = np.random.default_rng(seed).uniform(0, 255, (height, 8 * cells, 3))
    np.testing.assert_allclose(
        HOG.flip_features(compute_hog(image)), compute_hog(image[:, ::-1]), atol=1e-5
    )


@given(st.integers(1, 30), st.integers(1, 30))
def test_compute_hog_of_tiny_image(height, width):
    features = compute_hog(np.full((height, width, 3), 7))
    assert features.shape[:2] == (max((height + 4) // 8 - 2, 0), max((width + 4) // 8 - 2, 0))
    assert not features.any()
