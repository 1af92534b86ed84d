"""The functions of the Array API that mixdet's graphs use, on symbolic tensors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from mixdet.graph.tensor import END, Tensor, apply_op, convert_tensor

float16, float32, int64 = np.float16, np.float32, np.int64

abs, cos, exp = partial(apply_op, "Abs"), partial(apply_op, "Cos"), partial(apply_op, "Exp")
floor, log, round = partial(apply_op, "Floor"), partial(apply_op, "Log"), partial(apply_op, "Round")
sin, sinh, sqrt = partial(apply_op, "Sin"), partial(apply_op, "Sinh"), partial(apply_op, "Sqrt")
tanh, where = partial(apply_op, "Tanh"), partial(apply_op, "Where")


def _reduce(operator: str, x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    axes = np.ravel(range(x.ndim) if axis is None else axis) % x.ndim
    return apply_op(operator, x, axes, keepdims=keepdims)


max, min = partial(_reduce, "ReduceMax"), partial(_reduce, "ReduceMin")
mean, sum = partial(_reduce, "ReduceMean"), partial(_reduce, "ReduceSum")


def argmax(x: Tensor, axis: int, keepdims: bool = False) -> Tensor:
    return apply_op("ArgMax", x, axis=axis, keepdims=keepdims)


def asarray(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    tensor = convert_tensor(value, dtype)
    return tensor if dtype is None else astype(tensor, dtype)


def astype(x: Tensor, dtype: DTypeLike) -> Tensor:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return x if x.dtype == dtype else apply_op("Cast", x, to=element_type)


def arange(stop: int | Tensor, dtype: DTypeLike = int64) -> Tensor:
    return astype(apply_op("Range", 0, stop, 1), dtype)


def log2(x: Tensor) -> Tensor:
    return log(x) / math.log(2)


def maximum(x: Tensor, other: Any) -> Tensor:
    return apply_op("Max", x, asarray(other, x.dtype))


def minimum(x: Tensor, other: Any) -> Tensor:
    return apply_op("Min", x, asarray(other, x.dtype))


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return apply_op("Clip", x, asarray(low, x.dtype), asarray(high, x.dtype))


def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    return apply_op("Concat", *tensors, axis=axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    return concat([apply_op("Unsqueeze", x, [axis]) for x in tensors], axis)


def reshape(x: Tensor, shape: Sequence[int | Tensor]) -> Tensor:
    if all(isinstance(length, int) for length in shape):
        return apply_op("Reshape", x, list(shape))
    static_shape = [n if isinstance(n, int) and n >= 0 else None for n in shape]
    return apply_op("Reshape", x, stack(shape), shape=static_shape)


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    return apply_op("Transpose", x, perm=axes)


def flip(x: Tensor, axis: int) -> Tensor:
    return apply_op("Slice", x, [-1], [-END], [axis], [-1], shape=x.static_shape)


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return apply_op("Gather", x, indices, axis=axis)


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    indices = apply_op("NonZero", x)
    return tuple(indices[axis] for axis in range(x.ndim))
