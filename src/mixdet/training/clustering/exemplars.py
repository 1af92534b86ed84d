"""Exemplars: one filter per object of a class, by LDA or as an exemplar SVM (section 2.2).

After Malisiewicz, Gupta and Efros, "Ensemble of exemplar-SVMs for object detection and beyond"
(ICCV 2011).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.background import CG_ITERATIONS, MAX_TEMPLATE_SIDE, BackgroundStatistics
from mixdet.features.channels import CELL_SIZE, FEATURE_SCALE, ChannelLayout
from mixdet.features.pyramid import Pyramid
from mixdet.features.sources import PyramidSource
from mixdet.modeling.templates import TemplateBank
from mixdet.ops import boxes as geometry
from mixdet.training.negatives import is_background
from mixdet.training.svm.solver import SVMExamples, SVMSolution, solve_svm
from mixdet.utils import hdf5

ExemplarType = Literal["svm", "lda", "hog"]
"""The type of exemplar filter: an exemplar SVM, closed-form LDA, or the object's raw features."""

_MIN_SIDE_CELLS = 50 / CELL_SIZE
_MAX_ASPECT_RATIO = 4
# The position of an LDA filter's margin, in standard deviations of its background scores.
_LDA_MARGIN = 3.5


@dataclass(frozen=True, eq=False)
class Exemplars:
    """n objects, each with a filter whose shape fits the object."""

    object_indices: np.ndarray
    """(n,) indices into the positives of the class."""
    cells: list[np.ndarray]
    """The features of each object, (rows, columns, channels) uint8."""
    anchor_offsets: np.ndarray
    """(n, 4) each object's box in cells, relative to the centre cell of its window."""
    filters: list[np.ndarray]
    biases: np.ndarray

    def build_templates(self, channels: ChannelLayout) -> TemplateBank:
        return TemplateBank(
            self.filters, self.biases, channels, mirrored=True, anchor_offsets=self.anchor_offsets
        )

    def save(self, path: Path) -> None:
        arrays = dict(vars(self))
        arrays["shapes"] = np.array([cells.shape for cells in self.cells])
        arrays["cells"] = np.concatenate(self.cells, axis=None)
        arrays["filters"] = np.concatenate(self.filters, axis=None)
        hdf5.save_artifact(path, "exemplars", arrays)

    @staticmethod
    def load(path: Path) -> Exemplars:
        arrays = hdf5.load_artifact(path, "exemplars")
        shapes = arrays.pop("shapes")
        for name in ("cells", "filters"):
            chunks = np.split(arrays[name], np.cumsum(shapes.prod(axis=1))[:-1])
            arrays[name] = [
                chunk.reshape(shape) for chunk, shape in zip(chunks, shapes, strict=True)
            ]
        return Exemplars(**arrays)


def extract_exemplars(
    records: Sequence[ImageRecord], label: str, object_indices: np.ndarray, pyramids: PyramidSource
) -> Exemplars:
    """Return the positives of `label` at `object_indices`, with their features as filters."""
    positives = [(record, box) for record in records for box in record.get_positives(label)]
    cells, offsets = zip(
        *(_crop_cells(pyramids(positives[i][0]), positives[i][1]) for i in object_indices),
        strict=True,
    )
    zero_point = pyramids.settings.channels.zero_point.astype(np.float32)
    filters = [(array - zero_point) / FEATURE_SCALE for array in cells]
    biases = np.array(
        [-(array * zero_point).sum() / FEATURE_SCALE for array in filters], np.float64
    )
    return Exemplars(object_indices, list(cells), np.array(offsets), filters, biases)


def fit_lda_filters(
    exemplars: Exemplars, background: BackgroundStatistics, steps: int = CG_ITERATIONS
) -> Exemplars:
    """Return `exemplars` with LDA filters that score their object 1 and rare background -1."""
    features = [cells / FEATURE_SCALE for cells in exemplars.cells]
    filters, biases = [], []
    for feature, direction in zip(
        features, background.compute_lda_filters(features, steps), strict=True
    ):
        distance = np.sqrt(max(np.vdot(direction, feature - background.mean), 1e-6))
        gain = 2 / max(distance - _LDA_MARGIN, 1)
        filters.append((direction * gain / distance).astype(np.float32))
        biases.append(-1 - gain * _LDA_MARGIN - (filters[-1] * background.mean).sum())
    return replace(exemplars, filters=filters, biases=np.array(biases))


