"""The plan of a HOG model's training: scale, filter sizes, tiles and mosaics, from the labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mixdet.data.records import ImageRecord, collect_positives
from mixdet.features.channels import CELL_SIZE
from mixdet.features.composite import CompositeRecord, CropPlacement
from mixdet.features.pyramid import compute_level_sizes, count_cells
from mixdet.features.settings import FeatureSettings
from mixdet.features.tiling import ImageTile, create_all_tiles, get_tile_settings
from mixdet.modeling.mixture import MIN_WINDOW_FILL
from mixdet.ops import boxes as geometry
from mixdet.training.plan import TrainingPlan
from mixdet.utils import seeding

MAX_SCALE = 4.0
# The minimum detectable size, relative to a class's small objects. A large dataset shows how small
# objects can be, so it needs less margin and can use larger filters.
_MIN_SIZE_RATIO, _LARGE_DATASET_MIN_SIZE_RATIO = 0.5, 0.75
_TILE_MEGAPIXELS = 4.0
_LEVELS_PER_OCTAVE = 6
_DATASET_MEGAPIXELS = 600
"""The total area of the first pyramid levels of all images. It limits the filter size."""
MINED_CELLS = 3.4e6
"""The cells mined on one pyramid level in one pass, summed over images and classes."""
_LARGE_DATASET_SIZE = 2000
_MAX_MOSAICS = 300
# The size of an image in a mosaic, relative to the size that fills its quadrant.
_MOSAIC_SCALE_RANGE = (0.75, 1.0)
# The cells that exhaustive mining scans on one pyramid level, relative to `MINED_CELLS`.
_EXHAUSTIVE_BUDGET_RATIO = 4


@dataclass(frozen=True, eq=False)
class ScannerPlan(TrainingPlan[CompositeRecord]):
    """`samples` are scanned on their feature pyramids."""

    @property
    def is_large_dataset(self) -> bool:
        return len(self.records) >= _LARGE_DATASET_SIZE

    @cached_property
    def small_object_sizes(self) -> dict[str, float]:
        """The square root of each class's 10th percentile of box area, in image pixels."""
        areas = {
            name: geometry.compute_areas(collect_positives(self.records, name))
            for name in self.labels
        }
        # With `higher`, a single outlier never sets the scale, however small its class.
        return {name: math.sqrt(np.quantile(areas[name], 0.1, method="higher")) for name in areas}

    @cached_property
    def features(self) -> FeatureSettings:
        """The detector's feature settings."""
        config, small_size = self.config, min(self.small_object_sizes.values())
        # The scale that reaches the minimum size with the largest filter within the budget.
        scale_range = (
            MIN_WINDOW_FILL * np.sqrt(config.template_area) / (small_size * _MIN_SIZE_RATIO)
        )
        return FeatureSettings.from_config(
            levels_per_octave=_LEVELS_PER_OCTAVE,
            scale=min(_quantize_scale(np.clip(self._budget_scale, *scale_range)), MAX_SCALE),
            max_megapixels=_TILE_MEGAPIXELS,
            colour=config.colour,
        )

    @cached_property
    def window_sizes(self) -> dict[str, float]:
        """The square root of each class's filter area, in pixels of the first pyramid level."""
        ratio = _LARGE_DATASET_MIN_SIZE_RATIO if self.is_large_dataset else _MIN_SIZE_RATIO
        scale, size_range = self.features.scale, np.sqrt(self.config.template_area)
        return {
            label: float(np.clip(scale * (ratio * size) / MIN_WINDOW_FILL, *size_range))
            for label, size in self.small_object_sizes.items()
        }

    @cached_property
    def tiles(self) -> list[CompositeRecord]:
        """Each image whole, its tiles that have a positive, and some tiles of negative images.

        An object is positive in one tile.
        """
        by_record = {record: list(self._create_tiles(record)) for record in self.records}
        positive_tile_count = sum(len(tiles) - 1 for tiles in by_record.values())
        for record, tile in self._sample_negative_tiles(positive_tile_count):
            by_record[record].append(_crop_tile(record, tile))
        return [
            replace(tile, name=f"image {i} tile {j}")
            for i, record in enumerate(self.records)
            for j, tile in enumerate(by_record[record])
        ]

    @cached_property
    def exhaustive_tiles(self) -> frozenset[ImageRecord]:
        """The `negative_tiles` that are mined on every pyramid level: all that fit in the budget.

        Other samples are seldom mined on their largest levels, where small objects are detected.
        """
        rng = seeding.create_rng(self.config.seed, "exhaustive tiles")
        tiles = [self.negative_tiles[i] for i in rng.permutation(len(self.negative_tiles))]
        scale = get_tile_settings(self.features).scale / max(self._small_relative_size, 1)
        cell_counts = np.cumsum([t.width * t.height * (scale / CELL_SIZE) ** 2 for t in tiles])
        max_cells = _EXHAUSTIVE_BUDGET_RATIO * MINED_CELLS / len(self.labels)
        return frozenset(tiles[: np.count_nonzero(cell_counts <= max_cells)])

    @cached_property
    def mosaics(self) -> list[CompositeRecord]:
        """Mosaics within each split. They stop a model from relying on an object's position."""
        return [mosaic for split in ("train", "val") for mosaic in self._create_mosaics(split)]

    def get_validation_samples(self) -> list[CompositeRecord]:
        return self.get_samples("val")

    def get_sample_scale(self, sample: ImageRecord) -> float:
        """Return the scale of the training pyramid of `sample`.

        It is the detector's, reduced by up to 2 if the objects are large enough, or by up to 4 in
        a large dataset, whose other images supply enough small negatives. Each of
        `exhaustive_tiles` has the scale of a sample with small objects.
        """
        min_ratio = np.clip(self._budget_scale / self.features.scale, 1 / 4, 1 / 2)
        smallest = self._compute_relative_sizes(sample)[~sample.difficult].min(initial=np.inf)
        if sample in self.exhaustive_tiles:
            smallest = self._small_relative_size
        return get_tile_settings(self.features).scale * float(np.clip(1 / smallest, min_ratio, 1))

    def estimate_disk_bytes(self) -> int:
        """Return the approximate size of the feature cache."""
        total, channels = 0, self.features.channels
        for sample in self.samples:
            settings = replace(
                get_tile_settings(self.features), scale=self.get_sample_scale(sample)
            )
            total += channels.channel_count * count_cells(
                compute_level_sizes(sample.width, sample.height, settings)
            )
            total += 3 * sample.width * sample.height * (not sample.is_identity)
        return total

    @cached_property
    def _small_relative_size(self) -> float:
        """The lowest ratio of a class's small objects to its filters, on the first level."""
        ratios = (self.small_object_sizes[name] / self.window_sizes[name] for name in self.labels)
        return self.features.scale * min(ratios)

    @cached_property
    def _budget_scale(self) -> float:
        """The scale at which `budgeted_records` together have the budget's megapixels."""
        pixel_count = sum(record.width * record.height for record in self.budgeted_records)
        return math.sqrt(1e6 * _DATASET_MEGAPIXELS / pixel_count)

    def _compute_relative_sizes(self, record: ImageRecord) -> np.ndarray:
        """Return each box's first-level size over its filter's; huge for untrained classes."""
        window_sizes = np.array([self.window_sizes.get(label, 1e-9) for label in record.labels])
        return (
            np.sqrt(geometry.compute_areas(record.boxes))
            * get_tile_settings(self.features).scale
            / window_sizes
        )

    def _create_tiles(self, record: ImageRecord) -> Iterator[CompositeRecord]:
        tiles = create_all_tiles(record.width, record.height, self.features)
        # An object is assigned to the first zoom at which it is large enough, or else to the last.
        sizes = self._compute_relative_sizes(record)
        tile_indices, is_assigned = np.zeros(len(sizes), int), np.zeros(len(sizes), bool)
        for index, tile in enumerate(tiles):
            mask = tile.contains_boxes(record.boxes) & ~is_assigned
            tile_indices[mask] = index
            is_assigned |= mask & (sizes * tile.zoom[0] >= 2 * MIN_WINDOW_FILL)
        is_positive = np.isin(record.labels, self.labels) & ~record.difficult
        for index in np.union1d(0, tile_indices[is_positive]):
            sample = _crop_tile(record, tiles[index])
            yield sample.mark_difficult(tile_indices[sample.source_indices] != index)

    def _sample_negative_tiles(self, count: int) -> list[tuple[ImageRecord, ImageTile]]:
        """Return up to `count` random tiles of the negative images, each with its image."""
        candidates = [
            (record, tile)
            for record in self.records
            if record in self.negative_records
            for tile in create_all_tiles(record.width, record.height, self.features)[1:]
        ]
        rng = seeding.create_rng(self.config.seed, "negative tiles")
        indices = np.sort(rng.permutation(len(candidates))[:count])
        return [candidates[i] for i in indices]

    def _create_mosaics(self, split: str) -> Iterator[CompositeRecord]:
        negatives = set(self.negative_tiles)
        tiles = [tile for tile in self.tiles if tile.split == split and tile not in negatives]
        rng = seeding.create_rng(self.config.seed, "mosaics", split)
        count = min(round(self.config.mosaics * len(tiles)), _MAX_MOSAICS)
        for index, members in enumerate(np.resize(rng.permutation(len(tiles)), (count, 4))):
            quadrant = np.maximum([tiles[members[0]].width // 2, tiles[members[0]].height // 2], 1)
            origins = quadrant * np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
            crops = [
                _sample_placement(tiles[member], origin, quadrant, rng)
                for member, origin in zip(members, origins, strict=True)
            ]
            width, height = (2 * quadrant).tolist()
            mosaic = CompositeRecord.from_placements(
                f"{split} mosaic {index}", width, height, crops
            )
            yield mosaic.mark_difficult(self._compute_relative_sizes(mosaic) < MIN_WINDOW_FILL)


def _crop_tile(record: ImageRecord, tile: ImageTile) -> CompositeRecord:
    crop = CropPlacement(record, tile.region, np.array([0, 0, tile.width, tile.height]))
    return CompositeRecord.from_placements("", tile.width, tile.height, [crop])


def _sample_placement(
    record: ImageRecord, origin: np.ndarray, quadrant: np.ndarray, rng: np.random.Generator
) -> CropPlacement:
    """Return the image of `record`, downscaled to a random box of the `quadrant` at `origin`."""
    image_size = np.array([record.width, record.height])
    fitted_size = image_size * min((quadrant / image_size).min(), 1)
    size = np.maximum(fitted_size * rng.uniform(*_MOSAIC_SCALE_RANGE), 1).astype(int)
    start = origin + rng.integers(quadrant - size + 1)
    return CropPlacement(record, np.array([0, 0, *image_size]), np.array([*start, *(start + size)]))


def _quantize_scale(scale: float) -> float:
    """Round `scale` to a power of 2^(1/8), so that added images rarely invalidate cached tokens."""
    return 2 ** (round(8 * math.log2(scale)) / 8)
