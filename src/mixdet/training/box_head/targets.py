"""The training targets of one view: the object of each dense cell, and boxes for the refiner."""

from typing import NamedTuple

import numpy as np

from mixdet.box_head.network import CELLS_PER_TOKEN
from mixdet.box_head.sampling import PIXELS_PER_TOKEN
from mixdet.ops import boxes as geometry
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.views import View

REFINED_BOX_COUNT = 10

# The standard deviation of an object's centre prior, as a fraction of its side; its minimum.
_PRIOR_FRACTION, _MIN_PRIOR_SIGMA = 0.18, 0.3
_MIN_PRIOR = 0.01
_JITTER_RANGE = (0.03, 0.17)
_PREDICTED_BOX_PROBABILITY = 0.3
_TOKEN_DROPOUT = 0.1


class Targets(NamedTuple):
    """For the p cells of the fine level, and then for r boxes that the refiner is trained on."""

    object_ids: np.ndarray
    """(p,) the object whose centre prior is densest there. The id is below p."""
    boxes: np.ndarray
    """(p, 4) that object's box."""
    classes: np.ndarray
    """(p,) its class index, or -1 if that is unknown."""
    priors: np.ndarray
    """(p,) a Gaussian around its centre; 0 for a background cell."""
    object_weights: np.ndarray
    cell_weights: np.ndarray
    """(p,) of the objectness loss. It is 0 in difficult boxes and ignore regions."""
    refined_cells: np.ndarray
    """(r,) the cell of each box's object."""
    is_predicted: np.ndarray
    """(r, 1) whether it starts from that cell's prediction, rather than from the true box."""
    jitter: np.ndarray
    """(r, 4) added to the edges, as a fraction of the box's sides."""
    channel_scales: np.ndarray
    """(token width,) the dropout mask."""


def compute_targets(
    plan: BoxHeadPlan, view: View, token_width: int, rng: np.random.Generator
) -> Targets:
    """Return the targets of `view`, with a new random sample of refiner boxes and dropout."""
    ys, xs = (
        (np.arange(n * CELLS_PER_TOKEN, dtype=np.float32) + 0.5) / CELLS_PER_TOKEN
        for n in plan.grid_shape
    )
    all_weights = plan.get_object_weights(view)
    objects = np.flatnonzero(all_weights)[: len(ys) * len(xs) - 1]
    # The last object is a placeholder without weight, for a view that has none.
    boxes = np.vstack([view.token_boxes[objects], [-1002, -1002, -1000, -1000]], dtype=np.float32)
    weights = np.append(all_weights[objects], 0)
    classes = np.append(plan.get_class_indices(view)[objects], -1)
    sigmas = np.maximum(_PRIOR_FRACTION * geometry.compute_sizes(boxes), _MIN_PRIOR_SIGMA)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    dx, dy = (((at[:, None] - centres[:, i]) / sigmas[:, i]) ** 2 for i, at in enumerate((xs, ys)))
    distances = (dy[:, None] + dx).reshape(-1, len(boxes))
    # The highest density wins, so a small object keeps its cells at the centre of a large one.
    is_far = distances > -2 * np.log(_MIN_PRIOR)
    ids = np.where(is_far, np.inf, distances + 2 * np.log(sigmas.prod(axis=1))).argmin(axis=1)
    priors = np.exp(-0.5 * distances[np.arange(len(ids)), ids])
    priors[priors < _MIN_PRIOR] = 0

    is_trained = np.isin(view.labels, plan.labels)
    ignored = np.vstack([view.boxes[view.difficult & is_trained], view.ignore_regions])
    is_counted = np.ones((len(ys), len(xs)), bool)
    for left, top, right, bottom in ignored * (CELLS_PER_TOKEN / PIXELS_PER_TOKEN):
        is_counted[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))] = False
    # A large object has many cells, which would outweigh the small objects.
    size_weights = weights * _MIN_PRIOR_SIGMA / np.sqrt(sigmas.prod(axis=1))
    cell_weights = np.where(priors > 0, size_weights[ids], is_counted.ravel())

    chances = (
        priors**3 * (weights / np.bincount(ids, priors**3, len(boxes)).clip(1e-9))[ids] + 1e-12
    )
    cells = rng.choice(len(ids), REFINED_BOX_COUNT, p=chances / chances.sum())
    is_predicted = rng.random((len(cells), 1)) < _PREDICTED_BOX_PROBABILITY
    spreads = np.where(is_predicted, _JITTER_RANGE[0], rng.uniform(*_JITTER_RANGE, (len(cells), 1)))
    return Targets(
        ids.astype(np.int32),
        boxes[ids],
        classes[ids].astype(np.int32),
        priors,
        weights[ids].astype(np.float32),
        cell_weights.astype(np.float32),
        cells.astype(np.int32),
        is_predicted,
        (spreads * rng.standard_normal((len(cells), 4)).clip(-2, 2)).astype(np.float32),
        (rng.random(token_width) > _TOKEN_DROPOUT) / np.float32(1 - _TOKEN_DROPOUT),
    )
