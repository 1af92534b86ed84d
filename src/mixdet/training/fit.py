"""Fitting a detector to a training plan: features, each class's mixture, then calibration."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mixdet.backbone.cache import get_user_cache
from mixdet.data.records import ImageRecord
from mixdet.detections import Detections
from mixdet.detector import Detector
from mixdet.errors import InputError
from mixdet.evaluate.records import encode_image_digests
from mixdet.evaluate.table import DetectionTable
from mixdet.features.sources import read_record_image
from mixdet.model_file import read_model, write_model
from mixdet.modeling.mixture import Mixture
from mixdet.training.box_head.fit import fit_box_head
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.view_cache import ViewCache, build_view_cache
from mixdet.training.calibration import calibrate_mixtures
from mixdet.training.class_training import ClassModels, train_class
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.feature_cache import FeatureCache, build_feature_cache
from mixdet.training.plan import TrainingPlan
from mixdet.training.scanner_plan import ScannerPlan
from mixdet.training.task import create_plan, find_trainable_classes
from mixdet.training.workdir import ensure_writable_directory, get_runs_directory
from mixdet.utils.files import create_temp_directory
from mixdet.utils.hashing import compute_digest
from mixdet.utils.threads import limit_blas_threads

NO_POSITIVES_REASON = "has only boxes in the train split that are too small or thin for any window"

# Each fold's box head has less augmentation and half the steps.
_CROSS_VALIDATION_BUDGET: dict[str, Any] = {
    "view_ratio_limits": (0.2, 0.5),
    "step_tokens": TrainingConfig.step_tokens // 2,
    "epoch_limits": (2.5, 10),
}


class FitResult(NamedTuple):
    detector: Detector
    val_detections: DetectionTable
    """The detections on the val samples, by the models trained on train alone."""


def fit_detector(
    plan: ScannerPlan | BoxHeadPlan,
    directory: Path,
    executor: ProgressExecutor,
    *,
    refit: bool = True,
) -> FitResult:
    """Train a detector, reusing what an earlier call with this `plan` completed in `directory`.

    Without `refit`, the filters are trained on train alone, and val is only used for calibration.
    """
    with limit_blas_threads():
        if isinstance(plan, BoxHeadPlan):
            views = build_view_cache(plan, directory / "views", executor, refit=refit)
            return assemble_box_detector(plan, views, directory, executor, refit=refit)
        cache = build_feature_cache(plan, directory, executor)
        paths = {
            label: directory / "classes" / f"{compute_digest([label, plan.config, refit])}.h5"
            for label in plan.labels
        }

        def train_if_missing(label: str) -> None:
            if not paths[label].exists():
                models = train_class(plan, cache, label, executor.report_progress, refit=refit)
                write_model(paths[label], models or [], plan.features)

        # The largest class starts first, which balances the threads' load.
        box_counts = Counter(label for record in plan.records for label in record.labels)
        labels = sorted(plan.labels, key=lambda label: -box_counts[label])
        executor.map_items("Training classifiers", train_if_missing, labels)
        return assemble_detector(plan, cache, list(paths.values()), executor)


def assemble_box_detector(
    plan: BoxHeadPlan,
    views: ViewCache,
    directory: Path,
    executor: ProgressExecutor,
    *,
    refit: bool = True,
) -> FitResult:
    """Return a detector trained on the encoded `views`, with its checkpoints in `directory`."""
    mixtures, head, val_detections = fit_box_head(plan, views, directory, executor, refit=refit)
    return FitResult(Detector(_add_dataset_metadata(mixtures, plan), head), val_detections)


def assemble_detector(
    plan: ScannerPlan, cache: FeatureCache, paths: Sequence[Path], executor: ProgressExecutor
) -> FitResult:
    """Return a calibrated detector. Each of `paths` holds one `ClassModels`, or no mixture."""
    classes = [ClassModels(*mixtures) for mixtures, _ in map(read_model, paths) if mixtures]
    if not classes:
        raise InputError(f"no class could be trained: every class {NO_POSITIVES_REASON}")
    mixtures, val_detections = calibrate_mixtures(plan, cache, classes, executor)
    return FitResult(Detector(_add_dataset_metadata(mixtures, plan), plan.features), val_detections)


def _add_dataset_metadata(mixtures: list[Mixture], plan: TrainingPlan) -> list[Mixture]:
    """Return `mixtures` in class id order. All store the class names, the first image digests."""
    class_names = list(dict.fromkeys([*plan.class_names, *plan.labels]))
    first, *others = (
        replace(mixture, training=mixture.training | {"class_names": class_names})
        for mixture in sorted(mixtures, key=lambda mixture: class_names.index(mixture.label))
    )
    digests = encode_image_digests(plan.records)
    return [replace(first, training=first.training | {"image_digests": digests}), *others]


def detect_cross_validated(
    folds: Sequence[Sequence[ImageRecord]], config: TrainingConfig, executor: ProgressExecutor
) -> Iterator[tuple[ImageRecord, Detections]]:
    """Yield each record of `folds` with its full ranked list, by a model of the other folds.

    A record's own fold only calibrates that model. `classes` lists those that could be trained.
    """
    config = replace(config, **_CROSS_VALIDATION_BUDGET)
    for fold in folds:
        records = [replace(r, split="val" if f is fold else "train") for f in folds for r in f]
        if not (labels := find_trainable_classes(records)[0]):
            continue
        # An image without boxes may lack its labels, which is what the caller looks for.
        plan = create_plan(records, labels, config, use_negatives=False)
        with create_temp_directory(ensure_writable_directory(get_runs_directory())) as directory:
            get_user_cache().reserve_space(directory, plan.estimate_disk_bytes())
            trained = fit_detector(plan, directory, executor, refit=False).detector
        detector = Detector(trained.mixtures, trained.features, cache_tokens=True)
        detections = executor.map_items("Detecting", partial(_detect_ranked_list, detector), fold)
        yield from zip(fold, detections, strict=True)


def _detect_ranked_list(detector: Detector, record: ImageRecord) -> Detections:
    detections = detector.detect(read_record_image(record), -math.inf, agnostic_nms=False)
    return replace(detections, classes=detector.labels, image=None)
