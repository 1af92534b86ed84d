"""The steps of `mixdet train`, one job each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mixdet.data.records import load_index
from mixdet.detector import Detector
from mixdet.experiments.stages.evaluation import load_detections, save_detections
from mixdet.model_file import write_model
from mixdet.training.box_head.view_cache import ViewCache, build_view_cache
from mixdet.training.class_training import train_class
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.feature_cache import FeatureCache, build_feature_cache
from mixdet.training.fit import assemble_box_detector, assemble_detector
from mixdet.training.report import collect_class_results, render_training_report
from mixdet.training.task import create_plan
from mixdet.utils.files import create_temp_directory, write_atomically


def _load_plan(
    index: Path, labels: list[str], config: TrainingConfig, class_names: Sequence[str] = ()
) -> Any:
    return create_plan(load_index(index, ["train", "val"]), labels, config, class_names=class_names)


def fill_feature_cache(
    *, index: Path, labels: list[str], config: TrainingConfig, cache: Path
) -> None:
    build_cache = build_feature_cache if config.features == "hog" else build_view_cache
    build_cache(_load_plan(index, labels, config), cache, ProgressExecutor())


def train_detector_class(
    *, index: Path, labels: list[str], config: TrainingConfig, cache: Path, label: str, model: Path
) -> None:
    plan = _load_plan(index, labels, config)
    write_model(
        model, train_class(plan, FeatureCache.from_directory(cache), label) or [], plan.features
    )


def merge_class_models(
    *,
    index: Path,
    labels: list[str],
    config: TrainingConfig,
    class_names: list[str],
    cache: Path,
    model: Path,
    detections: Path,
    models: Sequence[Path] = (),
) -> None:
    """Write the calibrated `model` and its val `detections`: from the HOG `models` of the classes,
    or with the backbone from a box head that is trained here."""
    plan = _load_plan(index, labels, config, class_names)
    if config.features == "hog":
        result = assemble_detector(
            plan, FeatureCache.from_directory(cache), models, ProgressExecutor()
        )
    else:
        with create_temp_directory(model.parent) as directory:
            result = assemble_box_detector(plan, ViewCache(cache), directory, ProgressExecutor())
    save_detections(detections, result.val_detections)
    result.detector.save(model)


def write_detector_report(
    *,
    index: Path,
    labels: list[str],
    config: TrainingConfig,
    skipped: dict[str, str],
    model: Path,
    detections: Path,
    html: Path,
) -> None:
    """Write the training report of `model` to `html`."""
    results, unmatched = collect_class_results(
        Detector.load(model), _load_plan(index, labels, config)
    )
    page = render_training_report(results, skipped | unmatched, load_detections(detections))
    with write_atomically(html) as temporary_path:
        temporary_path.write_text(page, "utf-8")
