"""The training pipeline behind `mixdet.train`: validate, fit, save, report and score on test."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from statistics import fmean

import click

from mixdet.backbone.weights import fetch_weights, get_default_weights
from mixdet.data.parsing import format_issues
from mixdet.detector import Detector
from mixdet.errors import InputError
from mixdet.evaluate.summary import score_detector
from mixdet.features.sources import read_record_image
from mixdet.latency import TIMED_IMAGE_COUNT, measure_latency
from mixdet.training.config import DEFAULT_PRESET, ComponentCount, TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.fit import fit_detector
from mixdet.training.report import (
    ClassResult,
    collect_class_results,
    format_notes,
    render_training_report,
)
from mixdet.training.task import TrainingTask, create_task
from mixdet.training.workdir import get_work_directory, open_work_directory
from mixdet.utils.console import format_table, show_progress
from mixdet.utils.files import OutputKind, check_output, write_atomically

_REPORT_SUFFIX = ".report.html"


def train(
    data: str | PathLike[str],
    output: str | PathLike[str] | None = None,
    *,
    preset: str = DEFAULT_PRESET,
    classes: Sequence[str] | None = None,
    features: str = TrainingConfig.features,
    negatives: str | PathLike[str] | None = None,
    components: ComponentCount = "auto",
    parts: int = 0,
    kernel: str = "none",
    colour: bool = True,
    flip: str = "auto",
    rotate: bool = False,
    pretrained: bool = True,
    cores: int | None = None,
    workdir: str | PathLike[str] | None = None,
    skip_broken: bool = False,
    quiet: bool = False,
) -> Detector:
    """Return a detector trained on `data`: a dataset directory or an annotation file.

    Scores are calibrated on val, and the model is then refitted on train and val. With `output`,
    it is saved there with its report. After an interruption the same call resumes. `quiet` turns
    off all output; the other arguments are the options of `mixdet train`. Invalid data or
    arguments raise InputError.

    >>> detector = mixdet.train("my-data", "model.h5", classes=["cat", "dog"])
    """
    model_path = None if output is None else Path(output)
    config = TrainingConfig(features, colour, components, parts, kernel, flip, rotate, pretrained)
    config = config.apply_preset(preset)
    negatives_path = None if negatives is None else Path(negatives)
    task = create_task(Path(data), config, classes, negatives_path, skip_broken=skip_broken)
    if model_path:
        if task.dataset.contains_path(model_path):
            raise InputError(f"{model_path}: is inside the data directory; choose another --output")
        check_output(model_path, OutputKind.MODEL)
        check_output(model_path.with_suffix(_REPORT_SUFFIX), OutputKind.TRAINING_REPORT)
    directory = get_work_directory(
        Path(data), model_path, None if workdir is None else Path(workdir)
    )
    if features != "hog":
        fetch_weights(get_default_weights())
    with open_work_directory(directory, task) as cache_directory:
        if not quiet:
            _print_task(task, directory)
        with nullcontext(None) if quiet else show_progress() as on_progress:
            detector, val_detections = fit_detector(
                task.plan, cache_directory, ProgressExecutor(cores, on_progress)
            )
        results, failed = collect_class_results(detector, task.plan)
        skipped = task.skipped | failed
        if model_path:
            _save_outputs(
                detector, render_training_report(results, skipped, val_detections), model_path
            )
        if workdir is None:
            shutil.rmtree(directory)
    if not quiet:
        _print_results(task, results, skipped, model_path)
        _print_latency(task, detector)
        _print_test_metrics(task, detector, cores)
    return detector


def _save_outputs(detector: Detector, report: str, model_path: Path) -> None:
    """Write both files before renaming either, so that a full disk replaces neither."""
    report_path = model_path.with_suffix(_REPORT_SUFFIX)
    with write_atomically(model_path) as temp_model, write_atomically(report_path) as temp_report:
        detector.save(temp_model)
        temp_report.write_text(report, encoding="utf-8")


def _print_task(task: TrainingTask, directory: Path) -> None:
    """Print the dataset's warnings and a summary of the plan to standard error."""
    plan = task.plan
    val_count = sum(record.split == "val" for record in plan.records)
    lines = [
        *format_issues(task.dataset.issues),
        *(f"Class {label!r} will not be trained: it {why}." for label, why in task.skipped.items()),
        f"Training {', '.join(map(repr, plan.labels))} "
        f"on {len(plan.records) - val_count} train and {val_count} val images.",
        f"Work directory: {directory} (about {plan.estimate_disk_bytes() / 1e6:,.0f} MB).",
        "If training is interrupted, the same command resumes it.",
    ]
    click.echo(click.format_filename("\n".join(lines)), err=True)


def _print_results(
    task: TrainingTask,
    results: Sequence[ClassResult],
    skipped: dict[str, str],
    model_path: Path | None,
) -> None:
    rows = [result.format_row() for result in results]
    table = format_table(list(rows[0]), [list(row.values()) for row in rows])
    lines = [table, *format_notes(results, skipped)]
    if issues := task.dataset.issues:
        box_count = sum(issue.skipped_box for issue in issues)
        lines.append(f"Warnings, listed above: {len(issues)}. Skipped boxes: {box_count}.")
    if model_path:
        lines += ["", f"Model:  {model_path}", f"Report: {model_path.with_suffix(_REPORT_SUFFIX)}"]
    click.echo(click.format_filename("\n".join(lines)))


def _print_latency(task: TrainingTask, detector: Detector) -> None:
    records = task.plan.records
    sample = records[:: max(len(records) // TIMED_IMAGE_COUNT, 1)][:TIMED_IMAGE_COUNT]
    latency = measure_latency(detector, list(map(read_record_image, sample)))
    click.echo(
        f"Latency: {latency:.0f} ms per image on one core, for {len(sample)} training images."
    )


def _print_test_metrics(task: TrainingTask, detector: Detector, cores: int | None) -> None:
    """Print the mAP of the trained classes on the test split, if it has boxes of them."""
    test = [record for record in task.dataset.pictures if record.split == "test"]
    labels = [
        name for name in detector.labels if any(len(item.get_positives(name)) for item in test)
    ]
    if not labels:
        return
    click.echo(f"Training is complete. Evaluating on {len(test):,} test images.", err=True)
    summary = score_detector(detector, test, cores=cores)
    metrics = summary.ap_11_point, summary.ap_all_points, summary.ap_coco
    eleven_point, all_point, coco = (fmean(aps[label] for label in labels) for aps in metrics)
    click.echo(
        f"\nTest, on {len(test)} images not used for training or tuning: "
        f"mAP50 {eleven_point:.3f} (11-point), {all_point:.3f} (all-point); mAP50-95 {coco:.3f}."
    )
