"""The feature cache that all classes share: pixels, pyramids and statistics, in one directory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.background import BackgroundStatistics, estimate_background, sample_levels
from mixdet.features.channels import EncodedImage
from mixdet.features.composite import CompositeRecord
from mixdet.features.sources import (
    StoredEncodedImages,
    StoredPyramids,
    read_record_image,
    write_encoded_images,
    write_shard,
)
from mixdet.features.tiling import get_tile_settings
from mixdet.training.executor import ProgressExecutor
from mixdet.training.latent_svm.flips import find_oriented_classes
from mixdet.training.scanner_plan import ScannerPlan
from mixdet.utils import hdf5

_SHARD_SIZE = 16
_BACKGROUND_LEVEL_COUNT = 20


@dataclass(frozen=True)
class FeatureCache:
    encoded_images: StoredEncodedImages
    pyramids: StoredPyramids
    background: BackgroundStatistics
    oriented_classes: list[str]
    """The classes to train without flip augmentation."""

    @staticmethod
    def from_directory(directory: Path) -> FeatureCache:
        """Open the cache that `build_feature_cache` wrote to `directory`."""
        images = _open_encoded_images(directory)
        return FeatureCache(
            images,
            StoredPyramids(directory.glob("pyramids/[0-9]*.h5"), images),
            BackgroundStatistics(**hdf5.load_artifact(directory / "background.h5", "background")),
            hdf5.load_artifact(directory / "flips.h5", "flips")["oriented_classes"].tolist(),
        )


def build_feature_cache(
    plan: ScannerPlan, directory: Path, executor: ProgressExecutor
) -> FeatureCache:
    """Compute the cache files of `plan` that `directory` lacks, and return the cache."""
    _encode_samples("Encoding images", plan.tiles, read_record_image, directory / "tiles", executor)
    read_tile = _open_encoded_images(directory).read_pixels
    _encode_samples("Encoding mosaics", plan.mosaics, read_tile, directory / "mosaics", executor)
    images, train = _open_encoded_images(directory), plan.get_samples("train")
    features = get_tile_settings(plan.features)

    def write_pyramids(path: Path, shard: Sequence[CompositeRecord]) -> None:
        scales = {sample.name: plan.get_sample_scale(sample) for sample in shard}
        write_shard(path, shard, features, images, scales)

    step = "Computing feature pyramids"
    write_missing_shards(step, write_pyramids, plan.samples, directory / "pyramids", executor)
    if not (path := directory / "background.h5").exists():
        pyramids = StoredPyramids(directory.glob("pyramids/[0-9]*.h5"))
        levels = sample_levels(train, pyramids, _BACKGROUND_LEVEL_COUNT)
        background = estimate_background(levels, features.channels.appearance_mask)
        hdf5.save_artifact(path, "background", vars(background))
    if not (path := directory / "flips.h5").exists():
        labels = find_oriented_classes(plan.tiles, images, plan.config.seed)
        hdf5.save_artifact(path, "flips", {"oriented_classes": np.array(labels, object)})
    return FeatureCache.from_directory(directory)


def _open_encoded_images(directory: Path) -> StoredEncodedImages:
    return StoredEncodedImages(
        [*directory.glob("tiles/[0-9]*.h5"), *directory.glob("mosaics/[0-9]*.h5")]
    )


def _encode_samples(
    step: str,
    samples: Sequence[CompositeRecord],
    read_image: Callable[[ImageRecord], np.ndarray],
    directory: Path,
    executor: ProgressExecutor,
) -> None:
    """Store the pixels of each sample that is not a whole image in `directory`."""

    def write_encodings(path: Path, shard: Sequence[CompositeRecord]) -> None:
        read_cached = lru_cache(1)(read_image)  # The tiles of one image are consecutive.
        images = (
            (sample, sample.compose_image(read_cached)) for sample in executor.track_items(shard)
        )
        write_encoded_images(path, ((key, EncodedImage(image)) for key, image in images))

    write_missing_shards(step, write_encodings, samples, directory, executor)


def write_missing_shards[Sample](
    step: str,
    write_file: Callable[[Path, Sequence[Sample]], None],
    samples: Sequence[Sample],
    directory: Path,
    executor: ProgressExecutor,
) -> None:
    """Call `write_file` for each shard of `samples` that `directory` lacks."""

    def write_if_missing(start: int) -> None:
        if not (path := directory / f"{start}.h5").exists():
            write_file(path, samples[start : start + _SHARD_SIZE])

    executor.map_items(step, write_if_missing, range(0, len(samples), _SHARD_SIZE))
