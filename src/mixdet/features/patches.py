"""HOG features around one window, at twice the pyramid's resolution and at three scales."""

from typing import NamedTuple

import numpy as np

from mixdet.features import hog
from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.hog import HOG_CHANNELS
from mixdet.native.jit import jit_compile
from mixdet.ops.resampling import OctaveSampler

SCALE_STEPS = np.array([0, -1, 1])
"""The scale offsets of a patch. Each step enlarges a cell by 15% along each axis."""
ZOOMS = 2 ** (-SCALE_STEPS / 5)
"""The magnification of the image at each scale, about the window's centre."""
PATCH_MARGIN = 4
"""The number of fine cells on each side of the window. The outermost are padding."""

_FINE_CELL_SIZE = 4


class Patch(NamedTuple):
    """The uint8 features of a window of r x c cells, flipped if the window is mirrored."""

    root: np.ndarray
    """(r + 2, c + 2, channels): the window, with one cell of context on each side."""
    fine: np.ndarray
    """(scales, 2 * (r + PATCH_MARGIN), 2 * (c + PATCH_MARGIN), channels)."""


def compute_fine_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the (rows, columns) of `Patch.fine` for a template of `shape`."""
    return 2 * (shape[0] + PATCH_MARGIN), 2 * (shape[1] + PATCH_MARGIN)


class PatchExtractor:
    """Extracts patches from one RGB image, in time independent of the image and window sizes."""

    def __init__(self, image: np.ndarray, *, multiscale: bool) -> None:
        self._sampler, self._image_size = OctaveSampler(image), image.shape[1::-1]
        self._zooms = ZOOMS.tolist() if multiscale else [1.0]

    def __call__(self, window: np.ndarray, shape: tuple[int, ...], mirrored: bool) -> Patch:
        """Return the patch of a template `shape` at the box `window`, which may leave the image."""
        rows, columns = compute_fine_shape(shape)
        coarse = np.empty((rows // 2, columns // 2, HOG_CHANNELS), np.uint8)
        fine = np.empty((len(self._zooms), rows, columns, HOG_CHANNELS), np.uint8)
        left, top, right, bottom = window.tolist()
        centre = (left + right) / 2, (top + bottom) / 2
        step_x = (right - left) / (2 * _FINE_CELL_SIZE * shape[1]) * (-1 if mirrored else 1)
        step_y = (bottom - top) / (2 * _FINE_CELL_SIZE * shape[0])
        size = _FINE_CELL_SIZE * columns, _FINE_CELL_SIZE * rows
        for scale, zoom in enumerate(self._zooms):
            steps = step_x / zoom, step_y / zoom
            planes = self._sample_planes(centre, steps, size)
            outputs = [(fine[scale], _FINE_CELL_SIZE), (coarse, 2 * _FINE_CELL_SIZE)]
            for cells, side in outputs[: 1 if scale else 2]:
                hog.fill_cells(planes, side, float(FEATURE_SCALE), 0.5, cells)
                _pad_outside(cells, *centre, steps[0] * side, steps[1] * side, *self._image_size)
        return Patch(coarse[1:-1, 1:-1], fine)

    def _sample_planes(
        self, centre: tuple[float, float], steps: tuple[float, float], size: tuple[int, int]
    ) -> np.ndarray:
        """Return (3, height, width) pixels, `steps` apart, from an octave that avoids aliasing."""
        octave = max(int(np.log2(max(abs(steps[0]), steps[1]) * 1.2)), 0)
        x, y = (centre[i] - 0.5 - steps[i] * (size[i] - 1) / 2 for i in (0, 1))
        affine = np.array([[steps[0], 0, x], [0, steps[1], y]])
        return hog.to_planes(self._sampler.sample_pixels(octave, affine, size))


@jit_compile
def _pad_outside(
    cells: np.ndarray, x: float, y: float, step_x: float, step_y: float, width: int, height: int
) -> None:
    """Set to padding the `cells` whose centres lie outside the image; (`x`, `y`) is the centre."""
    rows, columns = cells.shape[:2]
    for row in range(rows):
        inside = 0 <= y + (row - (rows - 1) / 2) * step_y <= height
        for column in range(columns):
            if not (inside and 0 <= x + (column - (columns - 1) / 2) * step_x <= width):
                for channel in range(HOG_CHANNELS):
                    is_padding = channel == hog.PADDING_CHANNEL
                    cells[row, column, channel] = FEATURE_SCALE * is_padding
