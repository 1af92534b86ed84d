"""mixdet info: a model's classes, validation metrics and features."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from mixdet.detector import Detector
    from mixdet.modeling.mixture import Mixture

# For each JSON key, the column heading and the number format.
_COLUMNS = {
    "threshold": ("threshold", ".2f"),
    "precision": ("precision", ".2f"),
    "recall": ("recall", ".2f"),
    "ap": ("AP50", ".3f"),
    "min_size": ("min size", ".0f"),
    "poses": ("components", "d"),
    "training_boxes": ("boxes", "d"),
}


@click.command(short_help="Show a model's classes, validation metrics and latency.")
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def info(model: str, as_json: bool) -> None:
    """Describe MODEL, a model file or the name of a shipped model. Nothing is downloaded."""
    from mixdet.detector import Detector

    summary = _summarise_model(Detector.load(model))
    click.echo(json.dumps(summary, indent=2) if as_json else _format_summary(summary))


def _summarise_model(detector: Detector) -> dict[str, Any]:
    """Return the JSON summary of `detector`, with None for values that its file does not store."""
    inference, mixtures, sizes = detector.inference, detector.mixtures, detector.min_sizes
    backbone_summary = None
    if inference.backbone:
        weights, layers = inference.backbone
        backbone_summary = vars(weights) | {"layers": layers}
    return {
        "classes": {item.label: _summarise_class(item, sizes[item.label]) for item in mixtures},
        "features": inference.feature_names,
        "network": backbone_summary,
        "confidences": all(mixture.is_calibrated for mixture in mixtures),
        "agnostic_nms": detector.agnostic_nms,
        "training_pictures": mixtures[0].training.get("data", {}).get("pictures"),
        "latency_ms": _measure_on_scenes(detector),
    }


def _measure_on_scenes(detector: Detector) -> float | None:
    """Return the latency on synthetic scenes, or None if the backbone's weights are not on disk."""
    from mixdet.backbone.weights import are_weights_available
    from mixdet.data.synthetic import write_scenes
    from mixdet.io.images import find_images, read_image
    from mixdet.latency import TIMED_IMAGE_COUNT, measure_latency

    if (backbone := detector.inference.backbone) and not are_weights_available(backbone[0]):
        return None
    with tempfile.TemporaryDirectory() as directory:
        write_scenes(Path(directory), seed=0, train=TIMED_IMAGE_COUNT, val=0, test=0)
        images = list(map(read_image, find_images(Path(directory))))
    return round(measure_latency(detector, images), 1)


def _summarise_class(mixture: Mixture, min_size: float) -> dict[str, Any]:
    metrics = mixture.training.get("held_out", {})
    return {
        "threshold": mixture.get_default_threshold(parts=True),
        **{key: metrics.get(key) for key in ("precision", "recall", "ap")},
        "min_size": round(min_size, 1),
        "poses": len(mixture.filters),
        "parts": mixture.part_rescorer is not None,
        "training_boxes": mixture.training.get("data", {}).get("objects"),
    }


def _format_summary(summary: dict[str, Any]) -> str:
    from mixdet.utils.console import format_table

    classes, image_count = summary["classes"], summary["training_pictures"]
    keys = [key for key in _COLUMNS if any(row[key] is not None for row in classes.values())]
    rows = [
        [label, *("-" if row[key] is None else format(row[key], _COLUMNS[key][1]) for key in keys)]
        for label, row in classes.items()
    ]
    lines = [f"Features: {', '.join(summary['features'])}"]
    if backbone := summary["network"]:
        source = backbone["repository"] or "a local file"
        lines.append(f"Backbone: {source}, pretrained; SHA-256 {backbone['sha256']}")
    if part_class_count := sum(row["parts"] for row in classes.values()):
        lines.append(f"Classes with parts: {part_class_count} of {len(classes)}")
    scores = "confidences, from 0 to 1" if summary["confidences"] else "SVM scores, often below 0"
    nms = "class-agnostic" if summary["agnostic_nms"] else "per class"
    lines += [
        f"Latency: {latency:.0f} ms per image on one core, for small synthetic scenes"
        if (latency := summary["latency_ms"]) is not None
        else "Latency: not measured, since the backbone's weights are not on this machine",
        f"Scores: {scores}",
        f"NMS: {nms}",
        f"Training images: {'not recorded' if image_count is None else image_count}",
        format_table(["class", *(_COLUMNS[key][0] for key in keys)], rows),
        "Precision and recall at the threshold, and all-point AP50, are from val."
        if "ap" in keys
        else "This file records no precision, recall or AP; `mixdet evaluate` measures them.",
        "The min size is the side of a square, in pixels; `detect --min-size` lowers it.",
    ]
    return "\n".join(lines)
