"""Calibrated exemplar responses: the sigmoids of equation 3 and E_i(x) of equation 4."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mixdet.data.records import ImageRecord, collect_positives
from mixdet.features.pyramid import Pyramid
from mixdet.features.sources import PyramidSource
from mixdet.modeling.templates import TemplateBank
from mixdet.modeling.windows import find_best_windows, find_overlapping_windows
from mixdet.ops import boxes as geometry
from mixdet.ops.nms import apply_nms
from mixdet.training.clustering.exemplars import Exemplars
from mixdet.training.negatives import is_background

INACTIVE_SIGMOID = (0.1, 100.0)
"""α and γ of an exemplar that detects only its source object: its response is always near 0."""
SVM_MARGIN = -1.0
"""Only windows that score above this are detections."""
LATENT_IOU_THRESHOLD = 0.5

_MAX_WINDOWS_PER_IMAGE = 10
_SAMPLED_IOU_THRESHOLD = 0.6
_MAX_SAMPLED_LEVEL_CELLS = 2000


def compute_max_scores(
    exemplars: Exemplars, records: Sequence[ImageRecord], label: str, pyramids: PyramidSource
) -> np.ndarray:
    """Return the (exemplars, positives) maximum raw score over position, scale and flip.

    The score is -inf where no window of an exemplar overlaps the object enough.
    """
    templates, object_scores = exemplars.build_templates(pyramids.settings.channels), []
    for record in records:
        if len(boxes := record.get_positives(label)):
            pyramid = _drop_fine_levels(pyramids(record), templates.anchor_offsets, boxes)
            scores = templates.bank.compute_scores(pyramid)
            object_scores += [
                find_best_windows(
                    pyramid, scores, templates.anchor_offsets, box, LATENT_IOU_THRESHOLD
                )[0]
                for box in boxes
            ]
    return np.reshape(object_scores, (len(object_scores), -1, templates.flip_count)).max(axis=2).T


def compute_responses(
    exemplars: Exemplars,
    records: Sequence[ImageRecord],
    label: str,
    pyramids: PyramidSource,
    calibration_records: Sequence[ImageRecord],
) -> np.ndarray:
    """Return E of equation 4, (exemplars, positives), calibrated on `calibration_records`."""
    templates = exemplars.build_templates(pyramids.settings.channels)
    # Adjacent pyramid levels give the same false positives, so every second level suffices.
    false_positives = [
        _find_false_positives(templates, pyramids(record, level_stride=2), record, label)
        for record in calibration_records
    ]
    raw_scores = compute_max_scores(exemplars, records, label, pyramids)
    return _calibrate_scores(raw_scores, false_positives, len(records) / len(calibration_records))


def approximate_responses(
    exemplars: Exemplars,
    records: Sequence[ImageRecord],
    label: str,
    object_indices: np.ndarray,
    pyramids: PyramidSource,
    calibration_records: Sequence[ImageRecord],
) -> np.ndarray:
    """Return a fast approximation of E (equation 4) for the ascending `object_indices`.

    It scores only windows near those objects, and the small levels of `calibration_records`.
    """
    templates = exemplars.build_templates(pyramids.settings.channels)
    box_counts = [len(record.get_positives(label)) for record in records]
    image_indices = np.repeat(np.arange(len(records)), box_counts)[object_indices]
    boxes = collect_positives(records, label)[object_indices]
    raw_scores = np.full((len(exemplars.object_indices), len(object_indices)), -np.inf)
    for image_index in np.unique(image_indices):
        pyramid = pyramids(records[image_index])
        for column in np.flatnonzero(image_indices == image_index):
            windows = find_overlapping_windows(
                pyramid, templates.anchor_offsets, boxes[column], _SAMPLED_IOU_THRESHOLD
            )
            scored = templates.bank.score_windows(pyramid, *windows)
            np.maximum.at(
                raw_scores[:, column], templates.get_template_indices(scored), scored.scores
            )
    false_positives = []
    for record in calibration_records:
        pyramid = pyramids(record)
        cell_counts = pyramid.shapes.prod(axis=1)
        pyramid = pyramid.select_levels(
            cell_counts <= max(_MAX_SAMPLED_LEVEL_CELLS, cell_counts[-1])
        )
        false_positives.append(_find_false_positives(templates, pyramid, record, label))
    negative_weight = len(np.unique(image_indices)) / len(calibration_records)
    return _calibrate_scores(raw_scores, false_positives, negative_weight)


def _drop_fine_levels(pyramid: Pyramid, anchor_offsets: np.ndarray, boxes: np.ndarray) -> Pyramid:
    """Return `pyramid` without the finest levels, whose windows are too small for all `boxes`."""
    window_sizes = pyramid.strides[:, None, None] * geometry.compute_sizes(anchor_offsets)[:, None]
    intersections = np.minimum(window_sizes, geometry.compute_sizes(boxes)).prod(axis=3)
    can_match = (intersections >= LATENT_IOU_THRESHOLD * geometry.compute_areas(boxes)).any(
        axis=(1, 2)
    )
    return pyramid.select_levels(slice(can_match.argmax(), None))


def _find_false_positives(
    templates: TemplateBank, pyramid: Pyramid, record: ImageRecord, label: str
) -> np.ndarray:
    """Return (2, n) exemplar indices and scores, after NMS between an exemplar and its flip."""
    windows = templates.bank.find_windows(pyramid, SVM_MARGIN)
    windows = windows[is_background(templates.compute_boxes(pyramid, windows), record, label)]
    windows = windows.keep_top_per_filter(_MAX_WINDOWS_PER_IMAGE)
    exemplars = templates.get_template_indices(windows)
    kept = apply_nms(templates.compute_boxes(pyramid, windows), windows.scores, exemplars)
    return np.array([exemplars[kept], windows.scores[kept]])


def _calibrate_scores(
    raw_scores: np.ndarray, false_positives: Sequence[np.ndarray], negative_weight: float
) -> np.ndarray:
    """Return `raw_scores`, (exemplars, objects), through each exemplar's sigmoid (equation 3)."""
    exemplars, scores = np.concatenate(false_positives, axis=1)
    sigmoids = [
        fit_sigmoid(row, scores[exemplars == i], negative_weight)
        for i, row in enumerate(raw_scores)
    ]
    slopes, midpoints = np.hsplit(np.array(sigmoids), 2)
    return expit(slopes * (raw_scores - midpoints)).astype(np.float32)


