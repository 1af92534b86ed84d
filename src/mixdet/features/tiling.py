"""Tiling (sliced inference): an image of any size as a pyramid of tiles of bounded size.

The first zoom level is one tile that shows the whole image. Finer levels are grids of overlapping
tiles, for objects that are too small for the coarser levels. A zoom is tile pixels per image pixel.
"""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from mixdet.features.settings import FeatureSettings
from mixdet.ops.resampling import resize_image

# In pixels of the first pyramid level. A box within the margin of a seam may be truncated.
_TILE_OVERLAP, _SEAM_MARGIN = 256, 12
_MAX_OVERLAP_FRACTION = 1 / 4
# A zoom level this close to the native zoom is merged into it.
_MIN_ZOOM_STEP = 1.2
# In tile pixels, and in squared grey levels.
_DETAIL_BLOCK_SIZE, _DETAIL_NOISE_VARIANCE = 32, 16


class ImageTile(NamedTuple):
    """A region of an image, resized to `width` x `height` pixels."""

    region: np.ndarray
    """(4,) integer box in image pixels."""
    width: int
    height: int
    valid_region: np.ndarray
    """(4,) the region less a margin at each seam. It is unbounded at the image's borders."""

    @property
    def zoom(self) -> np.ndarray:
        """(4,) tile pixels per image pixel, along x, y, x and y."""
        return np.tile([self.width, self.height] / (self.region[2:] - self.region[:2]), 2)

    def crop_region(self, image: np.ndarray) -> np.ndarray:
        """Return the pixels of `region` at the resolution of `image`."""
        left, top, right, bottom = self.region.tolist()
        return np.ascontiguousarray(image[top:bottom, left:right])

    def extract_pixels(self, image: np.ndarray) -> np.ndarray:
        """Return the tile's (height, width, 3) pixels, cropped from `image` and resized."""
        crop = self.crop_region(image)
        has_size = crop.shape[:2] == (self.height, self.width)
        return crop if has_size else resize_image(crop, self.width, self.height)

    def map_to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (n, 4) `boxes` from tile pixels to image pixels."""
        return boxes / self.zoom + np.tile(self.region[:2], 2) if len(boxes) else boxes

    def contains_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (n,) mask of the `boxes`, in image pixels, that lie in `valid_region`."""
        low, high = self.valid_region[:2], self.valid_region[2:]
        return np.all((boxes[:, :2] >= low) & (boxes[:, 2:] <= high), axis=1)


class ZoomLevel(NamedTuple):
    zoom: float
    tiles: list[ImageTile]
    is_required: bool
    """Whether the level is always scanned: it is the first, or the training data needed it."""


def get_tile_settings(settings: FeatureSettings) -> FeatureSettings:
    """Return the `settings` for a tile, which is already downscaled and bounded."""
    return replace(settings, scale=max(settings.scale, 1), max_megapixels=math.inf)


def get_native_zoom(settings: FeatureSettings) -> float:
    """Return the zoom at which a tile's pyramid has the model's own scale."""
    return min(settings.scale, 1)


def plan_zoom_levels(
    width: int,
    height: int,
    settings: FeatureSettings,
    reference_megapixels: float | None = None,
    magnification: float = 1,
) -> list[ZoomLevel]:
    """Return the zoom levels of an image, from the whole image to `magnification` x native zoom.

    An image that exceeds `settings.max_megapixels` is taken for a training image at a higher
    resolution: its required levels are those of the same image at `reference_megapixels`.
    """
    native, scale = get_native_zoom(settings), max(settings.scale, 1)
    max_side = 1e3 * math.sqrt(settings.max_megapixels) / scale
    overlap = min(_TILE_OVERLAP / scale, _MAX_OVERLAP_FRACTION * max_side)
    required = fitting = min(native, max_side / math.sqrt(width * height))
    if fitting < native and reference_megapixels:
        required = native * math.sqrt(1e6 * reference_megapixels / (width * height))
        if required > max(1.01 * fitting, native / _MIN_ZOOM_STEP):
            required = native
        elif required < _MIN_ZOOM_STEP * fitting:
            required = min(required, fitting)
    finest = magnification * native
    zooms = [min(fitting, required, finest)]
    for stop in (min(required, finest), min(native, finest), finest):
        if level_count := math.ceil(math.log2(stop / zooms[-1])):
            zooms += np.geomspace(zooms[-1], stop, 1 + level_count)[1:].tolist()

    def create_tiles(zoom: float) -> list[ImageTile]:
        max_length = max_side / zoom if zoom > fitting else math.inf
        columns, rows = (
            _split_axis(length, max_length, overlap / zoom, _SEAM_MARGIN / scale / zoom)
            for length in (width, height)
        )
        tiles = []
        for row, column in product(rows, columns):
            region, valid_region = np.array([column, row]).T.reshape(2, 4)
            size = np.maximum(np.round(zoom * (region[2:] - region[:2])), 1)
            tiles.append(ImageTile(region.astype(int), int(size[0]), int(size[1]), valid_region))
        return tiles

    return [ZoomLevel(zoom, create_tiles(zoom), zoom <= required) for zoom in zooms]


def create_all_tiles(width: int, height: int, settings: FeatureSettings) -> list[ImageTile]:
    """Return the tiles of all zoom levels up to the native one, the whole image first."""
    return [tile for level in plan_zoom_levels(width, height, settings) for tile in level.tiles]


def measure_detail(pixels: np.ndarray) -> float:
    """Return the highest ratio, in any block of RGB `pixels`, of the finest Laplacian band's
    energy to the next band's. Photographs exceed 2.5, and fall below 0.7 when enlarged 4 times.
    """
    grey: np.ndarray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    energies = []
    grid_size = [max(length // _DETAIL_BLOCK_SIZE, 1) for length in grey.shape[::-1]]
    for _ in range(2):
        halved = cv2.pyrDown(grey)
        band = grey - cv2.pyrUp(halved, dstsize=grey.shape[::-1])
        energies.append(cv2.resize(band**2, grid_size, interpolation=cv2.INTER_AREA))
        grey = halved
    return float(np.max(energies[0] / (energies[1] + _DETAIL_NOISE_VARIANCE)))


def _split_axis(length: int, max_length: float, overlap: float, margin: float) -> list[list[float]]:
    """Return the start, stop, valid start and valid stop of each tile along one axis."""
    count = 1 if length <= max_length else math.ceil((length - overlap) / (max_length - overlap))
    step = (length - overlap) / count
    return [
        [
            start := round(i * step),
            stop := round((i + 1) * step + overlap),
            start + margin if i else -math.inf,
            stop - margin if i < count - 1 else math.inf,
        ]
        for i in range(count)
    ]
