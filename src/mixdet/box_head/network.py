"""The trained network: a class-agnostic dense head, and an edge refiner with an IoU prediction."""

from typing import NamedTuple

from mixdet.box_head.layers import (
    Parameters,
    apply_convolution,
    apply_linear,
    compute_centres,
    fold_cells,
    get_grid_size,
    normalise_channels,
    unfold_cells,
)
from mixdet.box_head.primitives import Array, apply_relu, compute_softmax
from mixdet.box_head.sampling import (
    Mipmap,
    compute_sampling_weights,
    interpolate_positions,
    sample_features,
    sample_pixels,
)

CELLS_PER_TOKEN = 2
"""The resolution of the dense head's output."""
STEP_COUNT, MAX_EDGE_OFFSET = 16, 0.36
"""An edge's strip has this many steps across it, within this fraction of the box to each side."""
MIN_BOX_SIDE = 0.1

_TRUNK_WIDTH, _BOTTLENECK_WIDTH, _FINE_WIDTH, _STEM_WIDTH = 96, 48, 32, 16
_DILATIONS = (1, 2, 4)
_EDGE_CHANNELS, _COMPARED_CHANNELS = 16, 6
_STRIP_LENGTH, _STRIP_WIDTH, _PROFILE_WIDTH = 10, 16, 48


