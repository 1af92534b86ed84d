"""Part models: the root and parts of the largest components, and parts placed on test objects."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from mixdet.data.records import ImageRecord
from mixdet.detector import Detector
from mixdet.evaluate.ap import PrecisionRecallCurve
from mixdet.experiments.figures.objects import create_class_panels, create_image_grid, show_image
from mixdet.experiments.figures.output import COLOURS, PAGE_WIDTH, FigureResult, Row, apply_style
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import read_record_image
from mixdet.modeling.part_models import PartFilters
from mixdet.modeling.part_placement import PART_SIDE
from mixdet.modeling.part_rescoring import get_part_rescorer
from mixdet.ops import boxes as geometry
from mixdet.visualization.glyphs import render_filter

_COMPONENT_COUNT = 2
_DETECTION_COUNT = 4
_NOTE = (
    "Above: the root and the parts at rest, for the components with the most objects. Below: the "
    "held-out objects that score highest, each with its detection in white and its parts in colour."
)


@apply_style
def plot_part_models(
    classes: Sequence[tuple[Detector, PrecisionRecallCurve]], test_records: Sequence[ImageRecord]
) -> FigureResult:
    """Return the figure of each class's root and part filters, and its top test detections."""
    figure, panels = create_class_panels(
        [model.labels[0] for model, _ in classes], 0.6 * PAGE_WIDTH, 2.5
    )
    rows = []
    for panel, (detector, curve) in zip(panels, classes, strict=True):
        filter_axes, detection_axes = create_image_grid(panel, 2, _DETECTION_COUNT)
        (mixture,) = detector.mixtures
        assert isinstance(detector.features, FeatureSettings)
        stage = get_part_rescorer(mixture)
        models = stage.part_models
        representatives = [
            stage.component_groups.representatives[i] for i in mixture.training["members"] if i >= 0
        ]
        largest = sorted(models, key=representatives.count, reverse=True)[:_COMPONENT_COUNT]
        for (left, right), component in zip(filter_axes.reshape(-1, 2), largest, strict=False):
            template = mixture.filters[component]
            show_image(
                left, render_filter(template, detector.features.channels), f"root {component + 1}"
            )
            _show_parts(right, models[component].parts, template.shape)
        best = np.argsort(-curve.object_scores)[: min(_DETECTION_COUNT, curve.is_detected.sum())]
        for axes, i in zip(detection_axes, best, strict=False):
            record = test_records[curve.object_image_indices[i]]
            rows += _show_detection(axes, detector, record, curve.object_boxes[i])
    return FigureResult(figure, rows, [_NOTE])


def _show_parts(axes: Axes, parts: PartFilters, shape: tuple[int, ...]) -> None:
    """Draw the part filters over a root filter of `shape`, in fine cells."""
    boxes = np.hstack([parts.anchors[:, ::-1], parts.anchors[:, ::-1] + PART_SIDE])
    axes.add_patch(Rectangle((0, 0), 2 * shape[1], 2 * shape[0], color="black", zorder=-1))
    for weights, (left, top, right, bottom) in zip(parts.filters, boxes, strict=True):
        axes.imshow(render_filter(weights), cmap="gray", extent=(left, right, bottom, top))
    _draw_part_boxes(axes, boxes)
    _zoom_to_box(axes, np.array([0, 0, 2 * shape[1], 2 * shape[0]]), 1.0, "its parts")


def _show_detection(
    axes: Axes, detector: Detector, record: ImageRecord, box: np.ndarray
) -> list[Row]:
    image = read_record_image(record)
    detections = detector.detect(image, -np.inf)
    i = int(geometry.compute_iou(box[None], detections.boxes).argmax())
    axes.imshow(image, extent=(0, record.width, record.height, 0))
    _draw_box(axes, detections.boxes[i], "white")
    _draw_part_boxes(axes, detections.parts[i])
    _zoom_to_box(axes, detections.boxes[i], 1.2, f"{detections.scores[i]:.2f}")
    return [
        {
            "class": detections.labels[i],
            "image": record.name,
            "score": detections.scores[i],
            "part": index,
        }
        | dict(zip(("xmin", "ymin", "xmax", "ymax"), part.round(2).tolist(), strict=True))
        for index, part in enumerate(detections.parts[i], 1)
    ]


def _draw_part_boxes(axes: Axes, boxes: np.ndarray) -> None:
    for index, box in enumerate(boxes):
        _draw_box(axes, box, COLOURS[index % len(COLOURS)])


def _draw_box(axes: Axes, box: np.ndarray, colour: str) -> None:
    axes.add_patch(
        Rectangle(box[:2].tolist(), *geometry.compute_sizes(box), fill=False, color=colour, lw=0.9)
    )


def _zoom_to_box(axes: Axes, box: np.ndarray, margin_factor: float, caption: str) -> None:
    """Limit `axes` to a square around `box`, `margin_factor` times its longer side."""
    (x, y), half = (box[:2] + box[2:]) / 2, margin_factor * geometry.compute_sizes(box).max() / 2
    axes.set(xlim=(x - half, x + half), ylim=(y + half, y - half))
    axes.set_xlabel(caption, size=6.5, labelpad=1)
