"""Symbolic tensors, each of whose operations is one ONNX node. The lengths of axes may be dynamic.

ndonnx does the same for the whole Array API, but it takes half a minute to trace the box head, and
wraps each matrix product and maximum in an `If` node.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 21
END = 2**62
"""A slice's stop that lies beyond any axis."""

# Shape inference reads constants up to this size.
_MAX_SHAPE_SIZE = 8
_MIN_COMPACT_SIZE = 100_000


@dataclass(frozen=True, eq=False)
class _Node:
    operator: str
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    outputs: list[Tensor]


def _define_operator(operator: str, *, is_reflected: bool = False) -> Callable[..., Tensor]:
    def apply_operator(self: Tensor, other: Any) -> Tensor:
        operands = self, convert_tensor(other, self.dtype)
        return apply_op(operator, *operands[:: -1 if is_reflected else 1])

    return apply_operator


class Tensor:
    """An input of a graph, a constant `value`, or an output of `node`."""

    __array_ufunc__ = None  # numpy then leaves `array * tensor` to this class.

    def __init__(
        self,
        dtype: DTypeLike,
        static_shape: Sequence[int | None],
        node: _Node | None = None,
        value: np.ndarray | None = None,
    ) -> None:
        self.dtype, self.static_shape = np.dtype(dtype), tuple(static_shape)
        self.node, self.value, self.ndim = node, value, len(static_shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The length of each axis: an int, or a tensor of rank 0 if it is dynamic."""
        lengths = apply_op("Shape", self)
        return tuple(lengths[i] if n is None else n for i, n in enumerate(self.static_shape))

    def __array_namespace__(self) -> Any:
        return import_module("mixdet.graph.array_api")

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is unknown while the graph is traced")

    def __getitem__(self, key: Any) -> Tensor:
        """Apply ints, None, an ellipsis, and slices whose bounds may be tensors."""
        items = list(key) if isinstance(key, tuple) else [key]
        position = next((i for i, item in enumerate(items) if item is ...), len(items))
        count = sum(item is not None and item is not ... for item in items)
        items[position : position + 1] = [slice(None)] * (self.ndim - count)
        result, axis = self, 0
        for item in items:
            if item is None:
                result = apply_op("Unsqueeze", result, [axis])
            elif isinstance(item, int):
                result, axis = apply_op("Gather", result, item, axis=axis), axis - 1
            elif (item.start, item.stop, item.step) != (None, None, None):
                result = result._slice_axis(axis, item)
            axis += 1
        return result

    def _slice_axis(self, axis: int, item: slice) -> Tensor:
        bounds = 0 if item.start is None else item.start, END if item.stop is None else item.stop
        start, stop = (n[None] if isinstance(n, Tensor) else [n] for n in bounds)
        shape = list(self.static_shape)
        is_static = isinstance(start, list) and isinstance(stop, list)
        shape[axis] = len(range(n)[item]) if (n := shape[axis]) and is_static else None
        return apply_op("Slice", self, start, stop, [axis], [item.step or 1], shape=shape)

    def __neg__(self) -> Tensor:
        return apply_op("Neg", self)

    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", is_reflected=True)
    __pow__, __rpow__ = _define_operator("Pow"), _define_operator("Pow", is_reflected=True)
    __truediv__, __matmul__ = _define_operator("Div"), _define_operator("MatMul")
    # Integer division truncates, so it needs operands of one sign.
    __floordiv__, __mod__ = _define_operator("Div"), _define_operator("Mod")
    __lt__, __gt__ = _define_operator("Less"), _define_operator("Greater")
    __ge__, __or__ = _define_operator("GreaterOrEqual"), _define_operator("Or")


def convert_tensor(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Return `value` if it is a tensor, and otherwise a constant of `dtype`."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value, dtype)
    return Tensor(array.dtype, array.shape, value=array)


def apply_op(
    operator: str, *inputs: Any, shape: Sequence[int | None] | None = None, **attributes: Any
) -> Tensor:
    """Return the output of one ONNX `operator`, with `shape` where inference cannot find it."""
    return apply_multiple_output_op(operator, 1, *inputs, shape=shape, **attributes)[0]


def apply_multiple_output_op(
    operator: str,
    output_count: int,
    *inputs: Any,
    shape: Sequence[int | None] | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """Return the outputs of one ONNX `operator`. An input of None is omitted."""
    tensors = [None if item is None else convert_tensor(item) for item in inputs]
    names = [f"input{i}" if item is not None else "" for i, item in enumerate(tensors)]
    output_names = [f"output{i}" for i in range(output_count)]
    types, values = {}, {}
    for name, item in zip(names, tensors, strict=True):
        if item is not None:
            types[name] = _describe_tensor(name, item).type
            if item.value is not None and item.value.size <= _MAX_SHAPE_SIZE:
                values[name] = numpy_helper.from_array(item.value)
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(operator, OPSET),
        helper.make_node(operator, names, output_names, **attributes),
        types,
        values,
    )
    node = _Node(operator, tensors, attributes, [])
    for name in output_names:
        result = inferred[name].tensor_type
        lengths = [dim.dim_value if dim.HasField("dim_value") else None for dim in result.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(result.elem_type)
        node.outputs.append(Tensor(dtype, lengths if shape is None else shape, node))
    return node.outputs


def build_model(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], *, is_compact: bool = True
) -> onnx.ModelProto:
    """Return the model that computes `outputs` from `inputs`, with only the nodes they need.

    If `is_compact`, large float32 constants are stored as float16, and cast back when loaded.
    """
    names = {tensor: name for name, tensor in inputs.items()}
    nodes, constants, pending = [], {}, list(outputs.values())

    def add_constant(value: np.ndarray) -> str:
        """Return the name of `value`, which equal constants share."""
        digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        if (name := f"constant_{digest.hexdigest()[:16]}") not in constants:
            stored_name = name
            if is_compact and value.dtype == np.float32 and value.size >= _MIN_COMPACT_SIZE:
                stored_name, value = f"{name}_half", value.astype(np.float16)
                cast = helper.make_node("Cast", [stored_name], [name], to=onnx.TensorProto.FLOAT)
                nodes.append(cast)
            constants[name] = numpy_helper.from_array(value, stored_name)
        return name

    while pending:
        tensor = pending[-1]
        if tensor in names:
            pending.pop()
        elif (node := tensor.node) is None:
            assert tensor.value is not None, "an input is missing"
            names[tensor] = add_constant(tensor.value)
        elif missing := [item for item in node.inputs if item is not None and item not in names]:
            pending += missing[::-1]
        else:
            for output in node.outputs:
                names[output] = f"{node.operator}{len(names)}"
            sources = ["" if item is None else names[item] for item in node.inputs]
            targets = [names[output] for output in node.outputs]
            nodes.append(helper.make_node(node.operator, sources, targets, **node.attributes))
    nodes += [helper.make_node("Identity", [names[x]], [name]) for name, x in outputs.items()]
    ports = [[_describe_tensor(*pair) for pair in port.items()] for port in (inputs, outputs)]
    graph = helper.make_graph(nodes, "mixdet", ports[0], ports[1], list(constants.values()))
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _describe_tensor(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(name, element_type, tensor.static_shape)
