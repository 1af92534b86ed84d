"""What the training plans of both feature types share: the data, its negatives and its samples."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mixdet.backbone.weights import get_default_weights
from mixdet.data.records import ImageRecord
from mixdet.features.composite import CompositeRecord
from mixdet.training.config import TrainingConfig

# Fewer object-free images are incidental to a dataset, and more supply enough hard negatives.
_AUTO_NEGATIVE_COUNTS = range(5, 1000)


@dataclass(frozen=True, eq=False)
class TrainingPlan[Sample: CompositeRecord](ABC):
    """Everything that follows from the annotations and the config."""

    records: Sequence[ImageRecord]
    """The train and val splits."""
    labels: Sequence[str]
    config: TrainingConfig
    class_names: Sequence[str] = ()
    """All classes of the dataset, in the order of their ids. It does not affect training."""
    use_negatives: bool | None = None
    """Whether object-free images are `negative_records`. None decides by their number."""

    @cached_property
    @abstractmethod
    def tiles(self) -> list[Sample]:
        """The images and their tiles, as inference sees them."""

    @cached_property
    @abstractmethod
    def mosaics(self) -> list[Sample]:
        """The augmented samples."""

    @abstractmethod
    def get_validation_samples(self) -> list[Sample]:
        """Return the samples on which confidences and thresholds are fitted."""

    @abstractmethod
    def estimate_disk_bytes(self) -> int:
        """Return the approximate size of the work directory."""

    @cached_property
    def negative_records(self) -> frozenset[ImageRecord]:
        """The images without a box or an ignore region, subject to `use_negatives`."""
        records = frozenset(r for r in self.records if not (r.labels or len(r.ignore_regions)))
        if self.use_negatives is None:
            return records if len(records) in _AUTO_NEGATIVE_COUNTS else frozenset()
        return records if self.use_negatives else frozenset()

    @cached_property
    def budgeted_records(self) -> list[ImageRecord]:
        """The images that share the compute budget, which sets the resolution of the features.

        Negative images are exempt, up to the number of the others, so that they cost no recall.
        """
        others = [record for record in self.records if record not in self.negative_records]
        negatives = [record for record in self.records if record in self.negative_records]
        return others + negatives[len(others) :]

    @cached_property
    def negative_tiles(self) -> list[Sample]:
        """The `tiles` of `negative_records`."""
        return [tile for tile in self.tiles if tile.placements[0].record in self.negative_records]

    @cached_property
    def samples(self) -> list[Sample]:
        return [*self.tiles, *self.mosaics]

    def get_samples(self, split: str) -> list[Sample]:
        """Return the tiles and mosaics of `split`."""
        return [sample for sample in self.samples if sample.split == split]

    def get_negative_tiles(self, split: str) -> list[Sample]:
        """Return the `negative_tiles` of `split`."""
        return [tile for tile in self.negative_tiles if tile.split == split]

    def compute_cache_key(self) -> list[Any]:
        """Return, as plain values, all data and settings on which the feature cache depends."""
        config = replace(self.config, components="auto", parts=0, kernel="none")
        records = [
            [record.name, record.split, record.digest, record.exif_applied, record.labels]
            + [array.tolist() for array in (record.boxes, record.difficult, record.ignore_regions)]
            for record in self.records
        ]
        return [records, list(self.labels), config, get_default_weights(), self.use_negatives]
