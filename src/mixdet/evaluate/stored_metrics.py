"""The validation metrics in a model file, which stand in when no held-out image is left."""

from dataclasses import fields
from statistics import fmean
from typing import TYPE_CHECKING, Any

from mixdet.errors import InputError
from mixdet.evaluate.summary import Evaluation, Summary

if TYPE_CHECKING:
    from mixdet.detector import Detector


def get_stored_metrics(
    detector: Detector, evaluation: Evaluation, *, has_options: bool
) -> dict[str, Any]:
    """Return the validation metrics in `detector` as the fields of a `Summary`; None if not stored.

    They replace `evaluation`, which has no held-out image. An InputError is raised if it is of a
    test split, or if the caller `has_options` that only scoring images can apply.
    """
    stored = {mixture.label: mixture.training.get("held_out", {}) for mixture in detector.mixtures}
    stored = {label: item for label, item in stored.items() if item.get("ap") is not None}
    if not stored or evaluation.split == "test" or has_options:
        mean_ap = f"{fmean(item['ap'] for item in stored.values()):.3f}" if stored else "unknown"
        raise InputError(
            f"the model was trained on every image of split {evaluation.split} that has its "
            f"classes. Its held-out mAP50 from training is {mean_ap}. To score it, add a test "
            "split of new images, or pass --split train for its training images"
        )
    metrics: dict[str, Any] = dict.fromkeys(item.name for item in fields(Summary))
    stored_keys = {"ap_all_points": "ap", "thresholds": "threshold"}
    for name in ("ap_11_point", "ap_all_points", "ap_coco", "thresholds", "precision", "recall"):
        values = {label: item.get(stored_keys.get(name, name)) for label, item in stored.items()}
        if None not in values.values():
            metrics[name] = values
            metrics |= {f"mean_{name}": fmean(values.values())} if name.startswith("ap_") else {}
    return metrics | {
        "split": "val",
        "images": 0,
        "iou": evaluation.iou,
        "ap50": metrics["ap_all_points"],
        "map50": metrics["mean_ap_all_points"],
        "appears_truncated": False,
        "unscored_by_split": {},
        "unscored_by_class": {},
        "held_out": True,
        "training_images": 0,
        "excluded_training_images": evaluation.excluded_training_images,
    }
