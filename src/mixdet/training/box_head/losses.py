"""The training loss of the box head on one view, in JAX."""

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from mixdet.box_head.layers import Parameters, apply_linear, get_grid_size
from mixdet.box_head.network import (
    CELLS_PER_TOKEN,
    MAX_EDGE_OFFSET,
    STEP_COUNT,
    DenseOutput,
    compute_cell_centres,
    constrain_boxes,
    decode_boxes,
    refine_boxes,
    run_dense_head,
)
from mixdet.box_head.primitives import Array
from mixdet.box_head.sampling import Mipmap, build_mipmap
from mixdet.training.box_head.targets import Targets


def compute_loss(
    parameters: Parameters, tokens: Array, pixels: Array, targets: Targets, object_count: float
) -> Array:
    """Return the loss on standardised `tokens`. `object_count` is the dataset's mean per view."""
    mipmap = build_mipmap(pixels)
    dense = run_dense_head(parameters, tokens, mipmap)
    predicted = decode_boxes(dense)
    dense_loss = _compute_dense_loss(parameters, dense, predicted, targets) / object_count
    return dense_loss + _compute_refiner_loss(parameters, dense, mipmap, predicted, targets)


def _compute_dense_loss(
    parameters: Parameters, dense: DenseOutput, predicted: Array, targets: Targets
) -> Array:
    """Return the loss summed over objects. The cells that are central and predict an object's box
    well are its positives, as in task-aligned assignment (Feng et al. 2021)."""
    ids, cell_count = targets.object_ids, len(targets.object_ids)

    def normalise_by_object(values: Array) -> Array:
        totals = jax.ops.segment_sum(values, ids, cell_count)[ids]
        return targets.object_weights * values / (totals + 1e-9)

    ious, generalised_ious = _compute_ious(predicted, targets.boxes)
    ious = stop_gradient(ious)
    alignments = targets.priors * (ious + 0.1) ** 3
    maxima = jax.ops.segment_max(jnp.stack([alignments, ious], 1), ids, cell_count)[ids]
    objectness = alignments / (maxima[:, 0] + 1e-9) * jnp.sqrt(maxima[:, 1].clip(0.1))
    cross_entropies = optax.sigmoid_binary_cross_entropy(dense.objectness, objectness)
    centres = compute_cell_centres(dense)
    distances = jnp.concat([centres - targets.boxes[:, :2], targets.boxes[:, 2:] - centres], axis=1)
    errors = jnp.abs(dense.distances - jnp.arcsinh(distances)).mean(axis=1)
    log_probabilities = jax.nn.log_softmax(apply_linear(parameters, "classes", dense.trunk))
    for axis in (0, 1):
        log_probabilities = jnp.repeat(log_probabilities, CELLS_PER_TOKEN, axis)
    one_hot = jax.nn.one_hot(targets.classes, log_probabilities.shape[-1])
    class_errors = -(one_hot * log_probabilities.reshape(cell_count, -1)).sum(axis=1)
    return (
        0.3 * targets.cell_weights @ cross_entropies
        + 2 * normalise_by_object(alignments) @ (1 - generalised_ious)
        + normalise_by_object(jnp.sqrt(targets.priors)) @ errors
        + 0.3 * normalise_by_object(targets.priors) @ class_errors
    )


def _compute_refiner_loss(
    parameters: Parameters, dense: DenseOutput, mipmap: Mipmap, predicted: Array, targets: Targets
) -> Array:
    """Return the mean loss of the edge positions, the refined boxes and their predicted IoU."""
    cells, grid_size = targets.refined_cells, get_grid_size(dense.trunk)
    truth = constrain_boxes(targets.boxes[cells], grid_size)
    boxes = jnp.where(targets.is_predicted, stop_gradient(predicted[cells]), truth)
    boxes = boxes + targets.jitter * jnp.tile(boxes[:, 2:] - boxes[:, :2], 2)
    boxes = constrain_boxes(boxes, grid_size)
    refined = refine_boxes(parameters, dense.edge_features, mipmap, boxes)
    sizes = boxes[:, 2:] - boxes[:, :2]
    offsets = (truth - boxes) / (MAX_EDGE_OFFSET * jnp.concat([sizes, -sizes], axis=1))
    steps = ((offsets + 1) * (STEP_COUNT / 2) - 0.5).clip(0, STEP_COUNT - 1)
    nearest_steps = jnp.maximum(1 - jnp.abs(steps[..., None] - jnp.arange(STEP_COUNT)), 0)
    ious, generalised_ious = _compute_ious(refined.boxes, truth)
    losses = (
        optax.softmax_cross_entropy(refined.step_logits, nearest_steps).mean(axis=1)
        + 3 * (1 - generalised_ious)
        + 2 * optax.sigmoid_binary_cross_entropy(refined.iou_logits, stop_gradient(ious))
    )
    return jnp.mean(losses * (targets.priors[cells] > 0))


def _compute_ious(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the IoU and the generalised IoU of corresponding rows of the boxes `a` and `b`."""

    def compute_area(starts: Array, stops: Array) -> Array:
        sides = jnp.maximum(stops - starts, 0)
        return sides[:, 0] * sides[:, 1]

    lower, upper = jnp.minimum(a, b), jnp.maximum(a, b)
    intersection = compute_area(upper[:, :2], lower[:, 2:])
    union = (
        compute_area(a[:, :2], a[:, 2:]) + compute_area(b[:, :2], b[:, 2:]) - intersection + 1e-6
    )
    hull = compute_area(lower[:, :2], upper[:, 2:]) + 1e-6
    return intersection / union, intersection / union - (1 - union / hull)
