"""The plan of a box head's training: its token grid, tiles and augmented views."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.box_head.tiling import MIN_OBJECT_TOKENS, Tile, compute_grid_size, plan_tiles
from mixdet.data.records import ImageRecord
from mixdet.features.channels import EncodedImage
from mixdet.features.composite import CropPlacement
from mixdet.features.sources import read_record_image
from mixdet.ops import boxes as geometry
from mixdet.training.box_head.views import View, sample_cells, sample_crop, sample_orientation
from mixdet.training.latent_svm.flips import find_oriented_classes
from mixdet.training.plan import TrainingPlan
from mixdet.utils import seeding

BATCH_SIZE = 4

_SMALL_OBJECT_TOKENS = 2.0
"""The side of a small object for which the token count is chosen, within its limits."""
_MIN_UNTILED_FRACTION, _TILED_TOKENS = 1 / 70, 0.8
"""If small objects span less than that fraction of an image, tiles enlarge them to those tokens."""
_PLANNED_VIEWS_PER_IMAGE = 1.3
_MIN_ZOOM_RANGE = (0.4, 0.8)
"""Augmentation shrinks small objects to one token, by a factor in this range."""


@dataclass(frozen=True, eq=False)
class BoxHeadPlan(TrainingPlan[View]):
    """`tiles` are the base views, as inference sees them, and `mosaics` the augmented views."""

    @cached_property
    def small_fractions(self) -> dict[str, float]:
        """Each class's 10th percentile of a box's side over its image's side."""
        fractions: dict[str, list[float]] = {label: [] for label in self.labels}
        for record in self.records:
            for label in fractions.keys() & record.labels:
                areas = geometry.compute_areas(record.get_positives(label))
                fractions[label] += np.sqrt(areas / (record.width * record.height)).tolist()
        return {name: float(np.quantile(f, 0.1, method="higher")) for name, f in fractions.items()}

    @cached_property
    def small_fraction(self) -> float:
        return min(self.small_fractions.values())

    @cached_property
    def image_side(self) -> float:
        return math.sqrt(np.median([r.width * r.height for r in self.budgeted_records]))

    def get_min_tokens(self, label: str) -> float:
        """Return the side of the smallest detected object of `label`: half a small one's."""
        small_tokens = self.small_fractions[label] * math.sqrt(self.token_count) * self.zoom
        return max(small_tokens / 2, MIN_OBJECT_TOKENS)

    @cached_property
    def oriented_classes(self) -> set[str]:
        """The classes that are not trained on mirror images. `auto` reads some of their boxes."""
        if self.config.flip != "auto":
            return set(self.labels) if self.config.flip == "none" else set()
        oriented = find_oriented_classes(
            self.records, lambda record: EncodedImage(read_record_image(record)), self.config.seed
        )
        return set(oriented)

    @cached_property
    def token_count(self) -> int:
        """The number of tokens of an image or tile, in steps of 48 so that caches stay valid."""
        low, high = self.config.token_limits
        view_count = _PLANNED_VIEWS_PER_IMAGE * len(self.budgeted_records)
        count = (_SMALL_OBJECT_TOKENS / self.small_fraction) ** 2
        # Tiny objects override the budget, since more tokens cost less than tiles.
        count = max(
            min(count, self.config.dataset_tokens / view_count),
            (_TILED_TOKENS / self.small_fraction) ** 2,
        )
        return int(np.clip(48 * round(count / 48), low, high))

    @cached_property
    def zoom(self) -> float:
        """The side of an image over that of its smallest tiles; 1 if it is not tiled."""
        small_tokens = self.small_fraction * math.sqrt(self.token_count)
        is_tiled = self.small_fraction < _MIN_UNTILED_FRACTION
        return _TILED_TOKENS / small_tokens if is_tiled else 1.0

    @cached_property
    def grid_size(self) -> np.ndarray:
        """The float32 width and height in tokens of every view. Images are stretched to it."""
        ratio = np.median([record.width / record.height for record in self.budgeted_records])
        return compute_grid_size(np.array([ratio, 1], np.float32), self.token_count)

    @cached_property
    def grid_shape(self) -> tuple[int, int]:
        return int(self.grid_size[1]), int(self.grid_size[0])

    @cached_property
    def tiles(self) -> list[View]:
        """Each image whole, its tiles that have an object, and as many tiles of negative images."""
        crops = [
            (record, index, self._create_crop(record, tile.region), tile)
            for record in self.records
            for index, tile in enumerate(plan_tiles(record.width, record.height, self.zoom))
        ]
        is_whole = np.array([index == 0 for _, index, _, _ in crops])
        is_kept = is_whole | [self._has_object(view, tile) for *_, view, tile in crops]
        negatives = np.flatnonzero(~is_whole & [crop[0] in self.negative_records for crop in crops])
        rng = seeding.create_rng(self.config.seed, "negative tiles")
        is_kept[rng.permutation(negatives)[: np.sum(is_kept & ~is_whole)]] = True
        return [replace(crops[i][2], name=f"tile {i}") for i in np.flatnonzero(is_kept)]

    @cached_property
    def mosaics(self) -> list[View]:
        """Rescaled crops and mosaics within each split, for the rest of the token budget."""
        negatives = set(self.negative_tiles)
        tiles = [tile for tile in self.tiles if tile not in negatives]
        ratio = self.config.dataset_tokens / (self.token_count * len(tiles)) - 1
        ratio = float(np.clip(ratio, *self.config.view_ratio_limits))
        return [
            view
            for split in ("train", "val")
            for view in self._augment_views([t for t in tiles if t.split == split], ratio)
        ]

    @cached_property
    def class_weights(self) -> dict[str, float]:
        """The weight of an object of each class: its class's box count to the power -1/2, with a
        mean of 1 over the objects."""
        counts = Counter(label for record in self.records for label in record.labels)
        total = sum(counts[label] for label in self.labels)
        scale = total / sum(math.sqrt(counts[label]) for label in self.labels)
        return {label: scale / math.sqrt(counts[label]) for label in self.labels}

    def get_object_weights(self, view: ImageRecord) -> np.ndarray:
        """Return the (n,) weights of the boxes of `view`: 0 if difficult or of another class."""
        weights = np.array([self.class_weights.get(label, 0) for label in view.labels])
        return weights * ~view.difficult

    def get_class_indices(self, view: View) -> np.ndarray:
        """Return the (n,) index in `labels` of each box's class, or -1 if it is not among them."""
        indices = {label: index for index, label in enumerate(self.labels)}
        return np.array([indices.get(label, -1) for label in view.labels], int)

    @cached_property
    def step_count(self) -> int:
        """The number of optimiser steps: a fixed cost, within a range of passes over the views."""
        low, high = (len(self.samples) * epochs / BATCH_SIZE for epochs in self.config.epoch_limits)
        return round(np.clip(self.config.step_tokens / (BATCH_SIZE * self.token_count), low, high))

    def select_views(self, *, refit: bool) -> list[View]:
        """Return the views that training reads. Only a `refit` needs val's augmented ones."""
        return (
            self.samples if refit else [*self.get_samples("train"), *self.get_validation_samples()]
        )

    def get_validation_samples(self) -> list[View]:
        return [tile for tile in self.tiles if tile.split == "val"]

    def estimate_disk_bytes(self) -> int:
        pixel_bytes = 3 * PIXELS_PER_TOKEN**2 * self.token_count * len(self.samples)
        return round(1.1 * (self.estimate_token_bytes() + pixel_bytes))

    def estimate_token_bytes(self) -> int:
        return 2 * 384 * len(self.config.layers) * self.token_count * len(self.samples)

    def _has_object(self, view: View, tile: Tile) -> bool:
        boxes = view.placements[0].record.boxes[view.source_indices]
        return bool((self.get_object_weights(view) * tile.accepts_boxes(boxes)).any())

    def _create_crop(self, record: ImageRecord, region: np.ndarray) -> View:
        height, width = PIXELS_PER_TOKEN * np.array(self.grid_shape)
        crop = CropPlacement(record, region, np.array([0, 0, width, height]))
        return View.from_crops("", self.grid_shape[::-1], [crop], is_tiled=self.zoom > 1)

    def _augment_views(self, tiles: Sequence[View], ratio: float) -> Iterator[View]:
        """Yield `ratio` views for each of `tiles`, which share a split. Each crop is placed around
        a random object, more often of a rare class."""
        weights = [self.get_object_weights(tile) for tile in tiles]
        anchors = [(t, i) for t, w in zip(tiles, weights, strict=True) for i in np.flatnonzero(w)]
        if not anchors:
            return
        chances = np.concatenate([w[w > 0] / np.sqrt(np.count_nonzero(w) or 1) for w in weights])
        chances, split = chances / chances.sum(), tiles[0].split
        rng = seeding.create_rng(self.config.seed, "views", split)
        small_tokens = self.small_fraction * math.sqrt(self.token_count) * self.zoom
        min_zoom = float(np.clip(1 / small_tokens, *_MIN_ZOOM_RANGE))
        flips = [] if self.oriented_classes >= set(self.labels) else [1]
        flips += [0] * (self.config.flip == "both")
        for index in range(round(ratio * len(tiles))):
            orientation = sample_orientation(flips, rng, rotate=self.config.rotate)
            shape = self.grid_shape[:: 1 if orientation.is_transposed else -1]
            cells = sample_cells(PIXELS_PER_TOKEN * np.array(shape), rng)
            chosen = [anchors[i] for i in rng.choice(len(anchors), len(cells), p=chances)]
            crops = [
                sample_crop(tile, object_index, cell, min_zoom, rng)
                for (tile, object_index), cell in zip(chosen, cells, strict=True)
            ]
            view = View.from_crops(f"{split} view {index}", shape, crops, is_tiled=self.zoom > 1)
            if orientation.is_mirrored:
                view = view.ignore_objects(np.isin(view.labels, list(self.oriented_classes)))
            yield view.apply_orientation(orientation)
