"""Records composed from crops of other records, with their labels: tiles and mosaics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.ops import boxes as geometry
from mixdet.ops.resampling import resize_image

_GREY = 114


class CropPlacement(NamedTuple):
    """A crop of a record's image and its position in a composite. Boxes are in integer pixels."""

    record: ImageRecord
    source_box: np.ndarray
    target_box: np.ndarray

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return the source record's `boxes` in the composite's pixels, clipped to the crop."""
        _, source, target = self
        scale = np.tile(geometry.compute_sizes(target) / geometry.compute_sizes(source), 2)
        transformed = (boxes - np.tile(source[:2], 2)) * scale + np.tile(target[:2], 2)
        return transformed.clip(np.tile(target[:2], 2), np.tile(target[2:], 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class CompositeRecord(ImageRecord):
    """A tile or mosaic. Its split and path are those of the first placement's record."""

    placements: tuple[CropPlacement, ...]
    source_indices: np.ndarray
    """(n,) each object's index in its source record."""

    @staticmethod
    def from_placements(
        name: str, width: int, height: int, placements: Sequence[CropPlacement]
    ) -> CompositeRecord:
        """Return the record of a `width` x `height` image made of `placements`."""
        records = [p.record for p in placements]
        boxes = np.concatenate([p.transform_boxes(p.record.boxes) for p in placements])
        ignored = np.concatenate([p.transform_boxes(p.record.ignore_regions) for p in placements])
        visible = np.flatnonzero(geometry.compute_areas(boxes) > 0)
        labels = [label for record in records for label in record.labels]
        return CompositeRecord(
            name=name,
            path=records[0].path,
            split=records[0].split,
            width=width,
            height=height,
            exif_applied=True,
            digest="",
            boxes=boxes[visible],
            labels=tuple(labels[i] for i in visible),
            ignore_regions=ignored[geometry.compute_areas(ignored) > 0],
            placements=tuple(placements),
            source_indices=np.concatenate([np.arange(len(r.labels)) for r in records])[visible],
            difficult=np.concatenate([record.difficult for record in records])[visible],
            truncated=np.concatenate([record.truncated for record in records])[visible],
            crowd=np.concatenate([record.crowd for record in records])[visible],
        )

    @property
    def is_identity(self) -> bool:
        """Whether this is one source image, uncropped and unscaled."""
        (record, source_box, target_box), *others = self.placements
        image_box = [0, 0, record.width, record.height]
        return not others and source_box.tolist() == target_box.tolist() == image_box

    def mark_difficult(self, mask: np.ndarray) -> CompositeRecord:
        """Return a copy in which the objects in the (n,) bool `mask` are also difficult."""
        return replace(self, difficult=self.difficult | mask)

    def compose_image(self, read_pixels: Callable[[ImageRecord], np.ndarray]) -> np.ndarray:
        """Return the RGB image. `read_pixels` returns the image of a source record."""
        canvas = np.full((self.height, self.width, 3), _GREY, np.uint8)
        for record, (left, top, right, bottom), (x, y, x_stop, y_stop) in self.placements:
            crop = read_pixels(record)[top:bottom, left:right]
            canvas[y:y_stop, x:x_stop] = resize_image(crop, x_stop - x, y_stop - y)
        return canvas
