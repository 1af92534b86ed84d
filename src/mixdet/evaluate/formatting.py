"""Evaluation results as text, shared by the terminal output and the HTML report."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from mixdet.evaluate.ap import COCO_MAX_DETECTIONS
from mixdet.evaluate.summary import Evaluation, Summary
from mixdet.ops.boxes import MATCH_IOU_THRESHOLD


class ResultText(NamedTuple):
    heading: str
    rows: list[list[str]]
    """The column headings, one row per class, and a row of means."""
    notes: list[str]
    footer: str = ""
    """The false positives in images without objects, if there are such images."""
    gate_result: str = ""
    """Whether the minimum mAP50 is reached, if there is one."""


def format_evaluation(evaluation: Evaluation) -> ResultText:
    """Return the table of `evaluation`, with notes on what was omitted or limits the metrics."""
    summary = evaluation.summary
    operating_point = "the score threshold" if summary.thresholds else "the lowest score"
    heading = (
        f"Split {summary.split}: {summary.images} images, {summary.images_with_detections} with "
        f"detections. Precision and recall at IoU {summary.iou} and {operating_point}."
    )
    if summary.training_images:
        heading += f" NOT HELD OUT: the model was trained on {summary.training_images} of them."
    elif summary.held_out is None and summary.split != "test":
        heading += " These are not test images: the metrics are inflated if trained on."
    notes = [
        f"Not scored: {count} detections in {split} images."
        for split, count in summary.unscored_by_split.items()
    ]
    if unscored := [f"{n} of {label!r}" for label, n in summary.unscored_by_class.items()]:
        notes.append(f"No AP for detections of classes without objects: {', '.join(unscored)}.")
    if summary.excluded_training_images:
        notes.append(
            f"Not scored: {summary.excluded_training_images} images that the model was trained on. "
            "--split all includes them."
        )
    if undetected := [repr(label) for label, count in summary.detections.items() if not count]:
        notes.append(f"No detections of {', '.join(undetected)}: each counts as 0 in the mean.")
    if np.unique_counts(evaluation.candidates.objects.group_ids).counts.max() > COCO_MAX_DETECTIONS:
        notes.append(
            f"mAP50-95 counts at most {COCO_MAX_DETECTIONS} detections per class and image, and "
            "some images have more objects than that. The other metrics have no such limit."
        )
    if summary.appears_truncated:
        notes.append(
            "The detections appear truncated by a score threshold, so each AP is a lower bound. "
            "Pass the model instead, or rerun `mixdet detect` with --threshold=-inf."
        )
    footer = _format_negatives(summary, operating_point)
    return ResultText(heading, _format_rows(vars(summary)), notes, footer, _format_gate(summary))


def _format_negatives(summary: Summary, operating_point: str) -> str:
    if not summary.negative_images:
        return ""
    counts = ", ".join(f"{label}: {n}" for label, n in summary.negative_false_positives.items())
    return (
        f"Images without objects: {summary.flagged_negative_images} of {summary.negative_images} "
        f"flagged at {operating_point}, {summary.false_positives_per_negative_image:.3f} false "
        f"positives per image{f' ({counts})' if counts else ''}."
    )


def _format_gate(summary: Summary) -> str:
    if summary.min_map50 is None:
        return ""
    map50, minimum = summary.map50, summary.min_map50
    if summary.passed:
        return f"PASSED: mAP50 {map50:.3f} reaches --min-map50 {minimum}."
    if summary.training_images and summary.split != "train":
        return (
            f"FAILED: --min-map50 needs held-out images, and the model was trained on "
            f"{summary.training_images} of these. Omit --split to exclude them."
        )
    digits = 3 if round(map50, 3) < minimum else 9
    return f"FAILED: mAP50 {map50:.{digits}f} is below --min-map50 {minimum}."


def format_stored_metrics(metrics: Mapping[str, Any]) -> ResultText:
    """Return the table of `metrics`, the result of `get_stored_metrics`."""
    heading = (
        "Held-out metrics that `mixdet train` measured on its val split before refitting on it. "
        f"Not scored: {metrics['excluded_training_images']} images that the model was trained on."
    )
    note = "To score the final model, add a test split. --split train scores its training images."
    return ResultText(heading, _format_rows(metrics), [note])


def _format_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return `ResultText.rows` for the fields of a `Summary`, without the columns that are None."""
    counts = {key: summary[key] for key in ("objects", "detections") if summary[key]}
    name = f"mAP{summary['iou'] * 100:g}"
    headings = {"ap_11_point": f"{name} 11-pt", "ap_all_points": name}
    if summary["iou"] != MATCH_IOU_THRESHOLD:
        headings["ap50"] = "mAP50"
    headings |= {"ap_coco": "mAP50-95", "precision": "precision", "recall": "recall"}
    metrics = {heading: summary[key] for key, heading in headings.items() if summary[key]}
    rows = [["class", *counts, *metrics]]
    for label in summary["ap_all_points"]:
        rows.append([label, *(str(column[label]) for column in counts.values())])
        rows[-1] += [f"{column[label]:.3f}" for column in metrics.values()]
    means = [f"{fmean(column.values()):.3f}" for column in metrics.values()]
    return [*rows, ["mean", *[""] * len(counts), *means]]
