"""Inference with a box head: preprocess, propose, refine, score and postprocess each tile."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixdet.backbone.tokens import encode_pixels
from mixdet.box_head.flip_averaging import average_flipped
from mixdet.box_head.model import BoxHead
from mixdet.box_head.parts import rescore_with_parts
from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.scoring import NMS_IOU, BoxCandidates, suppress_candidates
from mixdet.box_head.tiling import Tile, plan_tiles
from mixdet.detections import Detections
from mixdet.graph.runtime import Graph
from mixdet.modeling.mixture import Mixture
from mixdet.ops.nms import find_unique_objects
from mixdet.utils.threads import get_thread_budget

NO_BOXES = np.zeros((0, 4), np.float32)

# A tile is enlarged at most this much, which bounds the tile count in proportion to the image.
_MAX_UPSCALING = 8
_MIN_TILING_ZOOM = 1.2


class BoxHeadInference:
    """Detects the classes of `mixtures` among the boxes of `head`."""

    def __init__(
        self, mixtures: Sequence[Mixture], head: BoxHead, cache_tokens: bool = False
    ) -> None:
        from mixdet.box_head import graph  # onnx is slow to import.

        self._mixtures, self._head, self._cache_tokens = mixtures, head, cache_tokens
        self.preprocessing = Graph(graph.serialise_preprocessing, head)
        self.description = Graph(graph.serialise_description, head)
        self.scoring = Graph(graph.serialise_scoring, head, mixtures)
        token_side = head.image_side / (head.zoom * math.sqrt(head.token_count))
        self.min_sizes = [float(m.training["min_tokens"] * token_side) for m in mixtures]
        """The side in pixels of each class's smallest object, in an image of the training size."""
        self.min_size_limit = max(self.min_sizes) / token_side * PIXELS_PER_TOKEN / _MAX_UPSCALING
        self.feature_names = ["hog", *["colour"] * head.colour, "learnt"]
        self.backbone = head.weights, head.layers.tolist()

    def fits(self, width: int, height: int) -> bool:
        """Every image is resized to the token grid, so any size fits."""
        return True

    def detect_objects(
        self,
        image: np.ndarray,
        thresholds: Sequence[float],
        min_size: float | None,
        iou: float | None,
        *,
        parts: bool,
    ) -> Detections:
        """Return the detections in `image` above each class's entry of `thresholds`."""
        (height, width), iou = image.shape[:2], NMS_IOU if iou is None else iou
        parts = parts and any(mixture.part_rescorer for mixture in self._mixtures)
        by_tile = [
            self._detect_in_tile(image, tile, thresholds, iou, parts=parts)
            for tile in plan_tiles(width, height, self._choose_zoom(width, height, min_size))
        ]
        return by_tile[0] if len(by_tile) == 1 else self._merge_tiles(by_tile, iou)

    def _merge_tiles(self, by_tile: Sequence[Detections], iou: float) -> Detections:
        """Return the detections of all tiles, without duplicates and parts of better boxes.

        A model without tiling keeps the default detections of the first tile, the whole image.
        """
        by_class = []
        for mixture in self._mixtures:
            whole, *others = (
                tile[np.array(tile.labels, object) == mixture.label] for tile in by_tile
            )
            is_kept = (whole.scores > mixture.threshold) & (self._head.zoom == 1)
            kept, rest = whole[is_kept], Detections.merge_ranked([whole[~is_kept], *others])
            priorities = np.append(kept.scores + 1, rest.scores)
            rows = find_unique_objects(np.vstack([kept.boxes, rest.boxes]), priorities, iou)
            by_class += [kept, rest[rows[rows >= len(kept)] - len(kept)]]
        return Detections.merge_ranked(by_class)

    def _choose_zoom(self, width: int, height: int, min_size: float | None) -> float:
        """Return the zoom that reaches `min_size`, or else that of the training images.

        A smaller image is taken for a part of a training image, and so has fewer tiles.
        """
        relative_side = math.sqrt(width * height) / self._head.image_side
        if min_size is None:
            zoom = self._head.zoom * min(relative_side, 1)
        else:
            zoom = self._head.zoom * relative_side * max(self.min_sizes) / min_size
        return zoom if zoom >= _MIN_TILING_ZOOM else 1

    def _detect_in_tile(
        self, image: np.ndarray, tile: Tile, thresholds: Sequence[float], iou: float, *, parts: bool
    ) -> Detections:
        left, top, right, bottom = tile.region.tolist()
        values = self.preprocessing.run(
            {"image": image[top:bottom, left:right]}, get_thread_budget()
        )
        values = self._score_pixels(values | {"iou": np.array(iou, np.float32)})
        if parts:
            values |= self._rescore_candidates(values)
        elif self._head.flip_averaging:
            flipped = self._score_pixels(values | {"pixels": values["pixels"][:, ::-1]})
            values |= average_flipped(values, flipped)
        classes, origin = values["class_indices"], np.array([left, top] * 2, float)
        detections = Detections(
            values["boxes"] + origin,
            values["scores"].astype(float),
            [self._mixtures[index].label for index in classes],
            [boxes + origin for boxes in values.get("parts", [NO_BOXES] * len(classes))],
        )
        is_kept = (detections.scores > np.take(thresholds, classes)) & tile.accepts_boxes(
            detections.boxes
        )
        return Detections.merge_ranked([detections[is_kept]])

    def _score_pixels(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return `values` with the outputs of the stages that follow preprocessing."""
        thread_count, backbone = get_thread_budget(), self._head.backbone_config
        tokens = encode_pixels(backbone, values["pixels"], thread_count, cached=self._cache_tokens)
        values = values | {"tokens": tokens, "extra_boxes": NO_BOXES}
        values |= self.description.run(values, thread_count)
        return values | self.scoring.run(values)

    def _rescore_candidates(self, values: dict[str, np.ndarray]) -> dict[str, Any]:
        """Return the scoring graph's detections as they are with parts, and their `parts`."""
        candidates = BoxCandidates(*(values[f"candidate_{name}"] for name in BoxCandidates._fields))
        candidates, parts = rescore_with_parts(candidates, self._mixtures, values["pixels"])
        weights = np.array([mixture.get_calibration_weights() for mixture in self._mixtures])
        kept = suppress_candidates(candidates, weights, values["grid_size"], values["iou"])
        grid_size, image_size = values["grid_size"], values["image_size"]
        scale = np.tile(image_size / (PIXELS_PER_TOKEN * grid_size), 2)
        return {
            "boxes": kept.scale_boxes(grid_size, image_size),
            "scores": kept.confidences,
            "class_indices": kept.class_indices,
            "parts": [boxes * scale for boxes in parts[kept.rows]],
        }
