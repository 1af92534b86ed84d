"""Backbone tokens, their projection to channels, and feature pyramids, by shard."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixdet.backbone.weights import fetch_weights, get_default_weights
from mixdet.data.records import ImageRecord, load_index
from mixdet.features.projection import fit_backbone_channels
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import (
    ComputedPyramids,
    StoredEncodedImages,
    write_encoded_images,
    write_shard,
)

_MIN_RECORDS_TO_SHARD = 256


def split_into_shards(records: Sequence[ImageRecord]) -> dict[int, list[ImageRecord]]:
    """Return `records` grouped by a hash of their names, so that adding one seldom moves others.

    The shard count grows with the square root of the record count: every shard is an input of
    every training job, and inputs dominate the planning time.
    """
    count = 2 ** math.ceil((len(records) // _MIN_RECORDS_TO_SHARD).bit_length() / 2)
    shards = defaultdict(list)
    for record in records:
        shards[zlib.crc32(ascii(record.name).encode()) % count].append(record)
    return dict(sorted(shards.items()))


def download_weights(*, done: Path) -> None:
    fetch_weights(get_default_weights())
    done.touch()


def encode_shard(
    *, index: Path, split: str, shard: int, features: dict[str, Any], tokens: Path
) -> None:
    encode_record = ComputedPyramids(FeatureSettings.from_config(**features)).get_encoded_image
    records = split_into_shards(load_index(index, [split]))[shard]
    write_encoded_images(tokens, ((record, encode_record(record)) for record in records))


def fit_channel_projection(
    *,
    index: Path,
    tokens: list[Path],
    labels: list[str],
    features: dict[str, Any],
    projection: Path,
) -> None:
    """Write the `projection` from backbone `tokens` to channels, fitted on the train split."""
    settings, records = FeatureSettings.from_config(**features), load_index(index, ["train"])
    fit_backbone_channels(settings, records, labels, StoredEncodedImages(tokens)).save_artifact(
        projection
    )


def compute_shard_pyramids(
    *,
    index: Path,
    split: str,
    shard: int,
    features: dict[str, Any],
    fine: bool,
    pyramids: Path,
    tokens: Path | None = None,
    projection: Path | None = None,
) -> None:
    """Write the feature `pyramids` of one `shard` of `split`."""
    settings = (
        FeatureSettings.load_artifact(projection)
        if projection
        else FeatureSettings.from_config(**features)
    )
    records = split_into_shards(load_index(index, [split]))[shard]
    encoded_images = StoredEncodedImages([tokens]) if tokens else None
    write_shard(pyramids, records, settings.with_fine_hog() if fine else settings, encoded_images)
