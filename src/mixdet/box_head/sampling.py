"""Sampling feature maps and pixels on a rectangular lattice for each box."""

from typing import NamedTuple

from mixdet.box_head.layers import get_grid_size, take_rows
from mixdet.box_head.primitives import Array

PIXELS_PER_TOKEN = 16

_LEVEL_COUNT = 5


class Mipmap(NamedTuple):
    """An image at `PIXELS_PER_TOKEN` and at each half of that, with values from -2 to 2."""

    image: Array
    """(height, width, 3) the finest level."""
    pixels: Array
    """(n, 3) all levels, each in row-major order."""


def build_mipmap(image: Array) -> Mipmap:
    """Return the mipmap of a uint8 RGB `image` whose sides are whole tokens."""
    xp = image.__array_namespace__()
    levels = [xp.astype(image, xp.float32) * (1 / 64) - 2]
    for _ in range(_LEVEL_COUNT - 1):
        rows = levels[-1][0::2, ...] + levels[-1][1::2, ...]
        levels.append((rows[:, 0::2, :] + rows[:, 1::2, :]) * 0.25)
    return Mipmap(levels[0], xp.concat([xp.reshape(level, (-1, 3)) for level in levels]))


def interpolate_positions(
    starts: Array, stops: Array, low: float, high: float, count: int
) -> Array:
    """Return (n, `count`) positions: the centres of equal steps from the fraction `low` of the
    way from each of `starts` to its stop, to the fraction `high`."""
    xp = starts.__array_namespace__()
    fractions = low + (xp.arange(count, dtype=xp.float32) + 0.5) * ((high - low) / count)
    return starts[:, None] + (stops - starts)[:, None] * fractions


def sample_pixels(mipmap: Mipmap, ys: Array, xs: Array, spacing: Array) -> Array:
    """Return the (n, a, b, 3) bilinear samples at (n, a) `ys` by (n, b) `xs`, from the level that
    suits each box's `spacing`, (n,), between samples. The image's border is repeated outside it."""
    xp, size = ys.__array_namespace__(), get_grid_size(mipmap.image)
    width, height = size[0], size[1]
    levels = xp.clip(xp.round(xp.log2(spacing * PIXELS_PER_TOKEN)), 0, _LEVEL_COUNT - 1)
    scales, index_type = (0.5**levels)[:, None], xp.arange(0).dtype

    def compute_taps(positions: Array, length: Array) -> tuple[Array, Array]:
        last = xp.round(length * scales) - 1
        centres = xp.minimum(xp.maximum(positions * (PIXELS_PER_TOKEN * scales) - 0.5, 0.0), last)
        first = xp.minimum(xp.floor(centres), last - 1)
        return xp.astype(first, index_type), centres - first

    (rows, y_weights), (columns, x_weights) = compute_taps(ys, height), compute_taps(xs, width)
    strides = xp.astype(xp.round(width * scales), index_type)
    # The finer levels' pixel counts are a geometric series.
    offsets = xp.astype(xp.round(height * width * (1 - scales * scales) / 0.75), index_type)
    starts = offsets + rows * strides
    # Colour channels are merged into the last axis, since an axis of length 3 is slow.
    (_, row_count), (_, column_count) = ys.shape, xs.shape
    shape = -1, row_count, 3 * column_count
    x_weights = xp.reshape(xp.stack([x_weights] * 3, axis=-1), (-1, 1, 3 * column_count))

    def interpolate_row(row_starts: Array) -> Array:
        indices = xp.reshape(row_starts[:, :, None] + columns[:, None, :], (-1,))
        left, right = (
            xp.reshape(take_rows(mipmap.pixels, i), shape) for i in (indices, indices + 1)
        )
        return left + (right - left) * x_weights

    top, bottom = interpolate_row(starts), interpolate_row(starts + strides)
    samples = top + (bottom - top) * y_weights[:, :, None]
    return xp.reshape(samples, (-1, row_count, column_count, 3))


def compute_sampling_weights(positions: Array, spacing: Array, centres: Array) -> Array:
    """Return the (n, a, cells) weights at (n, a) `positions` of the cells with `centres`, from
    `compute_centres`.

    The kernel is triangular, and widens with each box's `spacing`, (n,), to prevent aliasing.
    """
    xp = positions.__array_namespace__()
    distances = xp.abs(xp.minimum(xp.maximum(positions, 0.5), centres[-1])[:, :, None] - centres)
    weights = xp.maximum(xp.maximum(spacing, 1.0)[:, None, None] - distances, 0.0)
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def sample_features(features: Array, row_weights: Array, column_weights: Array) -> Array:
    """Return (n, a, b, channels) samples of (rows, columns, channels) `features`, as products
    with the (n, a, rows) and (n, b, columns) weights. It is fastest if a is the smaller."""
    xp, (rows, columns, channels) = features.__array_namespace__(), features.shape
    planes = xp.reshape(xp.permute_dims(features, (0, 2, 1)), (rows, -1))
    sampled_rows = xp.reshape(row_weights, (-1, rows)) @ planes
    row_count, column_count = row_weights.shape[1], column_weights.shape[1]
    sampled_rows = xp.reshape(sampled_rows, (-1, row_count * channels, columns))
    samples = sampled_rows @ xp.permute_dims(column_weights, (0, 2, 1))
    samples = xp.reshape(samples, (-1, row_count, channels, column_count))
    return xp.permute_dims(samples, (0, 1, 3, 2))
