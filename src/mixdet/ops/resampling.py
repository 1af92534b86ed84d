"""Resampling of images and feature maps."""

import cv2
import numpy as np

from mixdet.native.jit import jit_compile
from mixdet.native.simd import SIMD_WIDTH, Index, Pointer, allocate_aligned, jit_unroll

RESIZE_SLACK = SIMD_WIDTH


def resize_planes(planes: np.ndarray, out: np.ndarray) -> None:
    """Resize (3, H, W) uint8 or float32 `planes` into float32 `out`, like OpenCV's INTER_LINEAR.

    The last SIMD store overruns: `out` must be followed by RESIZE_SLACK floats of scratch memory.
    """
    old_width, width = planes.shape[2], out.shape[2]
    if old_width < SIMD_WIDTH:
        planes = np.pad(planes, ((0, 0), (0, 0), (0, SIMD_WIDTH - old_width)))
    runs, taps = np.empty((width, 2), np.int32), allocate_aligned(2 * SIMD_WIDTH * width + 1)
    _resize_bilinear(planes, old_width, runs, taps, out)


@jit_unroll
def _resize_row(
    upper: Pointer,
    lower: Pointer,
    lower_weight: Pointer,
    count: Index,
    runs: Pointer,
    taps: Pointer,
    out: Pointer,
) -> None:
    y_weight = lower_weight.broadcast_float(SIMD_WIDTH)
    with count.emit_loop() as i:
        start = (runs + i * 2).load_index()
        above, below = ((row + start).load_floats(SIMD_WIDTH) for row in (upper, lower))
        run_taps = taps + i * 2 * SIMD_WIDTH
        order, x_weight = ((run_taps + k).load_floats(SIMD_WIDTH) for k in (0, SIMD_WIDTH))
        blended = above + (below - above) * y_weight
        left, right = blended.permute_lanes(order), blended.permute_lanes(order + 1)
        (out + (runs + i * 2 + 1).load_index()).store_vector(left + (right - left) * x_weight)


@jit_compile
def _resize_bilinear(
    planes: np.ndarray, old_width: int, runs: np.ndarray, taps: np.ndarray, out: np.ndarray
) -> None:
    """Compute each output row in runs of pixels whose sources fit in one vector.

    `runs` receives each run's first source and first output column. `taps` receives two vectors
    per run: the lane of each pixel's left neighbour, and the weight of its right neighbour.
    """
    old_height, stride, height, width = planes.shape[1], planes.shape[2], out.shape[1], out.shape[2]

    def locate_source(index: int, size: int, old_size: int) -> tuple[int, int, float]:
        """Return the two source indices of `index` and the second's weight, exactly."""
        position = (2 * index + 1) * old_size - size
        first = int((position + 0.5) / (2 * size))
        remainder = position - first * 2 * size
        second = first + (remainder > 0 and first < old_size - 1)
        return first, second, remainder * (second - first) / (2 * size)

    count, start, lane = 0, 0, SIMD_WIDTH
    for x in range(width):
        left, right, weight = locate_source(x, width, old_width)
        if lane == SIMD_WIDTH or right >= start + SIMD_WIDTH:
            start, lane = left if left + SIMD_WIDTH <= stride else stride - SIMD_WIDTH, 0
            runs[count, 0], runs[count, 1] = start, x
            count += 1
        for i in range(lane, SIMD_WIDTH if lane == 0 else lane + 1):
            taps[(2 * count - 2) * SIMD_WIDTH + i] = left - start
            taps[(2 * count - 1) * SIMD_WIDTH + i] = weight
        lane += 1
    for colour in range(3):
        for y in range(height):
            top, bottom, taps[-1] = locate_source(y, height, old_height)
            upper = planes, (colour * old_height + top) * stride
            lower = planes, (colour * old_height + bottom) * stride
            row = out, (colour * height + y) * width
            _resize_row(upper, lower, (taps, len(taps) - 1), count, (runs, 0), (taps, 0), row)


class OctaveSampler:
    """Samples an image from its Gaussian pyramid, which is built on demand, to avoid aliasing."""

    def __init__(self, image: np.ndarray) -> None:
        self._octaves = [image]

    def sample_pixels(self, octave: int, affine: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Return an image of `size` (width, height) from `octave`, with the border replicated.

        `affine` (2, 3) maps output pixel indices to pixel indices of the original image.
        """
        while len(self._octaves) <= octave:
            self._octaves.append(cv2.pyrDown(self._octaves[-1]))
        # Pixel i of an octave lies on pixel 2i of the previous one.
        image, flags = self._octaves[octave], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            image, affine / 2**octave, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return `image` resized by area averaging if it shrinks, and bilinearly otherwise."""
    interpolation = cv2.INTER_AREA if len(image) > height else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)


def resample_grid(grid: np.ndarray, region: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return the normalised box `region` of a float32 `grid`, resized to `rows` x `columns`."""
    ys, y_weights = _compute_taps(len(grid), region[1], region[3], rows)
    xs, x_weights = _compute_taps(grid.shape[1], region[0], region[2], columns)
    window = grid[ys, xs]
    resampled_rows = y_weights @ window.reshape(len(window), -1)
    return x_weights @ resampled_rows.reshape(rows, window.shape[1], -1)


def compute_coverage(boxes: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Return the (n, rows * columns) float32 intersection of `boxes` with each cell of `grid`."""
    heights, widths = (
        np.diff(np.arange(length + 1).clip(boxes[:, [i]], boxes[:, [i + 2]])).astype(np.float32)
        for i, length in zip((1, 0), grid, strict=True)
    )
    return (heights[:, :, None] * widths[:, None]).reshape(len(boxes), grid[0] * grid[1])


def _compute_taps(length: int, start: float, stop: float, count: int) -> tuple[slice, np.ndarray]:
    """Return the source slice and (count, sources) triangle-filter weights along one axis."""
    step = (stop - start) * length / count
    centres = np.clip(start * length + step * (np.arange(count) + 0.5) - 0.5, 0, length - 1)
    radius = max(step, 1)
    sources = slice(max(int(centres[0] - radius), 0), int(centres[-1] + radius) + 1)
    weights = np.maximum(radius - np.abs(centres[:, None] - np.arange(length)[sources]), 0)
    return sources, (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
