"""Training results by class, for the terminal and for the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from mixdet.data.records import ImageRecord, collect_positives
from mixdet.detector import Detector
from mixdet.evaluate import ap
from mixdet.evaluate.report import CROPS_PER_ROW, build_class_section
from mixdet.evaluate.table import DetectionTable
from mixdet.modeling.mixture import Mixture
from mixdet.ops import boxes as geometry
from mixdet.training.fit import NO_POSITIVES_REASON
from mixdet.training.plan import TrainingPlan
from mixdet.visualization.reports import (
    GROUND_TRUTH_COLOUR,
    create_crop_uri,
    create_filter_uri,
    render_page,
)


@dataclass(frozen=True, eq=False)
class ClassResult:
    """One class of a trained model, with the plan that it was trained on."""

    mixture: Mixture
    min_size: float
    plan: TrainingPlan

    @property
    def val_ap(self) -> float | None:
        """The all-point AP50 on the val samples, or None if val has no box of the class."""
        return self.mixture.training["held_out"]["ap"]

    @cached_property
    def assignments(self) -> list[tuple[ImageRecord, np.ndarray, int]]:
        """Each positive's original image and box, and its component, or -1 if it has none."""
        components, tiles, rows = iter(self.mixture.training["members"]), set(self.plan.tiles), []
        for sample in [*self.plan.get_samples("train"), *self.plan.get_samples("val")]:
            record = sample.placements[0].record
            for index in sample.source_indices[
                sample.get_class_mask(self.mixture.label) & ~sample.difficult
            ]:
                component = next(components)
                if sample in tiles:
                    rows.append((record, record.boxes[index], component))
        return rows

    def get_members(self, component: int) -> list[tuple[ImageRecord, np.ndarray]]:
        """Return the images and boxes of `component`; -1 gives the boxes that were not used."""
        return [(record, box) for record, box, index in self.assignments if index == component]

    def format_row(self) -> dict[str, str]:
        """Return the class's row of the results table, by column heading."""
        areas = geometry.compute_areas(collect_positives(self.plan.records, self.mixture.label))
        return {
            "class": self.mixture.label,
            "val AP50": "-" if self.val_ap is None else f"{self.val_ap:.3f}",
            "val boxes": str(sum(record.split == "val" for record, _, _ in self.assignments)),
            "components": str(len(self.mixture.filters)),
            "flip": "yes" if self.mixture.training.get("flip", self.mixture.mirrored) else "no",
            "threshold": f"{self.mixture.threshold:.2f}",
            "min size": f"{self.min_size:.0f}",
            "smaller boxes": f"{np.mean(areas < self.min_size**2):.0%}",
        }


def collect_class_results(
    detector: Detector, plan: TrainingPlan
) -> tuple[list[ClassResult], dict[str, str]]:
    """Return the results of the trained classes, and the reason for each other class of `plan`."""
    sizes = detector.min_sizes
    results = [ClassResult(mixture, sizes[mixture.label], plan) for mixture in detector.mixtures]
    return results, {label: NO_POSITIVES_REASON for label in plan.labels if label not in sizes}


def format_notes(results: Sequence[ClassResult], skipped: dict[str, str]) -> list[str]:
    """Return the sentences under the results table: the mean, a legend and all warnings."""
    lines = []
    metrics = [
        result.mixture.training["held_out"] for result in results if result.val_ap is not None
    ]
    if metrics:
        lines.append(
            f"Val mAP50: {fmean(row['ap'] for row in metrics):.3f} (all-point), on the val "
            "samples, which also calibrated the scores. The model was then refitted on train and "
            "val."
        )
        if results[0].plan.config.parts:
            mean_ap = fmean(row["ap_without_parts"] for row in metrics)
            lines.append(f"Without parts it is {mean_ap:.3f}.")
    if negatives := results[0].plan.get_negative_tiles("val"):
        key = "false_positives_per_negative_image"
        rate = sum(result.mixture.training["held_out"][key] for result in results)
        is_tiled = len({tile.placements[0].record for tile in negatives}) < len(negatives)
        lines.append(
            f"False positives per object-free val {'tile' if is_tiled else 'image'}: {rate:.2f} "
            f"({round(rate * len(negatives))} in {len(negatives)}), at the thresholds that val set."
        )
    lines.append("Min size is sqrt(area) in pixels. For smaller objects, detect with --min-size.")
    for result in results:
        name = f"Class {result.mixture.label!r}"
        if result.val_ap is None:
            lines.append(f"{name} has no box in val, so its AP and calibration are unknown.")
        if count := len(result.get_members(-1)):
            lines.append(
                f"{name}: {count} of {len(result.assignments)} boxes were not used in training: "
                "they are too small, or have an unusual aspect ratio, so no window reaches an IoU "
                f"of {result.plan.config.positive_iou_threshold} with them. The report lists them."
            )
        if not result.mixture.converged:
            lines.append(f"{name}: hard-negative mining did not converge; expect false positives.")
    return lines + [f"Class {label!r} was not trained: it {why}." for label, why in skipped.items()]


_CALIBRATION_BINS = 5


def render_training_report(
    results: Sequence[ClassResult], skipped: dict[str, str], detections: DetectionTable
) -> str:
    """Return the report as one self-contained HTML page. `detections` are those on val."""
    val = results[0].plan.get_validation_samples()
    curves, sections = [], []
    for result in results:
        label, threshold = result.mixture.label, result.mixture.threshold
        curves.append(curve := ap.precision_recall(val, detections, label))
        components = range(len(result.mixture.filters))
        section = {
            "row": result.format_row(),
            "box_count": len(result.assignments),
            "components": [_describe_component(result, index) for index in components],
            "unused": [
                (record.path.name, record.split, box) for record, box in result.get_members(-1)
            ],
        }
        sections.append(section | build_class_section(curve, val, detections, label, threshold))
    notes, bins = format_notes(results, skipped), _compute_calibration_bins(curves)
    return render_page("training/report.html.jinja", notes=notes, sections=sections, bins=bins)


def _compute_calibration_bins(
    curves: Sequence[ap.PrecisionRecallCurve],
) -> list[tuple[float, float, int]]:
    """Return the mean confidence, precision and detection count of each confidence bin."""
    scores = np.concatenate([curve.scores for curve in curves])
    statuses = np.concatenate([curve.outcomes for curve in curves])
    bins = np.where(statuses == ap.MatchStatus.IGNORED, -1, np.rint(scores * _CALIBRATION_BINS))
    masks = (bins == index for index in np.unique(bins[bins >= 0]))
    is_true_positive = statuses == ap.MatchStatus.TRUE_POSITIVE
    return [(scores[mask].mean(), is_true_positive[mask].mean(), mask.sum()) for mask in masks]


def _describe_component(result: ClassResult, component: int) -> dict[str, Any]:
    """Return a component's filter image, box count, and evenly sampled (file name, crop) pairs."""
    members = result.get_members(component)
    indices = np.linspace(0, len(members) - 1, min(CROPS_PER_ROW, len(members))).astype(int)
    crops = [
        (
            record.path.name,
            create_crop_uri(record, box, context_scale=1.15, outlines=[(box, GROUND_TRUTH_COLOUR)]),
        )
        for record, box in (members[index] for index in indices)
    ]
    weights = result.mixture.filters[component]
    return {"filter": create_filter_uri(weights), "box_count": len(members), "crops": crops}
