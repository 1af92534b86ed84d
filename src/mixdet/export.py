"""A detector as one self-contained ONNX file. See docs/deployment.md."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from mixdet.backbone.config import PRECISIONS
from mixdet.backbone.graph import trace_backbone
from mixdet.backbone.weights import DINOV2_SMALL, DINOV2_SMALL_LICENCE
from mixdet.box_head.flip_averaging import average_flipped
from mixdet.box_head.graph import trace_description, trace_preprocessing, trace_scoring
from mixdet.box_head.model import BoxHead
from mixdet.box_head.primitives import select_by_nms
from mixdet.box_head.scoring import NMS_IOU
from mixdet.errors import InputError
from mixdet.features.settings import FeatureSettings
from mixdet.graph import array_api as xp
from mixdet.graph.tensor import Tensor, build_model
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.postprocessing import AGNOSTIC_NMS_IOU
from mixdet.utils.files import OutputKind, check_output, write_atomically


def export_model(
    path: Path,
    mixtures: Sequence[Mixture],
    features: FeatureSettings | BoxHead,
    class_names: Sequence[str],
    thresholds: Sequence[float],
    precision: str,
    *,
    agnostic_nms: bool,
) -> None:
    """Write the graph that detects `mixtures` above their `thresholds` to `path`."""
    if precision not in PRECISIONS:
        raise InputError(f"precision must be {' or '.join(PRECISIONS)}, got {precision!r}")
    head = _check_exportable(mixtures, features)
    check_output(path, OutputKind.EXPORT)
    image = Tensor(np.uint8, (None, None, 3))
    backbone = replace(head.backbone_config, precision=precision)

    def score_pixels(values: dict[str, Tensor]) -> dict[str, Tensor]:
        values = values | {"tokens": trace_backbone(backbone, values["pixels"])}
        values |= trace_description(head, values)
        return values | trace_scoring(head, mixtures, values)

    values = score_pixels(
        trace_preprocessing(head, image) | {"iou": xp.asarray(NMS_IOU, xp.float32)}
    )
    if head.flip_averaging:
        flipped = score_pixels(values | {"pixels": xp.flip(values["pixels"], axis=1)})
        values |= average_flipped(values, flipped)
    boxes, scores, indices = (values[name] for name in ("boxes", "scores", "class_indices"))
    (rows,) = xp.nonzero(scores > xp.take(xp.asarray(thresholds, xp.float32), indices))
    # No IoU exceeds 1, so without `agnostic_nms` this only sorts.
    iou = xp.asarray(AGNOSTIC_NMS_IOU if agnostic_nms else 1, xp.float32)
    rows = xp.take(rows, select_by_nms(xp.take(boxes, rows), xp.take(scores, rows), iou))
    labels = [mixture.label for mixture in mixtures]
    class_ids = xp.take(xp.asarray([class_names.index(label) for label in labels]), indices)
    outputs = {"boxes": boxes, "scores": scores, "class_ids": class_ids}
    outputs = {name: xp.take(column, rows) for name, column in outputs.items()}
    model = build_model({"image": image}, outputs, is_compact=precision == "int8")
    model.producer_name, model.producer_version = "mixdet", version("mixdet")
    metadata = {
        "labels": json.dumps(list(class_names)),
        "thresholds": json.dumps(
            {k: max(float(t), 0) for k, t in zip(labels, thresholds, strict=True)}
        ),
        "backbone": json.dumps(vars(head.weights)),
        "backbone_licence": DINOV2_SMALL_LICENCE if head.weights == DINOV2_SMALL else "unknown",
    }
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(model.SerializeToString())


def _check_exportable(mixtures: Sequence[Mixture], features: FeatureSettings | BoxHead) -> BoxHead:
    """Return the box head, or raise an InputError that says why the model is not one graph."""
    if not isinstance(features, BoxHead):
        reason = "it scans a feature pyramid, as HOG models and model formats 1 to 4 do"
        remedy = "Train it again with the default --features"
    elif any(mixture.part_rescorer for mixture in mixtures):
        reason, remedy = "it has parts", "Train it again without --parts"
    elif features.zoom > 1:
        reason = "its objects are so small that it detects in tiles"
        remedy = (
            f"Train on crops of 1/{features.zoom:.1f} of the images' side, and detect in such crops"
        )
    else:
        return features
    raise InputError(
        f"the model cannot be exported, since {reason}. {remedy}, or use `mixdet detect`."
    )