def get_layer_shapes(token_width: int) -> dict[str, tuple[int, int]]:
    """Return the (inputs, outputs) of each layer."""
    shapes = {"input": (token_width, _TRUNK_WIDTH)}
    for dilation in _DILATIONS:
        shapes[f"reduce{dilation}"] = _TRUNK_WIDTH, _BOTTLENECK_WIDTH
        shapes[f"mix{dilation}"] = 9 * _BOTTLENECK_WIDTH, _BOTTLENECK_WIDTH
        shapes[f"expand{dilation}"] = _BOTTLENECK_WIDTH, _TRUNK_WIDTH
    return shapes | {
        "upsample": (_TRUNK_WIDTH, CELLS_PER_TOKEN**2 * _FINE_WIDTH),
        "stem1": (4 * 4 * 3, _STEM_WIDTH),
        "stem2": (2 * 2 * _STEM_WIDTH, _FINE_WIDTH),
        "fine1": (9 * _FINE_WIDTH, _FINE_WIDTH),
        "fine2": (9 * _FINE_WIDTH, _FINE_WIDTH),
        "dense": (_FINE_WIDTH, 5),
        "edge_features": (_FINE_WIDTH, _EDGE_CHANNELS),
        "strip1": (_EDGE_CHANNELS + 3 + _COMPARED_CHANNELS + 3 + 1, _STRIP_WIDTH),
        "strip2": (9 * _STRIP_WIDTH, _PROFILE_WIDTH // 2),
        "edge_embedding": (4 + 2, _PROFILE_WIDTH),
        "step_embedding": (STEP_COUNT, _PROFILE_WIDTH),
        "profile1": (3 * _PROFILE_WIDTH, _PROFILE_WIDTH),
        "profile2": (3 * _PROFILE_WIDTH, _PROFILE_WIDTH),
        "steps": (_PROFILE_WIDTH, 1),
        "iou1": (2 * _PROFILE_WIDTH + 1, _PROFILE_WIDTH),
        "iou2": (_PROFILE_WIDTH, 1),
    }


class DenseOutput(NamedTuple):
    """The predictions at the p cells of the fine level, in row-major order."""

    objectness: Array
    """(p,) logits."""
    distances: Array
    """(p, 4) the asinh of the distance to the object's left, top, right and bottom edges."""
    trunk: Array
    """(token rows, token columns, channels) the features before upsampling."""
    edge_features: Array
    """(rows, columns, channels) the input of `refine_boxes`."""


def run_dense_head(parameters: Parameters, tokens: Array, mipmap: Mipmap) -> DenseOutput:
    """Return the dense predictions for (rows, columns, width) `tokens` and the image's pixels."""
    xp, trunk = tokens.__array_namespace__(), apply_linear(parameters, "input", tokens)
    for dilation in _DILATIONS:
        x = apply_relu(apply_linear(parameters, f"reduce{dilation}", normalise_channels(trunk)))
        x = apply_relu(apply_convolution(parameters, f"mix{dilation}", x, dilation))
        trunk = trunk + apply_linear(parameters, f"expand{dilation}", x)
    trunk = normalise_channels(trunk)
    stem = apply_relu(apply_linear(parameters, "stem1", fold_cells(mipmap.image, 4)))
    fine = unfold_cells(apply_linear(parameters, "upsample", trunk), CELLS_PER_TOKEN)
    fine = fine + apply_linear(parameters, "stem2", fold_cells(stem, 2))
    x = apply_relu(apply_convolution(parameters, "fine1", apply_relu(fine)))
    fine = fine + apply_convolution(parameters, "fine2", x)
    dense = xp.reshape(apply_linear(parameters, "dense", fine), (-1, 5))
    return DenseOutput(
        dense[:, 0],
        dense[:, 1:],
        trunk,
        apply_linear(parameters, "edge_features", fine),
    )


def compute_cell_centres(dense: DenseOutput) -> Array:
    """Return the (p, 2) x and y of the cells."""
    xp = dense.distances.__array_namespace__()
    ys, xs = (compute_centres(dense.edge_features, axis) / CELLS_PER_TOKEN for axis in (0, 1))
    return xp.reshape(xp.stack([xs + 0 * ys[:, None], 0 * xs + ys[:, None]], axis=-1), (-1, 2))


def decode_boxes(dense: DenseOutput) -> Array:
    """Return the (p, 4) box that each cell predicts, unclipped."""
    xp, centres = dense.distances.__array_namespace__(), compute_cell_centres(dense)
    distances = xp.sinh(xp.clip(dense.distances, -6, 6))
    return xp.concat([centres - distances[:, :2], centres + distances[:, 2:]], axis=1)


def constrain_boxes(boxes: Array, size: Array) -> Array:
    """Return `boxes` inside a grid of `size` tokens, with sides of at least `MIN_BOX_SIDE`."""
    xp = boxes.__array_namespace__()
    starts = xp.minimum(xp.maximum(boxes[:, :2], 0.0), size - MIN_BOX_SIDE)
    stops = xp.maximum(xp.minimum(boxes[:, 2:], size), starts + MIN_BOX_SIDE)
    return xp.concat([starts, stops], axis=1)


class RefinerOutput(NamedTuple):
    boxes: Array
    """(n, 4) the refined boxes, unclipped."""
    step_logits: Array
    """(n, 4, `STEP_COUNT`) the position of each edge, from outside to inside the input box."""
    iou_logits: Array
    """(n,) of each refined box's IoU with its object."""


def refine_boxes(
    parameters: Parameters, edge_features: Array, mipmap: Mipmap, boxes: Array
) -> RefinerOutput:
    """Move each edge of the (n, 4) `boxes` to its expected position. One network serves all."""
    xp, sizes = boxes.__array_namespace__(), boxes[:, 2:] - boxes[:, :2]
    strips = _sample_strips(edge_features, mipmap, boxes)
    strips = xp.reshape(strips, (-1, *strips.shape[2:]))
    x = apply_relu(apply_convolution(parameters, "strip1", strips, kernel_shape=(1, 1)))
    x = apply_relu(apply_convolution(parameters, "strip2", x))
    # An object's extreme points set its box, hence the maximum along the edge.
    x = xp.concat([xp.max(x, axis=1), xp.mean(x, axis=1)], axis=-1)
    x = xp.reshape(x, (-1, 4, STEP_COUNT, _PROFILE_WIDTH))
    log_sizes = xp.log(xp.concat([sizes, sizes], axis=1))[:, :, None]
    embedding = parameters["edge_embedding.weight"]
    edges = embedding[:4, :] + parameters["edge_embedding.bias"] + log_sizes * embedding[4, :]
    edges = edges + xp.flip(log_sizes, axis=1) * embedding[5, :]
    x = x + edges[:, :, None, :] + parameters["step_embedding.weight"]
    for name, dilation in (("profile1", 1), ("profile2", 2)):
        x = x + apply_relu(apply_convolution(parameters, name, x, dilation, (1, 3)))
    logits = apply_linear(parameters, "steps", x)[..., 0]
    probabilities = compute_softmax(logits)
    steps = (xp.arange(STEP_COUNT, dtype=xp.float32) + 0.5) * (2 / STEP_COUNT) - 1
    offsets = xp.sum(probabilities * steps, axis=-1)
    spreads = xp.sum(probabilities * xp.abs(steps - offsets[:, :, None]), axis=-1, keepdims=True)
    at_edge = xp.sum(probabilities[..., None] * x, axis=2)
    summary = xp.concat([at_edge, xp.mean(x, axis=2), 4 * spreads], axis=-1)
    hidden = xp.mean(apply_relu(apply_linear(parameters, "iou1", summary)), axis=1)
    refined = boxes + MAX_EDGE_OFFSET * offsets * xp.concat([sizes, -sizes], axis=1)
    return RefinerOutput(refined, logits, apply_linear(parameters, "iou2", hidden)[:, 0])


def _sample_strips(edge_features: Array, mipmap: Mipmap, boxes: Array) -> Array:
    """Return (n, 4 edges, along, across, channels): each edge's strip, from outside to inside."""
    xp, halves = boxes.__array_namespace__(), []
    for axis in (0, 1):
        starts, stops = boxes[:, axis], boxes[:, axis + 2]
        limit, step = MAX_EDGE_OFFSET, (stops - starts) * (2 * MAX_EDGE_OFFSET / STEP_COUNT)
        first = interpolate_positions(starts, stops, -limit, limit, STEP_COUNT)
        second = interpolate_positions(stops, starts, -limit, limit, STEP_COUNT)
        across = xp.concat([first, second], axis=1)
        along = interpolate_positions(boxes[:, 1 - axis], boxes[:, 3 - axis], 0, 1, _STRIP_LENGTH)
        if axis == 0:
            features, colours = edge_features, sample_pixels(mipmap, along, across, step)
        else:
            features = xp.permute_dims(edge_features, (1, 0, 2))
            colours = xp.permute_dims(sample_pixels(mipmap, across, along, step), (0, 2, 1, 3))
        along, across = CELLS_PER_TOKEN * along, CELLS_PER_TOKEN * across
        samples = sample_features(
            features,
            compute_sampling_weights(
                along, along[:, 1] - along[:, 0], compute_centres(features, 0)
            ),
            compute_sampling_weights(across, CELLS_PER_TOKEN * step, compute_centres(features, 1)),
        )
        is_outside = (across < 0) | (across > get_grid_size(features)[0])
        is_outside = xp.astype(is_outside, xp.float32)[:, None, :, None]
        strips = xp.concat([samples, colours, is_outside + 0 * colours[..., :1]], axis=-1)
        halves.append(xp.reshape(strips, (-1, _STRIP_LENGTH, 2, STEP_COUNT, strips.shape[-1])))
    strips = xp.stack([half[:, :, end, ...] for end in (0, 1) for half in halves], axis=1)
    # Differences from the box's centre tell the object from its neighbours and the background.
    compared = strips[..., _EDGE_CHANNELS - _COMPARED_CHANNELS : -1]
    centre = xp.mean(compared[:, :, 3:-3, -2:, :], axis=(1, 2, 3), keepdims=True)
    differences = compared - centre
    colours = differences[..., _COMPARED_CHANNELS:]
    colours = colours / xp.sqrt(xp.mean(colours * colours, axis=(1, 2, 3, 4), keepdims=True) + 0.01)
    channels = strips[..., :_EDGE_CHANNELS], strips[..., -1:], colours, xp.abs(colours)
    return xp.concat([*channels, xp.abs(differences[..., :_COMPARED_CHANNELS])], axis=-1)