def fit_sigmoid(
    positive_scores: np.ndarray, negative_scores: np.ndarray, negative_weight: float
) -> tuple[float, float]:
    """Return α and γ of equation 3, fitted by least squares to one exemplar's scores.

    `negative_weight` extrapolates from the false positives of sampled images to all images.
    """
    detected = positive_scores[positive_scores > SVM_MARGIN]
    if len(detected) < 2:
        return INACTIVE_SIGMOID
    # A negative at the margin keeps the fit defined when there are no false positives.
    x = np.concatenate([detected, negative_scores, [SVM_MARGIN]])
    counts = [len(detected), len(negative_scores), 1]
    y, w = np.repeat([1, 0, 0], counts), np.repeat([1.0, negative_weight, 1.0], counts)
    w /= w.sum()

    def compute_loss(parameters: np.ndarray) -> float:
        slope, midpoint = parameters
        return w @ np.square(expit(slope * (x - midpoint)) - y) + 1e-6 * slope**2

    initial, options = [3.0, detected.mean()], {"xatol": 1e-3, "fatol": 1e-7}
    slope, midpoint = minimize(compute_loss, initial, method="Nelder-Mead", options=options).x
    # A negative slope would invert the similarity ranking.
    return (slope, midpoint) if slope > 0 else INACTIVE_SIGMOID
