"""The features on which the mixtures' templates score a box: warped HOG, colour and tokens."""

import math

from mixdet.box_head.layers import compute_centres, normalise_channels
from mixdet.box_head.primitives import Array, apply_relu
from mixdet.box_head.sampling import (
    Mipmap,
    compute_sampling_weights,
    interpolate_positions,
    sample_features,
    sample_pixels,
)

CELL_COUNT = 6
"""A template has this many rows and columns."""
HOG_SPAN = slice(0, 27)
PROJECTION_WIDTH = 288
CHANNEL_COUNT = 31 + 32 + 8 + 4
"""27 of HOG, 3 of colour, 1 of geometry; and the tokens of 3 x 3 cells, the box and its context."""
DESCRIPTOR_LENGTH = CELL_COUNT**2 * CHANNEL_COUNT

_ORIENTATION_COUNT, _CELL_PIXELS, _MARGIN = 18, 4, 0.1
_CELL_TOKEN_WIDTH = 128
_BOX_EXTENT, _CONTEXT_EXTENT = 0.8, 2
_GEOMETRY_BIN_COUNT = 12
_HOG_GAIN, _COLOUR_GAIN, _GEOMETRY_GAIN = 0.4, 0.25, 0.45
_CELL_TOKEN_GAIN, _BOX_TOKEN_GAIN, _CONTEXT_GAIN = 0.07, 0.11, 0.07


