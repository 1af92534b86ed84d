"""The real backbone against transformers. The reference values are from benchmarks/backbone.py."""

import numpy as np

from mixdet.backbone.tokens import compute_patch_tokens
from mixdet.backbone.weights import DINOV2_SMALL

GRID = 9, 13
REFERENCE_VALUES = {
    9: [
        [3.97, -0.4, 1.78, 3.41, -2.12, -9.0],
        [-3.31, -2.38, -0.58, 3.0, -6.05, -0.86],
        [-15.95, 0.59, 0.99, 3.52, -2.25, -7.06],
        [3.69, -4.29, 2.06, 3.11, -8.96, -3.18],
        [0.08, -7.66, 4.13, 1.02, -0.35, -2.92],
        [-21.2, -1.95, 4.08, 2.86, -3.0, -5.35],
        [4.19, -1.32, 3.7, 1.4, -0.12, -8.89],
        [-1.68, -1.23, 3.68, 0.33, 3.53, -7.84],
        [-19.33, -0.14, 3.92, 1.72, 0.07, -8.56],
    ],
    12: [
        [-0.1, -1.64, 0.05, 0.16, -5.27, -3.12],
        [-0.8, -4.17, 2.2, -0.31, -7.56, -1.36],
        [-5.63, -0.24, -0.25, 0.0, -4.37, -3.49],
        [0.8, -5.09, -0.05, 0.18, -7.28, -0.72],
        [0.63, -4.96, 3.84, 1.12, -4.99, -2.43],
        [-7.33, -1.57, 0.02, 0.9, -3.23, -3.01],
        [-0.12, -0.43, -1.76, 0.79, -3.26, -4.06],
        [0.14, 0.11, -1.49, 1.31, -3.2, -3.97],
        [-6.99, 0.49, -1.0, 1.09, -2.32, -4.17],
    ],
}


def create_image() -> np.ndarray:
    """Return coloured blocks on a flat white background, the hardest case for quantisation."""
    image = np.full((200, 300, 3), 255, np.uint8)
    blocks = np.random.default_rng(0).integers(0, 256, (6, 7, 3))
    image[20:140, 40:180] = blocks.repeat(20, axis=0).repeat(20, axis=1)
    return image


def sample_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return six channels of nine tokens."""
    return tokens[::4, ::6, 5::64].reshape(9, 6)


def test_compute_patch_tokens_matches_transformers(real_backbone):
    tokens = compute_patch_tokens(DINOV2_SMALL, create_image(), *GRID, list(REFERENCE_VALUES))
    for actual, expected in zip(
        np.split(tokens, 2, axis=2), REFERENCE_VALUES.values(), strict=True
    ):
        # An error of a fifth of the norm is a cosine of .98.
        assert np.linalg.norm(sample_tokens(actual) - expected) < 0.2 * np.linalg.norm(expected)
