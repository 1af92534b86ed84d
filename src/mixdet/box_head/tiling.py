"""The token grid of an image, and its tiles where objects are too small for one backbone pass."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from mixdet.box_head.primitives import Array

MIN_OBJECT_TOKENS = 0.4
"""The side of the smallest object that the box head detects."""

_MAX_GRID_RATIO = 16
_TILE_OVERLAP, _SEAM_MARGIN = 0.25, 0.005
"""As fractions of a tile's side."""
_MAX_OBJECT_FRACTION = 0.6
_MAX_ZOOM_STEP = 3


def compute_grid_size(size: Array, token_count: Array) -> Array:
    """Return the width and height of about `token_count` tokens with the aspect ratio of `size`."""
    xp = size.__array_namespace__()
    ratio = xp.minimum(xp.max(size) / xp.min(size), _MAX_GRID_RATIO)
    short = xp.maximum(xp.round(xp.sqrt(token_count / ratio)), 2.0)
    long = xp.maximum(xp.round(token_count / short), 2.0)
    return xp.where(size[0] >= size[1], xp.stack([long, short]), xp.stack([short, long]))


class Tile(NamedTuple):
    region: np.ndarray
    """(4,) integer box in image pixels."""
    valid_region: np.ndarray
    """(4,) the region less a margin at each seam. It is unbounded at the image's borders."""
    max_size: float
    """The longest side, in image pixels, of an object that is not left to larger tiles."""

    def accepts_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (n,) mask of the `boxes` that are small enough and not cut by a seam."""
        starts, stops = boxes[:, :2], boxes[:, 2:]
        is_inside = (starts >= self.valid_region[:2]) & (stops <= self.valid_region[2:])
        return (is_inside & (stops - starts <= self.max_size)).all(axis=1)


def plan_tiles(width: int, height: int, zoom: float) -> list[Tile]:
    """Return the whole image and, if `zoom` exceeds 1, levels of overlapping tiles.

    The tiles of the last level are square where the image allows, with 1 / `zoom`² of its area.
    """
    unbounded = np.array([-np.inf, -np.inf, np.inf, np.inf])
    tiles = [Tile(np.array([0, 0, width, height]), unbounded, math.inf)]
    level_count = math.ceil(math.log(max(zoom, 1), _MAX_ZOOM_STEP))
    for level in range(1, level_count + 1):
        area = max(width * height / zoom ** (2 * level / level_count), 1)
        short = min(math.sqrt(area), width, height)
        sides = (area / short, short) if width >= height else (short, area / short)
        columns, rows = map(_split_axis, (width, height), sides, strict=True)
        for row, column in product(rows, columns):
            region, valid_region = np.array([column, row]).T.reshape(2, 4)
            tiles.append(
                Tile(region.astype(int), valid_region, _MAX_OBJECT_FRACTION * math.sqrt(area))
            )
    return tiles


def _split_axis(length: int, side: float) -> list[list[float]]:
    """Return the start, stop, valid start and valid stop of each tile along one axis."""
    side = min(math.ceil(side), length)
    count = 1 + math.ceil((length - side) / ((1 - _TILE_OVERLAP) * side))
    margin = _SEAM_MARGIN * side
    return [
        [
            start,
            start + side,
            start + margin if start else -math.inf,
            start + side - margin if start + side < length else math.inf,
        ]
        for start in np.linspace(0, length - side, count).round().tolist()
    ]
