"""Part inference: placing parts, latent in x, y and scale; object vectors; box regression."""

from typing import NamedTuple

import numpy as np

from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.hog import HOG_CHANNELS
from mixdet.features.patches import PATCH_MARGIN, SCALE_STEPS, ZOOMS, Patch, compute_fine_shape
from mixdet.modeling.part_models import PartFilters
from mixdet.modeling.proposals import Proposals
from mixdet.native.jit import jit_compile
from mixdet.ops import boxes as geometry

PART_SIDE = 6
"""In fine cells, which have half the side of a root cell."""
MAX_DISPLACEMENT = 3
"""In fine cells, along each axis."""


@jit_compile
def place_parts(
    fine: np.ndarray, filters: np.ndarray, anchors: np.ndarray, costs: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Return the (n, 3) displacements g = (dx, dy, ds) that maximise response minus cost.

    `fine` is a patch's (scales, rows, columns, channels) features; `filters`, `anchors` and `costs`
    are the fields of `PartFilters`. `out`, shaped like `filters`, receives the parts' cells.
    """
    scales, rows, columns, channels = fine.shape
    flat_rows = fine.reshape(scales, rows, columns * channels).astype(np.float32)
    row_length, radius = PART_SIDE * channels, MAX_DISPLACEMENT
    displacements = np.zeros((len(filters), 3), np.int64)
    for part in range(len(filters)):
        weights = filters[part].reshape(PART_SIDE, row_length)
        best_score, best_position = -np.inf, (0, 0, 0)
        for scale in range(scales):
            top = _scale_anchor(anchors[part, 0], rows, ZOOMS[scale])
            left = _scale_anchor(anchors[part, 1], columns, ZOOMS[scale])
            for y in range(max(top - radius, 0), min(top + radius, rows - PART_SIDE) + 1):
                for x in range(max(left - radius, 0), min(left + radius, columns - PART_SIDE) + 1):
                    response = np.float32(0)
                    for row in range(PART_SIDE):
                        values = flat_rows[scale, y + row, x * channels :]
                        for k in range(row_length):
                            response += weights[row, k] * values[k]
                    g = (x - left, y - top, SCALE_STEPS[scale])
                    score = float(response) / FEATURE_SCALE
                    for axis in range(3):
                        score -= (costs[part, 0, axis] * g[axis] + costs[part, 1, axis]) * g[axis]
                    if score > best_score:
                        best_score, best_position = score, (scale, y, x)
                        displacements[part, 0], displacements[part, 1], displacements[part, 2] = g
        scale, y, x = best_position
        for row in range(PART_SIDE):
            for column in range(PART_SIDE):
                for channel in range(channels):
                    out[part, row, column, channel] = fine[scale, y + row, x + column, channel]
    return displacements


def compute_part_boxes(
    windows: np.ndarray,
    mirrored: np.ndarray,
    shape: tuple[int, ...],
    anchors: np.ndarray,
    displacements: np.ndarray,
) -> np.ndarray:
    """Return the (n, parts, 4) part boxes in pixels, for n `windows` of a filter of `shape`."""
    boxes = _compute_centred_boxes(anchors, displacements, *compute_fine_shape(shape))
    boxes[mirrored] = geometry.flip_boxes(boxes[mirrored], 0)
    cell_sizes = geometry.compute_sizes(windows) / [2 * shape[1], 2 * shape[0]]
    centres = (windows[:, :2] + windows[:, 2:]) / 2
    return boxes * np.tile(cell_sizes, 2)[:, None] + np.tile(centres, 2)[:, None]


@jit_compile
def _compute_centred_boxes(
    anchors: np.ndarray, displacements: np.ndarray, rows: int, columns: int
) -> np.ndarray:
    """Return (n, parts, 4) boxes relative to the patch centre, in fine cells of the first scale."""
    boxes = np.empty((len(displacements), len(anchors), 4))
    for i in range(len(displacements)):
        for part in range(len(anchors)):
            zoom = ZOOMS[np.argmax(displacements[i, part, 2] == SCALE_STEPS)]
            for axis, size in enumerate((columns, rows)):
                corner = _scale_anchor(anchors[part, 1 - axis], size, zoom)
                corner += displacements[i, part, axis]
                boxes[i, part, axis] = (corner - size / 2) / zoom
                boxes[i, part, axis + 2] = (corner + PART_SIDE - size / 2) / zoom
    return boxes


@jit_compile
def _scale_anchor(anchor: int, size: int, zoom: float) -> int:
    """Return the cell index of `anchor` along a patch axis of `size` cells, scaled by `zoom`."""
    last = size - PART_SIDE
    return min(
        max(int(np.floor(last / 2 + (anchor + PATCH_MARGIN - last / 2) * zoom + 0.5)), 0), last
    )


_PART_SHAPE = (PART_SIDE, PART_SIDE, HOG_CHANNELS)
_PART_LENGTH = PART_SIDE * PART_SIDE * HOG_CHANNELS
# A displacement g is stored as g² and as g + MAX_DISPLACEMENT, multiplied by these scales. Smaller
# scales regularise the deformation costs more.
_DEFORMATION_SCALES = np.array([[7] * 3, [10] * 3])


class ObjectViews(NamedTuple):
    """Views into object vectors with n parts, or into the weights that score them."""

    parts: np.ndarray  # (..., n, side, side, channels)
    deformations: np.ndarray  # (..., n, 2, 3)
    root: np.ndarray  # (..., root features)


def split_object_vectors(vectors: np.ndarray, part_count: int) -> ObjectViews:
    """Return views of the three sections of the last axis of `vectors`."""
    parts_end, root_start = part_count * _PART_LENGTH, get_root_offset(part_count)
    shape = (*vectors.shape[:-1], part_count)
    return ObjectViews(
        vectors[..., :parts_end].reshape(*shape, *_PART_SHAPE),
        vectors[..., parts_end:root_start].reshape(*shape, *_DEFORMATION_SCALES.shape),
        vectors[..., root_start:],
    )


def get_root_offset(part_count: int) -> int:
    """Return the index at which the root's features start in an object vector."""
    return part_count * (_PART_LENGTH + _DEFORMATION_SCALES.size)


def get_appearance_spans(part_count: int, length: int) -> np.ndarray:
    """Return the start and stop of each part, then of the root, in a vector of `length`."""
    parts = _PART_LENGTH * (np.arange(part_count)[:, None] + [0, 1])
    return np.vstack([parts, [get_root_offset(part_count), length]])


def extract_object_vector(patch: Patch, parts: PartFilters) -> np.ndarray:
    """Return the object vector of `patch`, with each of `parts` at its best position."""
    vector = np.empty(get_root_offset(len(parts.anchors)) + patch.root.size, np.uint8)
    cells, deformations, root = split_object_vectors(vector, len(parts.anchors))
    costs = parts.deformation_costs
    displacements = place_parts(patch.fine, parts.filters, parts.anchors, costs, cells)
    deformations[:, 0] = displacements**2 * _DEFORMATION_SCALES[0]
    deformations[:, 1] = (displacements + MAX_DISPLACEMENT) * _DEFORMATION_SCALES[1]
    root[:] = patch.root.ravel()
    return vector


def get_displacements(vectors: np.ndarray, part_count: int) -> np.ndarray:
    """Return the (..., part_count, 3) integer displacements in x, y and scale in `vectors`."""
    linear_terms = split_object_vectors(vectors, part_count).deformations[..., 1, :]
    return linear_terms // _DEFORMATION_SCALES[1] - MAX_DISPLACEMENT


def get_deformation_costs(weights: np.ndarray, part_count: int) -> np.ndarray:
    """Return the (part_count, 2, 3) deformation costs in the `weights` of a linear model."""
    return (
        -split_object_vectors(weights, part_count).deformations
        * _DEFORMATION_SCALES
        / FEATURE_SCALE
    )


def predict_box_offsets(roots: np.ndarray, proposals: Proposals, weights: np.ndarray) -> np.ndarray:
    """Return the (n, 4) pixel offsets to add to the boxes of `proposals`, given their `roots`."""
    deltas = roots @ weights[:-1] / FEATURE_SCALE + weights[-1]
    return flip_deltas(deltas, proposals) * np.tile(geometry.compute_sizes(proposals.windows), 2)


def flip_deltas(deltas: np.ndarray, proposals: Proposals) -> np.ndarray:
    """Return the (n, 4) box `deltas`, flipped horizontally for the mirrored `proposals`."""
    return np.where(proposals.mirrored[:, None], geometry.flip_boxes(deltas, 0), deltas)
