"""Checking that a dataset can be trained on, and selecting its classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mixdet.data.duplicates import near_duplicates
from mixdet.data.parsing import RawRecord, ValidationIssue
from mixdet.data.read import Dataset, read_dataset
from mixdet.data.records import ImageRecord, collect_positives
from mixdet.data.splits import create_validation_split
from mixdet.data.statistics import find_classes_with_enough_boxes, find_training_error
from mixdet.data.validation import validate_record
from mixdet.errors import InputError
from mixdet.io.files import FileError
from mixdet.io.images import find_images
from mixdet.ops import boxes as geometry
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.config import TrainingConfig
from mixdet.training.scanner_plan import ScannerPlan

_MIN_BOX_SIZE = 10
# Twice the aspect ratio of the thinnest filter, which then covers half of the box.
_MAX_ASPECT_RATIO = 16


def find_trainable_classes(records: Sequence[ImageRecord]) -> tuple[list[str], dict[str, str]]:
    """Return the classes with enough boxes of a usable size, and why each other is skipped."""
    labels, skipped = find_classes_with_enough_boxes(records)
    train_val = [record for record in records if record.split != "test"]
    for label in labels:
        sizes = geometry.compute_sizes(collect_positives(train_val, label))
        if np.median(sizes.prod(axis=1)) < _MIN_BOX_SIZE**2:
            skipped[label] = f"has too small boxes: median area under {_MIN_BOX_SIZE**2} pixels"
        elif np.median(sizes.max(axis=1) / sizes.min(axis=1)) > _MAX_ASPECT_RATIO:
            skipped[label] = f"has too thin boxes: median aspect ratio over {_MAX_ASPECT_RATIO}"
    return [label for label in labels if label not in skipped], skipped


@dataclass(frozen=True)
class TrainabilityReport:
    trainable_classes: list[str]
    skipped: dict[str, str]
    """The reason why each other class cannot be trained."""
    error_message: str | None
    """Why training cannot start, or None."""


def assess_trainability(dataset: Dataset) -> TrainabilityReport:
    """Return which classes of `dataset` can be trained. `check` and `train` share this result."""
    labels, skipped = find_trainable_classes(dataset.pictures)
    error_message = find_training_error(dataset) or (None if labels else format_no_classes(skipped))
    return TrainabilityReport(labels, skipped, error_message)


def format_no_classes(skipped: dict[str, str]) -> str:
    reasons = [f"  class {label!r} {reason}" for label, reason in skipped.items()]
    return "\n".join(["there is no class to train", *reasons])


def create_plan(
    records: Sequence[ImageRecord], labels: Sequence[str], config: TrainingConfig, **fields: Any
) -> ScannerPlan | BoxHeadPlan:
    """Return the plan for `config.features`. `fields` are the other fields of `TrainingPlan`."""
    plan_type = ScannerPlan if config.features == "hog" else BoxHeadPlan
    return plan_type(records, labels, config, **fields)


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """The validated input of one run of `train`."""

    dataset: Dataset
    plan: ScannerPlan | BoxHeadPlan
    skipped: dict[str, str]
    """The requested classes that cannot be trained, each with the reason."""


def create_task(
    data: Path,
    config: TrainingConfig,
    classes: Sequence[str] | None = None,
    negatives: Path | None = None,
    *,
    skip_broken: bool = False,
) -> TrainingTask:
    """Read and validate `data`, raising InputError for anything that would stop training."""
    dataset = read_dataset(data, skip_broken=skip_broken)
    if negatives:
        dataset = _add_negative_images(dataset, negatives, skip_broken)
    dataset.raise_if_broken()
    if (report := assess_trainability(dataset)).error_message:
        raise InputError(f"{data}: {report.error_message}")
    available = sorted([*report.trainable_classes, *report.skipped])
    requested = available if classes is None else classes
    if unknown := [label for label in requested if label not in available]:
        raise InputError(
            f"{data} has no class {', '.join(map(repr, unknown))}; "
            f"its classes are {', '.join(map(repr, available))}"
        )
    skipped = {label: reason for label, reason in report.skipped.items() if label in requested}
    # Sorted by name, so that the dataset's class order does not affect the trained weights.
    if not (labels := sorted(set(report.trainable_classes) & set(requested))):
        raise InputError(f"{data}: {format_no_classes(skipped)}")
    train = [record for record in dataset.pictures if record.split == "train"]
    for label in labels:
        if (count := len(collect_positives(train, label))) < config.get_component_count(count):
            raise InputError(
                f"class {label!r} has {count} boxes in the train split, too few for "
                f"{config.components} components; set components to auto or at most {count}"
            )
    records = [record for record in dataset.pictures if record.split != "test"]
    plan = create_plan(
        records,
        labels,
        config,
        class_names=dataset.class_names,
        use_negatives=True if negatives else None,
    )
    return TrainingTask(dataset, plan, skipped)


def _add_negative_images(dataset: Dataset, directory: Path, skip_broken: bool) -> Dataset:
    """Return `dataset` plus the new images in `directory`, as images without objects."""
    if not (directory.is_dir() and (paths := find_images(directory.absolute()))):
        raise InputError(f"{directory}: --negatives must be a directory that contains images")
    digests, issues = {record.digest for record in dataset.pictures}, list(dataset.issues)
    added: list[ImageRecord] = []
    for path in paths:
        try:
            record, _ = validate_record(
                RawRecord(path, path, "train"), str(path), need_image=True, decode=True
            )
        except FileError as error:
            issues.append(replace(ValidationIssue.from_error(error), fatal=not skip_broken))
            continue
        if record.digest in digests:
            issues.append(
                ValidationIssue(path, "is an image of the dataset; not used as a negative")
            )
        else:
            added.append(record)
    records = [*dataset.pictures, *create_validation_split(added, 0, near_duplicates(added))]
    return replace(dataset, pictures=records, issues=issues)
