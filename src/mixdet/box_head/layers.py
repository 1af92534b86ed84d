"""The layers of the box head. Arrays are float32 with channels last, from any Array API library."""

from collections.abc import Mapping

from mixdet.box_head.primitives import Array, convolve, multiply_add

type Parameters = Mapping[str, Array]
"""A layer NAME has `NAME.weight`, (inputs, outputs), and `NAME.bias`, (outputs,)."""


def apply_linear(parameters: Parameters, name: str, x: Array) -> Array:
    """Return layer `name` applied to the last axis of `x`."""
    return multiply_add(x, parameters[f"{name}.weight"], parameters[f"{name}.bias"])


def apply_convolution(
    parameters: Parameters,
    name: str,
    x: Array,
    dilation: int = 1,
    kernel_shape: tuple[int, int] = (3, 3),
) -> Array:
    """Return the zero-padded convolution `name` of (..., rows, columns, channels) `x`."""
    weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
    return convolve(x, weight, bias, kernel_shape, dilation)


def normalise_channels(x: Array) -> Array:
    """Return `x` with a root mean square of 1 along its last axis."""
    xp = x.__array_namespace__()
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def take_rows(x: Array, rows: Array) -> Array:
    return x.__array_namespace__().take(x, rows, axis=0)


def compute_centres(x: Array, axis: int) -> Array:
    """Return the float32 centres of the cells along `axis` of `x`: 0.5, 1.5 and so on."""
    xp = x.__array_namespace__()
    return xp.arange(x.shape[axis], dtype=xp.float32) + 0.5


def get_grid_size(x: Array) -> Array:
    """Return the float32 width and height of (rows, columns, channels) `x`."""
    xp = x.__array_namespace__()
    return xp.stack([xp.asarray(x.shape[axis], dtype=xp.float32) for axis in (1, 0)])


def fold_cells(x: Array, factor: int) -> Array:
    """Return (rows, columns, channels) `x` with each `factor` x `factor` block as one position."""
    xp, (rows, columns, channels) = x.__array_namespace__(), x.shape
    blocks = xp.reshape(x, (-1, factor, columns // factor, factor * channels))
    shape = rows // factor, -1, factor**2 * channels
    return xp.reshape(xp.permute_dims(blocks, (0, 2, 1, 3)), shape)


def unfold_cells(x: Array, factor: int) -> Array:
    """Return the inverse of `fold_cells`: a pixel shuffle."""
    xp, (rows, columns, channels) = x.__array_namespace__(), x.shape
    blocks = xp.permute_dims(
        xp.reshape(x, (rows, columns, factor, channels // factor)), (0, 2, 1, 3)
    )
    return xp.reshape(blocks, (rows * factor, -1, channels // factor**2))
