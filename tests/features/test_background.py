import numpy as np

from mixdet.features.background import estimate_background
from mixdet.features.hog import HOG
from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings


def test_compute_lda_filters_matches_direct_solve(noise):
    levels = [
        build_pyramid(noise(200, 240, seed), FeatureSettings()).get_level(0) for seed in range(3)
    ]
    background = estimate_background(levels, HOG.appearance_mask)
    template = levels[0][4:6, 7:10] / 255

    # Every 2 x 3 window that intersects a level, which is mean-centred and zero-padded.
    inner = [level[1:-1, 1:-1] / 255 - background.mean for level in levels]
    padded = np.pad(inner, ((0, 0), (1, 1), (2, 2), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3, 32), axis=(1, 2, 3))
    flat = windows.reshape(-1, template.size)
    covariance = flat.T @ flat / np.prod(np.shape(inner)[:3])
    expected = np.linalg.solve(
        covariance + 0.01 * np.eye(template.size), (template - background.mean).ravel()
    )

    whitened, _ = background.compute_lda_filters([template, levels[1][1:13, 1:13] / 255])
    np.testing.assert_allclose(whitened.ravel(), expected, atol=0.01)
