"""Optional colour channels: each cell's soft histogram over a palette of eight colours."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from mixdet.features.channels import (
    CELL_SIZE,
    ChannelExtractor,
    EncodedImage,
    FillFunction,
    PyramidLevel,
)
from mixdet.native.jit import jit_compile

PALETTE = {
    "black": (20, 20, 20),
    "white": (240, 240, 240),
    "grey": (128, 128, 128),
    "red": (190, 30, 40),
    "brown": (115, 75, 45),
    "beige": (215, 175, 130),
    "green": (80, 120, 55),
    "blue": (90, 130, 200),
}
COLOUR_COUNT = len(PALETTE)
HISTOGRAM_SUM = 0.3
"""The sum of a cell's channels, which weights colour against HOG in the regulariser."""

_LAB_SIGMA = 11.0
# Shadows change lightness far more than hue.
_LAB_WEIGHTS = np.array([0.5, 1, 1], np.float32)
_STRIDE = 2
_PIXEL_WEIGHT = 255


@dataclass(frozen=True)
class ColourChannels(ChannelExtractor):
    name = "colour"
    channel_count = COLOUR_COUNT

    def prepare_image(self, encoded: EncodedImage, height: int, width: int) -> FillFunction:
        size = (max(width // _STRIDE, 1), max(height // _STRIDE, 1))
        image = cv2.resize(encoded.image, size, interpolation=cv2.INTER_NEAREST_EXACT)
        sums = _integrate_colours(image, _build_lookup_table())

        def fill_level(level: PyramidLevel, span: slice) -> None:
            _, height, width = level.planes.shape
            _fill_histograms(sums, height, width, *level.quantization, level.cells, span.start)

        return fill_level


@jit_compile
def _fill_histograms(
    sums: np.ndarray,
    height: int,
    width: int,
    gain: float,
    offset: float,
    out: np.ndarray,
    start: int,
) -> None:
    """Write `feature * gain + offset` from the integral image `sums`; 0 in the padding ring."""
    rows, columns = out.shape[:2]
    step_y, step_x = CELL_SIZE * (len(sums) - 1) / height, CELL_SIZE * (sums.shape[1] - 1) / width
    out[:, :, start : start + COLOUR_COUNT] = 0
    for row in range(1, rows - 1):
        top, bottom = int(row * step_y + 0.5), int((row + 1) * step_y + 0.5)
        for column in range(1, columns - 1):
            left, right = int(column * step_x + 0.5), int((column + 1) * step_x + 0.5)
            scale = gain * HISTOGRAM_SUM / (_PIXEL_WEIGHT * (bottom - top) * (right - left))
            for k in range(COLOUR_COUNT):
                lower = sums[bottom, right, k] - sums[bottom, left, k]
                upper = sums[top, right, k] - sums[top, left, k]
                out[row, column, start + k] = np.uint32(lower - upper) * scale + offset


@cache
def _build_lookup_table() -> np.ndarray:
    """Return the (32, 32, 32, colours) uint8 soft assignment of each 5-bit RGB value."""
    values = 8 * np.indices((32, 32, 32)).reshape(3, -1).T + 3.5
    palette = _convert_to_lab(np.array([*PALETTE.values()]))
    distances = np.square(_convert_to_lab(values)[:, None] - palette).sum(axis=2)
    weights = np.exp((distances.min(axis=1, keepdims=True) - distances) / (2 * _LAB_SIGMA**2))
    table = np.round(_PIXEL_WEIGHT * weights / weights.sum(axis=1, keepdims=True))
    return table.astype(np.uint8).reshape(32, 32, 32, COLOUR_COUNT)


def _convert_to_lab(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0] * _LAB_WEIGHTS


@jit_compile
def _integrate_colours(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the uint32 integral image of `table[image]`. Overflow cancels in a cell's sum."""
    height, width = image.shape[:2]
    sums = np.zeros((height + 1, width + 1, COLOUR_COUNT), np.uint32)
    for y in range(height):
        for x in range(width):
            red, green, blue = image[y, x, 0] >> 3, image[y, x, 1] >> 3, image[y, x, 2] >> 3
            for k in range(COLOUR_COUNT):
                sums[y + 1, x + 1, k] = sums[y + 1, x, k] + table[red, green, blue, k]
        sums[y + 1] += sums[y]
    return sums
