"""Obtaining a dataset, and indexing it into the manifest from which jobs are planned."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from mixdet.data.download import fetch_archives
from mixdet.data.read import read_dataset
from mixdet.data.records import SPLITS, ImageRecord, save_index
from mixdet.data.statistics import find_classes_with_enough_boxes, find_training_error
from mixdet.data.synthetic import write_scenes
from mixdet.errors import InputError
from mixdet.experiments.stages.features import split_into_shards
from mixdet.features.pyramid import compute_level_sizes, count_cells
from mixdet.features.settings import FeatureSettings
from mixdet.training.task import find_trainable_classes
from mixdet.utils.files import write_atomically
from mixdet.utils.hashing import compute_digest

logger = logging.getLogger(__name__)


class ShardSummary(TypedDict):
    """A shard's image count, the total and largest size of its pyramids, and its content hash."""

    images: int
    total_bytes: int
    max_bytes: int
    digest: str


class ClassSummary(TypedDict):
    """The images and boxes of one class in one split."""

    images: int
    positives: int
    digest: str


class DatasetManifest(TypedDict):
    trainable: list[str]
    skipped: dict[str, str]
    """The reason for each class that is not trainable."""
    detector_skipped: dict[str, str]
    """The same for `mixdet train`, which also skips classes with too small or thin boxes."""
    class_names: list[str]
    """In the order of the dataset's class ids."""
    external_directories: list[str]
    """Those that hold images outside the dataset's root."""
    shards: dict[str, dict[str, ShardSummary]]
    """By split and shard index."""
    classes: dict[str, dict[str, ClassSummary]]
    """By label and split."""


def generate_scenes(*, directory: Path, seed: int, train: int, val: int, test: int) -> None:
    write_scenes(directory, seed=seed, train=train, val=val, test=test)


def download_dataset(*, archives: dict[str, str], directory: Path, done: Path) -> None:
    fetch_archives(archives, directory)
    done.touch()


def index_dataset(
    *,
    path: Path,
    skip_broken: bool,
    features: dict[str, Any],
    source_digest: str,
    index: Path,
    manifest: Path,
) -> None:
    """Read the dataset at `path`, and write its records to `index` and sizes to `manifest`."""
    dataset = read_dataset(path, skip_broken=skip_broken)
    dataset.raise_if_broken()
    if reason := find_training_error(dataset):
        raise InputError(f"{path}: {reason}")
    for issue in dataset.issues:
        logger.warning("%s", issue)
    save_index(index, dataset.pictures)
    settings = FeatureSettings.from_config(**features)
    content = build_manifest(dataset.pictures, dataset.class_names, dataset.root, settings)
    with write_atomically(manifest) as temporary_path:
        text = json.dumps({**content, "source_digest": source_digest}, indent=1)
        temporary_path.write_text(text, encoding="utf-8")


def build_manifest(
    records: Sequence[ImageRecord], class_names: list[str], root: Path, settings: FeatureSettings
) -> DatasetManifest:
    """Return the sizes and content hashes of the shards and classes of `records`."""
    trainable, skipped = find_classes_with_enough_boxes(records)
    shards: dict[str, dict[str, ShardSummary]] = {}
    labels = sorted({label for record in records for label in record.labels})
    classes: dict[str, dict[str, ClassSummary]] = {label: {} for label in labels}
    for split in SPLITS:
        members = [record for record in records if record.split == split]
        shards[split] = {
            str(index): _summarize_shard(shard, settings)
            for index, shard in split_into_shards(members).items()
        }
        by_label = defaultdict(list)
        for record in members:
            for label in set(record.labels):
                by_label[label].append(record)
        # Ignore regions affect the negatives of every class.
        ignored = compute_digest(
            [(r.name, r.ignore_regions.tolist()) for r in members if len(r.ignore_regions)]
        )
        for label in labels:
            classes[label][split] = _summarize_class(by_label[label], label, ignored)
    directories = {record.path.parent for record in records}
    return DatasetManifest(
        trainable=trainable,
        skipped=skipped,
        detector_skipped=find_trainable_classes(records)[1],
        class_names=class_names,
        external_directories=sorted(str(d) for d in directories if not d.is_relative_to(root)),
        shards=shards,
        classes=classes,
    )


def _summarize_shard(records: Sequence[ImageRecord], settings: FeatureSettings) -> ShardSummary:
    cells = [
        count_cells(compute_level_sizes(record.width, record.height, settings))
        for record in records
    ]
    return ShardSummary(
        images=len(records),
        total_bytes=settings.channels.channel_count * sum(cells),
        max_bytes=settings.channels.channel_count * max(cells),
        digest=compute_digest(
            [(record.name, record.digest, record.exif_applied) for record in records]
        ),
    )


def _summarize_class(
    records: Sequence[ImageRecord], label: str, ignore_digest: str
) -> ClassSummary:
    content = [
        (record.name, column[record.get_class_mask(label)].tolist())
        for record in records
        for column in (record.boxes, record.difficult, record.crowd)
    ]
    count = sum(len(record.get_positives(label)) for record in records)
    return ClassSummary(
        images=len(records), positives=count, digest=compute_digest([content, ignore_digest])
    )
