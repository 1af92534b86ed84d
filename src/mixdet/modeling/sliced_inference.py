"""Sliced inference: detection in the tiles of an image's zoom levels, merged into one list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixdet.detections import Detections
from mixdet.features.settings import FeatureSettings
from mixdet.features.tiling import (
    ImageTile,
    ZoomLevel,
    get_native_zoom,
    get_tile_settings,
    measure_detail,
)
from mixdet.modeling.mixture import MIN_WINDOW_FILL, Mixture
from mixdet.ops import boxes as geometry
from mixdet.ops.nms import DUPLICATE_IOU, apply_nms, convert_iou_to_ioa, find_unique_objects

SMALL_OBJECT_FACTOR = 2
"""An object under this many times a zoom level's minimum size is trained at the next level."""

_PART_IOA, _STRONG_CONFIDENCE = 0.7, 0.8
# A tile is worth scanning if it is sharp, or if the image has any detail at full resolution.
_MIN_TILE_DETAIL, _MIN_IMAGE_DETAIL = 2.5, 0.7


@dataclass(frozen=True)
class SlicedInference:
    """Runs `detect_tile` on the tiles of an image. Each finer level adds only small objects."""

    mixtures: Sequence[Mixture]
    settings: FeatureSettings
    detect_tile: Callable[[np.ndarray], Detections]
    confident_scores: np.ndarray
    """(classes,) the default thresholds. `detect_tile` must report all that score higher."""
    iou: float | None = None
    """Boxes of a class from two tiles or levels are duplicates above it. None is the default."""

    def detect_objects(
        self, image: np.ndarray, levels: Sequence[ZoomLevel], min_size: float | None
    ) -> Detections:
        """Return the detections in `image`, in its pixels.

        Without `min_size`, a level that is not required is scanned only if the coarser ones found
        a small object or nothing, and only in its tiles that have fine detail. Its many windows add
        false positives, so it counts only if it adds a detection of high confidence.
        """
        coarser, *finer_levels = levels
        detections = self._scan_tiles(image, coarser.tiles)
        for level in finer_levels:
            # In image pixels, for each class at the last level that was scanned.
            scale = get_tile_settings(self.settings).scale * coarser.zoom
            windows = np.array([mixture.min_window_size for mixture in self.mixtures]) / scale
            small_sizes = SMALL_OBJECT_FACTOR * MIN_WINDOW_FILL * windows
            is_small = self._is_smaller(detections, small_sizes)[self._is_confident(detections)]
            is_default = level.is_required or is_small.any() or not len(is_small)
            if level.zoom > get_native_zoom(self.settings):
                is_default = False
                max_sizes = windows * (MIN_WINDOW_FILL * windows > (min_size or 0))
            else:
                # Confidences are lowered below the size of the class's small training objects.
                trained = [
                    m.refinement.small_object_size if m.refinement else 0 for m in self.mixtures
                ]
                max_sizes = np.maximum(small_sizes, np.divide(trained, coarser.zoom))
            if not (is_default or min_size):
                break
            is_optional = not (level.is_required or min_size)
            added = self._scan_tiles(image, level.tiles, max_sizes, needs_detail=is_optional)
            merged, added = self._merge_levels(detections, added, can_replace=is_default)
            if not is_optional or self._is_confident(added, _STRONG_CONFIDENCE).any():
                detections = merged
            coarser = level
        return detections

    def _scan_tiles(
        self,
        image: np.ndarray,
        tiles: Sequence[ImageTile],
        max_sizes: np.ndarray | None = None,
        *,
        needs_detail: bool = False,
    ) -> Detections:
        """Return one level's detections that are under their class's entry of `max_sizes`."""
        by_tile = []
        for tile in tiles:
            pixels = tile.extract_pixels(image)
            is_sharp = not needs_detail or measure_detail(pixels) > _MIN_TILE_DETAIL
            if not (is_sharp or measure_detail(tile.crop_region(image)) > _MIN_IMAGE_DETAIL):
                continue
            detections = self.detect_tile(pixels)
            boxes, parts = tile.map_to_image(detections.boxes), detections.parts
            detections = replace(detections, boxes=boxes, parts=[*map(tile.map_to_image, parts)])
            if max_sizes is None:
                return detections
            by_tile.append(
                detections[tile.contains_boxes(boxes) & self._is_smaller(detections, max_sizes)]
            )
        merged = Detections.merge_ranked(by_tile)
        class_indices, kept = self._get_class_indices(merged), []
        for index, mixture in enumerate(self.mixtures):
            rows = np.flatnonzero(class_indices == index)
            boxes, scores = merged.boxes[rows], merged.scores[rows]
            if mixture.refinement or self.iou is not None:
                kept.append(rows[find_unique_objects(boxes, scores, self._duplicate_iou)])
            else:
                kept.append(rows[apply_nms(boxes, scores)])
        return merged[np.sort(np.concatenate(kept))]

    def _merge_levels(
        self, coarse: Detections, fine: Detections, can_replace: bool
    ) -> tuple[Detections, Detections]:
        """Return the merged detections, and those of `fine` that are not parts or duplicates.

        A better `fine` box replaces its duplicate if that is not confident, or if `can_replace`.
        """
        rows, others, _, iou, ioa = geometry.find_overlaps(fine.boxes, coarse.boxes)
        same_class = self._get_class_indices(fine)[rows] == self._get_class_indices(coarse)[others]
        is_duplicate = same_class & (iou > self._duplicate_iou)
        is_part = same_class & (ioa > max(_PART_IOA, convert_iou_to_ioa(self._duplicate_iou)))
        is_protected = self._is_confident(coarse)[others] & ~(is_duplicate & can_replace)
        coarse_wins = is_protected | (coarse.scores[others] >= fine.scores[rows])
        keep_fine, keep_coarse = np.ones(len(fine), bool), np.ones(len(coarse), bool)
        keep_fine[rows[coarse_wins & (is_duplicate | is_part)]] = False
        keep_coarse[others[is_duplicate & keep_fine[rows]]] = False
        return Detections.merge_ranked([coarse[keep_coarse], fine[keep_fine]]), fine[keep_fine]

    @property
    def _duplicate_iou(self) -> float:
        return DUPLICATE_IOU if self.iou is None else self.iou

    def _get_class_indices(self, detections: Detections) -> np.ndarray:
        return replace(detections, classes=[mixture.label for mixture in self.mixtures]).class_ids

    def _is_confident(self, detections: Detections, min_confidence: float = 0) -> np.ndarray:
        minima = [min_confidence if mixture.refinement else -np.inf for mixture in self.mixtures]
        thresholds = np.maximum(self.confident_scores, minima)
        return detections.scores > thresholds[self._get_class_indices(detections)]

    def _is_smaller(self, detections: Detections, sizes: np.ndarray) -> np.ndarray:
        areas = geometry.compute_areas(detections.boxes)
        return areas < sizes[self._get_class_indices(detections)] ** 2
