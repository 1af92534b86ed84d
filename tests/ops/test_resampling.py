import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mixdet.ops.resampling import RESIZE_SLACK, resize_planes

sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(sizes, sizes, st.sampled_from([np.uint8, np.float32]))
def test_resize_planes_matches_opencv(input_size, output_size, dtype):
    planes = np.random.default_rng(0).uniform(0, 255, (3, *input_size)).astype(dtype)
    expected = [cv2.resize(plane.astype(np.float32), output_size[::-1]) for plane in planes]
    size = np.size(expected)
    buffer = np.full(size + 2 * RESIZE_SLACK, -1, np.float32)
    resize_planes(planes, out := buffer[:size].reshape(3, *output_size))
    np.testing.assert_allclose(out, expected, rtol=0, atol=0.01)
    assert (buffer[-RESIZE_SLACK:] == -1).all()


@given(sizes)
def test_resize_planes_is_exact_at_same_size(size):
    planes = 255 * np.random.default_rng(0).integers(0, 2, (3, *size), np.uint8)
    out = np.empty(planes.size + RESIZE_SLACK, np.float32)[: planes.size].reshape(planes.shape)
    resize_planes(planes, out)
    assert np.array_equal(out, planes)