def describe_boxes(projected_tokens: Array, mipmap: Mipmap, boxes: Array, *, colour: bool) -> Array:
    """Return the descriptors of n `boxes`: each is a flattened (`CELL_COUNT`, `CELL_COUNT`,
    `CHANNEL_COUNT`) array.

    `projected_tokens` is (rows, columns, `PROJECTION_WIDTH`). Values are from -0.5 to 0.5, and
    each kind has a gain that sets its share of the SVM's regulariser. The values that describe the
    whole box are spread over the cells.
    """
    xp, warps = boxes.__array_namespace__(), warp_boxes(mipmap, boxes)

    def pool_tokens(width: int, count: int, extent: float) -> Array:
        return normalise_channels(pool_boxes(projected_tokens[..., :width], boxes, count, extent))

    def spread_values(values: Array) -> Array:
        channels = math.prod(values.shape[1:]) // CELL_COUNT**2
        return xp.reshape(values, (-1, CELL_COUNT, CELL_COUNT, channels))

    cells = xp.reshape(pool_tokens(_CELL_TOKEN_WIDTH, 3, 1), (-1, 3, 3, 2, _CELL_TOKEN_WIDTH // 2))
    groups = [
        _HOG_GAIN * compute_hog(warps),
        colour * _COLOUR_GAIN * compute_colours(warps),
        _GEOMETRY_GAIN * spread_values(_encode_geometry(boxes)),
        _CELL_TOKEN_GAIN * spread_values(xp.permute_dims(cells, (0, 1, 3, 2, 4))),
        _BOX_TOKEN_GAIN * spread_values(pool_tokens(PROJECTION_WIDTH, 1, _BOX_EXTENT)),
        _CONTEXT_GAIN * spread_values(pool_tokens(PROJECTION_WIDTH // 2, 1, _CONTEXT_EXTENT)),
    ]
    return xp.reshape(xp.clip(xp.concat(groups, axis=-1), -0.5, 0.5), (-1, DESCRIPTOR_LENGTH))


def embed_boxes(last_layer: Array, boxes: Array) -> Array:
    """Return (n, width) unit vectors: each box's mean of the backbone's most abstract tokens."""
    xp, means = boxes.__array_namespace__(), pool_boxes(last_layer, boxes, 1, _BOX_EXTENT)[:, 0, 0]
    return means / xp.sqrt(xp.sum(means * means, axis=1, keepdims=True) + 1e-6)


def _encode_geometry(boxes: Array) -> Array:
    """Return (n, 3, bins): soft bins of the log width, the log height and their difference."""
    xp = boxes.__array_namespace__()
    sizes = xp.log2(boxes[:, 2:] - boxes[:, :2])
    values = xp.concat([1.7 * (sizes - 2), 2.5 * (sizes[:, :1] - sizes[:, 1:])], axis=1)
    centres = xp.arange(_GEOMETRY_BIN_COUNT, dtype=xp.float32) - (_GEOMETRY_BIN_COUNT - 1) / 2
    return xp.exp(-0.5 * (values[:, :, None] - centres) ** 2)


def pool_boxes(features: Array, boxes: Array, count: int, extent: float = 1) -> Array:
    """Return (n, `count`, `count`, channels): the token map `features` averaged over equal cells of
    each box, after its sides are multiplied by `extent`."""
    weights = []
    for axis in (1, 0):
        starts, stops, margin = boxes[:, axis], boxes[:, axis + 2], (extent - 1) / 2
        positions = interpolate_positions(starts, stops, -margin, 1 + margin, count)
        spacing = (stops - starts) * (0.7 * extent / count)
        weights.append(
            compute_sampling_weights(positions, spacing, compute_centres(features, 1 - axis))
        )
    return sample_features(features, *weights)


def warp_boxes(mipmap: Mipmap, boxes: Array) -> Array:
    """Return the square warps of `boxes` and a margin, with a ring of pixels for the gradient."""
    xp, side = boxes.__array_namespace__(), CELL_COUNT * _CELL_PIXELS + 2
    xs, ys = (
        interpolate_positions(boxes[:, i], boxes[:, i + 2], -_MARGIN, 1 + _MARGIN, side)
        for i in (0, 1)
    )
    return sample_pixels(mipmap, ys, xs, xp.sqrt((xs[:, 1] - xs[:, 0]) * (ys[:, 1] - ys[:, 0])))


def compute_hog(warps: Array) -> Array:
    """Return (n, 6, 6, 27) histograms of 18 signed and 9 unsigned orientations, from 0 to 1."""
    xp = warps.__array_namespace__()
    grey = warps[..., 0] + warps[..., 1] + warps[..., 2]
    dx, dy = grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
    gradients = xp.reshape(xp.stack([dx, dy, xp.sqrt(dx * dx + dy * dy)], axis=-1), (-1, 3))
    # A gradient votes for the orientations within 1.5 bins of its own.
    step = 2 * math.pi / _ORIENTATION_COUNT
    angles = xp.arange(_ORIENTATION_COUNT, dtype=xp.float32) * step
    directions = xp.stack([xp.cos(angles), xp.sin(angles), 0 * angles - math.cos(1.5 * step)])
    votes = apply_relu(gradients @ directions)
    cells = _pool_cells(xp.reshape(votes, (-1, *dx.shape[1:], _ORIENTATION_COUNT)))
    energies = xp.sum(cells * cells, axis=-1, keepdims=True)
    energies = energies + xp.mean(energies, axis=(1, 2), keepdims=True) + 1e-4
    cells, half = cells / xp.sqrt(energies), _ORIENTATION_COUNT // 2
    return xp.sqrt(xp.concat([cells, cells[..., :half] + cells[..., half:]], axis=-1))


def compute_colours(warps: Array) -> Array:
    """Return (n, 6, 6, 3) the luminance and two opponent colours of each cell, from -1 to 1."""
    xp = warps.__array_namespace__()
    opponents = [[1 / 6, 0.5, 0.25], [1 / 6, -0.5, 0.25], [1 / 6, 0, -0.5]]
    return xp.tanh(
        _pool_cells(warps[:, 1:-1, 1:-1, :]) @ (2 * xp.asarray(opponents, dtype=xp.float32))
    )


def _pool_cells(pixels: Array) -> Array:
    """Return the mean of each cell of (n, 24, 24, channels) `pixels`, with bilinear weights."""
    xp, (_, side, _, channels) = pixels.__array_namespace__(), pixels.shape
    centres = (xp.arange(CELL_COUNT, dtype=xp.float32)[None, :] + 0.5) * _CELL_PIXELS
    spacing = xp.asarray([_CELL_PIXELS], dtype=xp.float32)
    weights = compute_sampling_weights(centres, spacing, compute_centres(pixels, 1))[0, ...]
    rows = weights @ xp.reshape(pixels, (-1, side, side * channels))
    return weights @ xp.reshape(rows, (-1, CELL_COUNT, side, channels))
