"""The feature pyramid: an image's features at every scale, in one array of cells."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from mixdet.features.backbone_channels import encode_image
from mixdet.features.channels import CELL_SIZE, ChannelLayout, EncodedImage, PyramidLevel
from mixdet.features.hog import to_planes
from mixdet.features.settings import FeatureSettings
from mixdet.ops.resampling import RESIZE_SLACK, resize_planes

_MIN_LEVEL_SIDE = 5 * CELL_SIZE


@dataclass(frozen=True, eq=False)
class Pyramid:
    """Levels from fine to coarse. A window is identified by the index of its centre cell.

    Each level's grid covers the whole image, and its outer ring is padding. Cell 0 is padding too,
    and represents every cell outside the grid.
    """

    cells: np.ndarray
    """(n, channels): the levels, each in row-major order."""
    level_offsets: np.ndarray
    """(levels,) the index of each level's first cell."""
    shapes: np.ndarray
    """(levels, 2) rows and columns."""
    strides: np.ndarray
    """(levels, 2) a cell's width and height in image pixels."""
    width: int
    height: int
    channels: ChannelLayout

    def get_level(self, index: int) -> np.ndarray:
        """Return a (rows, columns, channels) view of level `index`."""
        rows, columns = self.shapes[index]
        start = self.level_offsets[index]
        return self.cells[start : start + rows * columns].reshape(rows, columns, -1)

    def select_levels(self, levels: slice | np.ndarray) -> Pyramid:
        """Return a pyramid of only `levels`, with unchanged cell indices."""
        kept = np.arange(len(self.level_offsets))[levels]  # Kernels need contiguous copies.
        offsets, shapes, strides = self.level_offsets[kept], self.shapes[kept], self.strides[kept]
        return replace(self, level_offsets=offsets, shapes=shapes, strides=strides)

    def get_cell_indices(self) -> np.ndarray:
        """Return 0, followed by the indices of all cells of the levels."""
        stops = self.level_offsets + self.shapes.prod(axis=1)
        return np.concatenate([[0], *map(np.arange, self.level_offsets, stops, strict=True)])

    def locate_cells(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the level, row and column of each cell index in `cells`."""
        levels = np.searchsorted(self.level_offsets, cells, side="right") - 1
        rows, columns = np.divmod(cells - self.level_offsets[levels], self.shapes[levels, 1])
        return levels, rows, columns


def compute_level_sizes(width: int, height: int, settings: FeatureSettings) -> np.ndarray:
    """Return each level's height and width in pixels, (levels, 2), down to a side of 5 cells."""
    scale = settings.compute_first_scale(width, height)
    octaves = math.log2(scale * min(width, height) / _MIN_LEVEL_SIDE)
    count = 1 + max(math.floor(settings.levels_per_octave * octaves), 0)
    scales = scale * 0.5 ** (np.arange(count) / settings.levels_per_octave)
    return np.maximum(np.outer(scales, [height, width]) + 0.5, CELL_SIZE).astype(np.int64)


def create_pyramid_view(
    cells: np.ndarray, width: int, height: int, settings: FeatureSettings
) -> Pyramid:
    """Return the pyramid over the existing `cells` of a `width` x `height` image."""
    sizes = compute_level_sizes(width, height, settings)
    shapes = (sizes + CELL_SIZE // 2) // CELL_SIZE
    counts = shapes.prod(axis=1)
    strides = CELL_SIZE * np.array([width, height]) / sizes[:, ::-1]
    level_offsets = 1 + np.cumsum(counts) - counts
    return Pyramid(cells, level_offsets, shapes, strides, width, height, settings.channels)


def count_cells(sizes: np.ndarray) -> int:
    """Return the length of `Pyramid.cells` for level `sizes` in pixels."""
    return 1 + int(((sizes + CELL_SIZE // 2) // CELL_SIZE).prod(axis=1).sum())


def build_pyramid(
    source: EncodedImage | np.ndarray, settings: FeatureSettings, *, dtype: type = np.uint8
) -> Pyramid:
    """Return the pyramid of `source`: an (H, W, 3) uint8 RGB image, or an encoded image."""
    encoded = source if isinstance(source, EncodedImage) else encode_image(source, settings)
    image = encoded.image
    (height, width), channels = image.shape[:2], settings.channels
    sizes = compute_level_sizes(width, height, settings)
    cells: np.ndarray = np.empty((count_cells(sizes), channels.channel_count), dtype)
    cells[0] = channels.padding_value
    pyramid = create_pyramid_view(cells, width, height, settings)
    fill = _prepare_extractors(encoded, channels, *sizes[0].tolist())
    for index, planes in _resize_levels(image, sizes, settings.levels_per_octave):
        finer_index = index - settings.levels_per_octave
        finer_cells = pyramid.get_level(finer_index) if finer_index >= 0 else None
        fill(PyramidLevel(planes, pyramid.get_level(index), finer_cells))
    return pyramid


def _prepare_extractors(
    encoded: EncodedImage, channels: ChannelLayout, height: int, width: int
) -> Callable[[PyramidLevel], None]:
    fills = [extractor.prepare_image(encoded, height, width) for extractor in channels.extractors]

    def fill_level(level: PyramidLevel) -> None:
        for fill, span in zip(fills, channels.channel_slices, strict=True):
            fill(level, span)

    return fill_level


def _resize_levels(
    image: np.ndarray, sizes: np.ndarray, per_octave: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each level's index and planes, in buffers that later levels overwrite.

    No bilinear step shrinks by more than a factor of 2, which avoids aliasing.
    """
    if sizes[0, 0] < image.shape[0]:
        image = cv2.resize(image, sizes[0, ::-1].tolist(), interpolation=cv2.INTER_AREA)
    dtype = np.uint8 if image.dtype == np.uint8 else np.float32
    original = np.empty((3, *image.shape[:2]), dtype)
    cv2.split(image.astype(dtype, copy=False), [*original])
    # For a large image, allocating each level would cost as much as computing its features.
    areas = sizes[::per_octave][:2].prod(axis=1)
    buffers = [np.empty(3 * area + RESIZE_SLACK, np.float32) for area in areas]
    for first in range(per_octave):
        finer = original
        for index in range(first, len(sizes), per_octave):
            height, width = sizes[index].tolist()
            planes = buffers[index // per_octave % 2][: 3 * height * width].reshape(3, height, -1)
            resize_planes(finer, planes)
            yield index, planes
            finer = planes


def warp_box(
    encoded: EncodedImage, box: np.ndarray, rows: int, columns: int, channels: ChannelLayout
) -> np.ndarray:
    """Return the uint8 features of `box`, warped to `rows` x `columns` cells."""
    margin = (box[2:] - box[:2]) / [columns, rows]
    region = np.round([*(box[:2] - margin), *(box[2:] + margin)]).astype(int)
    crop = encoded.crop_region(region, rows + 2, columns + 2, CELL_SIZE)
    level = np.empty((rows + 2, columns + 2, channels.channel_count), np.uint8)
    fill = _prepare_extractors(crop, channels, *crop.image.shape[:2])
    fill(PyramidLevel(to_planes(crop.image), level))
    return level[1:-1, 1:-1]
