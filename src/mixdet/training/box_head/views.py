"""Views, the samples of a box head's training, and their random crops and orientations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.tiling import MIN_OBJECT_TOKENS
from mixdet.data.records import ImageRecord
from mixdet.features.composite import CompositeRecord, CropPlacement
from mixdet.ops import boxes as geometry

_MOSAIC_PROBABILITY, _MOSAIC_CENTRE_RANGE = 0.6, (0.35, 0.65)
_MAX_ZOOM, _MAX_STRETCH = 1.4, 1.15
_CONTEXT_RANGE = (1, 1.3)
"""A crop shows at least this multiple of its object's sides."""
_MIN_VISIBLE_FRACTION = 0.5


class Orientation(NamedTuple):
    """A transposition followed by flips."""

    is_transposed: bool = False
    flipped_axes: tuple[int, ...] = ()
    """Of the image array: 0 is a vertical flip, and 1 a horizontal one."""

    @property
    def is_mirrored(self) -> bool:
        """Whether it reverses handedness, unlike a rotation."""
        return (self.is_transposed + len(self.flipped_axes)) % 2 == 1


_UPRIGHT = Orientation()


@dataclass(frozen=True, eq=False, kw_only=True)
class View(CompositeRecord):
    """A composite on a token grid. Its size and boxes are those after `orientation`."""

    orientation: Orientation = _UPRIGHT

    @staticmethod
    def from_crops(
        name: str, size: Sequence[int], crops: Sequence[CropPlacement], *, is_tiled: bool
    ) -> View:
        """Return the view of `crops`, whose `size` is its width and height in tokens.

        Mostly hidden objects are difficult, and so are those left to finer tiles if `is_tiled`.
        """
        width, height = (PIXELS_PER_TOKEN * length for length in size)
        composite, full_areas = CompositeRecord.from_placements(name, width, height, crops), []
        for crop in crops:
            record, source, target = crop
            scale = geometry.compute_areas(target) / geometry.compute_areas(source)
            is_visible = geometry.compute_areas(crop.transform_boxes(record.boxes)) > 0
            full_areas += (scale * geometry.compute_areas(record.boxes[is_visible])).tolist()
        min_areas = np.maximum(
            _MIN_VISIBLE_FRACTION * np.array(full_areas),
            is_tiled * (MIN_OBJECT_TOKENS * PIXELS_PER_TOKEN) ** 2,
        )
        composite = composite.mark_difficult(geometry.compute_areas(composite.boxes) < min_areas)
        return View(**{field.name: getattr(composite, field.name) for field in fields(composite)})

    @property
    def token_boxes(self) -> np.ndarray:
        return (self.boxes / PIXELS_PER_TOKEN).astype(np.float32)

    def compose_image(self, read_pixels: Callable[[ImageRecord], np.ndarray]) -> np.ndarray:
        if self.orientation.is_transposed:
            upright = replace(self, width=self.height, height=self.width)
            image = CompositeRecord.compose_image(upright, read_pixels).swapaxes(0, 1)
        else:
            image = super().compose_image(read_pixels)
        return np.ascontiguousarray(np.flip(image, self.orientation.flipped_axes))

    def ignore_objects(self, mask: np.ndarray) -> View:
        """Return a copy whose objects in `mask` are neither positives nor any class's negatives."""
        regions = np.vstack([self.ignore_regions, self.boxes[mask]])
        return replace(self, difficult=self.difficult | mask, ignore_regions=regions)

    def apply_orientation(self, orientation: Orientation) -> View:
        """Return this upright view in `orientation`."""
        (is_transposed, axes), swap = orientation, [1, 0, 3, 2]
        width, height = (self.height, self.width) if is_transposed else (self.width, self.height)

        def orient_boxes(boxes: np.ndarray) -> np.ndarray:
            boxes = boxes[:, swap] if is_transposed else boxes
            boxes = geometry.flip_boxes(boxes, width) if 1 in axes else boxes
            return geometry.flip_boxes(boxes[:, swap], height)[:, swap] if 0 in axes else boxes

        return replace(
            self,
            width=width,
            height=height,
            boxes=orient_boxes(self.boxes),
            ignore_regions=orient_boxes(self.ignore_regions),
            orientation=orientation,
        )


def sample_orientation(
    flips: Sequence[int], rng: np.random.Generator, *, rotate: bool
) -> Orientation:
    """Return a random combination of `flips`, which are axes, and of quarter turns if `rotate`."""
    orientations = [*starmap(Orientation, product((False, True), ((), (0,), (1,), (0, 1))))]
    if not rotate:
        orientations = [o for o in orientations[:4] if set(o.flipped_axes) <= set(flips)]
    elif not flips:
        orientations = [o for o in orientations if not o.is_mirrored]
    # The base views are upright already.
    chances = np.array([0.5, *[1.0] * (len(orientations) - 1)])
    return orientations[rng.choice(len(orientations), p=chances / chances.sum())]


def sample_cells(size: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the box of a whole view of `size` pixels, or the four boxes of a mosaic."""
    if rng.random() >= _MOSAIC_PROBABILITY:
        return [np.array([0, 0, *size])]
    (x, y), (width, height) = (size * rng.uniform(*_MOSAIC_CENTRE_RANGE, 2)).astype(int), size
    return [
        np.array([left, top, right, bottom])
        for left, right in ((0, x), (x, width))
        for top, bottom in ((0, y), (y, height))
    ]


def sample_crop(
    tile: View, index: int, cell: np.ndarray, min_zoom: float, rng: np.random.Generator
) -> CropPlacement:
    """Return a crop for `cell` that contains object `index` of `tile`. Its scale is at least
    `min_zoom` times the tile's, unless the object would not fit."""
    ((record, region, target),) = tile.placements
    box, image_size = record.boxes[tile.source_indices[index]], [record.width, record.height]
    zoom = math.exp(rng.uniform(math.log(min_zoom), math.log(_MAX_ZOOM)))
    zoom *= math.sqrt(geometry.compute_areas(target) / geometry.compute_areas(region))
    scale = zoom * _MAX_STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    cell_size, box_size = geometry.compute_sizes(cell), geometry.compute_sizes(box)
    scale *= min((cell_size / (scale * box_size * rng.uniform(*_CONTEXT_RANGE))).min(), 1)
    crop_size = np.clip(np.floor(cell_size / scale), 1, image_size)
    # The crop starts anywhere that keeps it in the image and the object in it.
    low, high = np.maximum(box[2:] - crop_size, 0), np.minimum(box[:2], image_size - crop_size)
    start = np.round(low + rng.random(2) * (high - low)).clip(0, image_size - crop_size)
    target_size = np.clip(np.round(crop_size * scale), 1, cell_size).astype(int)
    corner = cell[:2] + rng.integers(cell_size - target_size + 1)
    source = np.array([*start, *(start + crop_size)], int)
    return CropPlacement(record, source, np.array([*corner, *(corner + target_size)]))
