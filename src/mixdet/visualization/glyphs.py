"""HOG glyphs: a filter drawn as one line per cell and edge orientation."""

import numpy as np

from mixdet.features.channels import ChannelLayout
from mixdet.features.hog import GRADIENT_ANGLES, HOG, compute_edge_strengths

CELL_PIXELS = 32

_LINE_WIDTH_RATIO = 0.11
_GAP_PIXELS = 8


def render_filter(weights: np.ndarray, channels: ChannelLayout = HOG) -> np.ndarray:
    """Return the positive `weights` of a (rows, columns, channels) filter as a uint8 grey image.

    A cell is CELL_PIXELS wide. The fine scale of a two-scale filter is drawn to the right of the
    coarse one. Each scale is normalized to its maximum.
    """
    coarse, *finer = (
        _render_scale(strengths, CELL_PIXELS // 2**octave)
        for octave, strengths in enumerate(compute_edge_strengths(weights, channels))
    )
    gap = np.full((len(coarse), _GAP_PIXELS), 255, np.uint8)
    return np.hstack([coarse, gap, *finer]) if finer else coarse


def _render_scale(strengths: np.ndarray, side: int) -> np.ndarray:
    rows, columns, _ = strengths.shape
    # The maximum over orientations: their sum would saturate the centre of a cell.
    cells = (strengths[..., None, None] * _create_line_masks(side)).max(axis=2)
    image = cells.swapaxes(1, 2).reshape(rows * side, columns * side)
    return np.round(255 * image / (image.max() or 1)).astype(np.uint8)


def _create_line_masks(side: int) -> np.ndarray:
    """Return (orientations, side, side) antialiased lines, from 0 to 1, normal to each gradient."""
    y, x = np.indices((side, side)) - (side - 1) / 2
    angles = GRADIENT_ANGLES[:, None, None]
    distances = np.abs(x * np.cos(angles) + y * np.sin(angles))
    return np.clip((_LINE_WIDTH_RATIO * side + 1) / 2 - distances, 0, 1) * (
        np.hypot(x, y) <= side / 2
    )