def _crop_cells(pyramid: Pyramid, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells under `box` at the finest level that fits a template, and its offsets."""
    box_size = geometry.compute_sizes(box)
    padded_size = np.maximum(
        box_size,
        np.maximum(_MIN_SIDE_CELLS * pyramid.strides[0], box_size[::-1] / _MAX_ASPECT_RATIO),
    )
    corner = np.clip(
        box[:2] - (padded_size - box_size) / 2,
        0,
        np.maximum([pyramid.width, pyramid.height] - padded_size, 0),
    )
    # A cell is included if the box covers more than a tenth of it.
    grids = pyramid.shapes[:, ::-1]
    starts = np.minimum(np.floor(corner / pyramid.strides + 0.1), grids - 1).astype(int)
    stops = np.clip(
        np.ceil((corner + padded_size) / pyramid.strides - 0.1), starts + 1, grids
    ).astype(int)
    fits = (stops - starts).max(axis=1) <= MAX_TEMPLATE_SIDE
    level = int(fits.argmax()) if fits.any() else len(fits) - 1
    # A box that is too long even at the coarsest level is centre-cropped.
    size = np.minimum(stops[level] - starts[level], MAX_TEMPLATE_SIDE)
    left, top = start = (starts[level] + stops[level] - size) // 2
    cells = pyramid.get_level(level)[top : top + size[1], left : left + size[0]]
    anchor_offsets = box.reshape(2, 2) / pyramid.strides[level] - (start + size // 2)
    return cells * pyramid.channels.appearance_mask, anchor_offsets.ravel()


_POSITIVE_COST = 0.5
_NEGATIVE_COST = 0.01

_LEVEL_STRIDE = 3
_FIRST_ROUND_IMAGES = 8
_WINDOWS_PER_ROUND = 400
_SOLVER_TOLERANCE = 0.01


def train_exemplar_svms(
    initial: Exemplars, negatives: Sequence[ImageRecord], label: str, pyramids: PyramidSource
) -> Exemplars:
    """Return `initial` retrained as exemplar SVMs, by one hard-negative mining pass.

    The objective is ½‖w‖² + 0.5 hinge(exemplar) + 0.01 Σ hinge(negatives). All exemplars share the
    pass over `negatives`, and each round mines twice as many images as the previous one.
    """
    exemplars = initial
    caches = [
        SVMExamples.from_features(cells.reshape(1, -1), 0, +1, _POSITIVE_COST, np.array([-1]))
        for cells in initial.cells
    ]
    solutions = [SVMSolution.create_empty(np.array([cells.size])) for cells in initial.cells]
    offset, image_count = 0, _FIRST_ROUND_IMAGES
    while records := negatives[offset : offset + image_count]:
        # The first round mines below the margin, so that every exemplar gets some negatives.
        score_threshold = -1.0 if offset else -1.3
        hard_negatives = _mine_hard_negatives(exemplars, records, label, pyramids, score_threshold)
        for i, windows in enumerate(hard_negatives):
            mined = SVMExamples.from_features(
                windows, 0, -1, _NEGATIVE_COST, np.zeros(len(windows), np.int64)
            )
            cache = SVMExamples.concatenate_rows([caches[i], mined])
            if len(mined):
                cache = replace(cache, slack_group_ids=np.arange(len(cache)))
                solutions[i] = solve_svm(cache, solutions[i], _SOLVER_TOLERANCE)
                caches[i] = _shrink_cache(cache, solutions[i])
        exemplars = _apply_solutions(exemplars, solutions)
        offset, image_count = offset + image_count, 2 * image_count
    return exemplars


def _mine_hard_negatives(
    exemplars: Exemplars,
    records: Sequence[ImageRecord],
    label: str,
    pyramids: PyramidSource,
    score_threshold: float,
) -> list[np.ndarray]:
    """Return, for each exemplar, the features of its highest-scoring background windows."""
    templates = exemplars.build_templates(pyramids.settings.channels)
    length = max(cells.size for cells in exemplars.cells)
    max_per_filter = 2 + _WINDOWS_PER_ROUND // (2 * len(records))
    index_batches, feature_batches = [], []
    for record in records:
        pyramid = pyramids(record)
        # As in the reference code, start at half scale. Adjacent levels repeat the same negatives.
        first_level = min(pyramids.settings.levels_per_octave, len(pyramid.level_offsets) - 1)
        pyramid = pyramid.select_levels(slice(first_level, None, _LEVEL_STRIDE))
        scored = templates.bank.find_windows(pyramid, score_threshold)
        scored = scored[is_background(templates.compute_boxes(pyramid, scored), record, label)]
        scored = scored.keep_top_per_filter(max_per_filter)
        index_batches.append(templates.get_template_indices(scored))
        feature_batches.append(templates.extract_features(pyramid, scored, length))
    exemplar_indices, windows = np.concatenate(index_batches), np.concatenate(feature_batches)
    windows *= np.resize(pyramids.settings.channels.appearance_mask, length)
    return [windows[exemplar_indices == i, : cells.size] for i, cells in enumerate(exemplars.cells)]


def _shrink_cache(cache: SVMExamples, solution: SVMSolution) -> SVMExamples:
    """Return the support vectors of `cache`, plus twice as many of the next hardest examples."""
    is_support = (cache.duals > 0) | (cache.targets > 0)
    order = np.argsort(
        np.where(is_support, -np.inf, -solution.score_examples(cache)), kind="stable"
    )
    return cache[order[: 3 * is_support.sum()]]


def _apply_solutions(exemplars: Exemplars, solutions: Sequence[SVMSolution]) -> Exemplars:
    """Return `exemplars` with the filters of `solutions`; a zero solution keeps the old filter."""
    filters, biases = list(exemplars.filters), exemplars.biases.copy()
    for i, solution in enumerate(solutions):
        if solution.weights.any():
            filters[i], biases[i] = solution.weights.reshape(filters[i].shape), solution.biases[0]
    return replace(exemplars, filters=filters, biases=biases)
