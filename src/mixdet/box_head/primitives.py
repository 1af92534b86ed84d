"""The operations that the Array API lacks, for numpy and JAX. `graph` registers ONNX's."""

from functools import singledispatch
from typing import Any

from mixdet.ops.nms import apply_nms

type Array = Any
"""An array of numpy or JAX, or a symbolic tensor, whose `shape` may hold tensors."""


@singledispatch
def select_by_nms(boxes: Array, scores: Array, iou: Array) -> Array:
    """Return the indices of the (n, 4) `boxes` that NMS at `iou` keeps, by decreasing `scores`."""
    return apply_nms(boxes, scores, metric="iou", threshold=float(iou))


@singledispatch
def compute_log_sigmoid(x: Array) -> Array:
    return -x.__array_namespace__().logaddexp(-x, 0.0)


@singledispatch
def compute_softmax(logits: Array) -> Array:
    xp = logits.__array_namespace__()
    exponentials = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
    return exponentials / xp.sum(exponentials, axis=-1, keepdims=True)


@singledispatch
def apply_relu(x: Array) -> Array:
    return x.__array_namespace__().maximum(x, 0.0)


@singledispatch
def convolve(
    x: Array, weight: Array, bias: Array, kernel_shape: tuple[int, int], dilation: int
) -> Array:
    """Return the zero-padded convolution of (..., rows, columns, channels) `x`.

    Each side of `kernel_shape` is 1 or 3. `weight` is (kernel rows * columns * channels, outputs).
    """
    xp = x.__array_namespace__()
    for axis in (-2, -3):
        if kernel_shape[axis + 3] > 1:
            length, trailing = x.shape[axis], (slice(None),) * (-axis - 1)
            zeros = xp.zeros((*x.shape[:axis], dilation, *x.shape[axis + 1 :]), dtype=x.dtype)
            padded = xp.concat([zeros, x, zeros], axis=axis)
            before, after = (padded[..., i : i + length, *trailing] for i in (0, 2 * dilation))
            x = xp.concat([before, x, after], axis=-1)
    return multiply_add(x, weight, bias)


def multiply_add(x: Array, weight: Array, bias: Array) -> Array:
    """Return `x` @ `weight` + `bias`, as one matrix product whatever the rank of `x`."""
    xp = x.__array_namespace__()
    product = xp.reshape(x, (-1, weight.shape[0])) @ weight + bias
    return xp.reshape(product, (*x.shape[:-1], weight.shape[1]))
