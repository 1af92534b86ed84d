"""A Python DSL for straight-line SIMD code.

A function decorated with `@jit_unroll` runs once, while the kernel that calls it is compiled. Its
Python loops and recursion are unrolled, and each vector operation emits an LLVM instruction.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

_OVERRIDE = getattr(config, "CPU_FEATURES", None)
_CPU_FEATURES = (codegen.get_host_cpu_features() if _OVERRIDE is None else _OVERRIDE).split(",")

LANES = 8
"""The default vector width. Stored and shared data is laid out in multiples of it."""
SIMD_WIDTH = 16 if "+avx512bw" in _CPU_FEATURES else LANES
"""The width of this CPU's widest float32 vector."""

_INDEX, _WORD, _SHORT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
# Intrinsics for 8 lanes (AVX2) and for 16 lanes (AVX-512).
_MULTIPLY_ADD = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"
_PERMUTATION = "llvm.x86.avx2.permps", "llvm.x86.avx512.permvar.sf.512"
# These flags let LLVM emit FMA instructions and fold multiplications by 0 and 1.
_FAST_MATH = ("contract", "nnan", "ninf", "nsz")


@dataclass(frozen=True)
class _IRValue:
    """An LLVM IR value and the builder that emits it."""

    builder: Any
    value: Any

    def create_index(self, constant: int) -> Index:
        """Return a constant `Index`, to emit a loop where unrolling would only slow compilation."""
        return Index(self.builder, _INDEX(constant))

    def _emit_call(self, name: str, return_type: Any, *values: Any) -> Any:
        signature = ir.FunctionType(return_type, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, values)

    def _emit_shuffle(self, vector: Any, order: Sequence[int]) -> Any:
        mask = ir.VectorType(_WORD, len(order))(list(order))
        return self.builder.shuffle_vector(vector, vector, mask)


class _Vector(_IRValue):
    @property
    def width(self) -> int:
        return int(self.value.type.count)

    def _get_type(self, element: Any) -> Any:
        """Return the IR type of a vector of `element` with this vector's width."""
        return ir.VectorType(element, self.width)


class Floats(_Vector):
    """A vector of float32."""

    def __add__(self, other: Floats | float) -> Floats:
        return self._apply_binary(self.builder.fadd, other)

    def __sub__(self, other: Floats) -> Floats:
        return self._apply_binary(self.builder.fsub, other)

    def __mul__(self, other: Floats | float) -> Floats:
        return self._apply_binary(self.builder.fmul, other)

    def __rsub__(self, scalar: float) -> Floats:
        return self.broadcast_scalar(scalar) - self

    def __neg__(self) -> Floats:
        return replace(self, value=self.builder.fneg(self.value, flags=_FAST_MATH))

    def __rtruediv__(self, scalar: float) -> Floats:
        return self.broadcast_scalar(scalar)._apply_binary(self.builder.fdiv, self)

    def __abs__(self) -> Floats:
        return self._apply_unary("fabs")

    def __gt__(self, other: Floats | float) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered(">", self.value, self._to_ir(other)))

    def __lt__(self, other: Floats | float) -> Mask:
        return Mask(self.builder, self.builder.fcmp_ordered("<", self.value, self._to_ir(other)))

    def broadcast_scalar(self, scalar: float) -> Floats:
        """Return a vector of this width with `scalar` in every lane."""
        return replace(self, value=self._to_ir(scalar))

    def clamp_max(self, scalar: float) -> Floats:
        return (self < scalar).select_lanes(self, self.broadcast_scalar(scalar))

    def compute_sqrt(self) -> Floats:
        return self._apply_unary("sqrt")

    def shuffle_lanes(self, order: Sequence[int]) -> Floats:
        return replace(self, value=self._emit_shuffle(self.value, order))

    def permute_lanes(self, order: Floats) -> Floats:
        """Return the lanes at the run-time indices `order`, truncated and modulo the width."""
        builder, result = self.builder, self.value
        indices = builder.fptosi(order.value, self._get_type(_WORD))
        if name := _select_intrinsic(_PERMUTATION, self.width):
            return Floats(builder, self._emit_call(name, result.type, result, indices))
        indices = builder.and_(indices, indices.type(self.width - 1))
        for lane in map(_WORD, range(self.width)):
            element = builder.extract_element(self.value, builder.extract_element(indices, lane))
            result = builder.insert_element(result, element, lane)
        return Floats(builder, result)

    def sum_lanes(self) -> Floats:
        """Return the horizontal sum, in every lane."""
        total = self
        for power in reversed(range(self.width.bit_length() - 1)):
            total += total.shuffle_lanes([lane ^ 1 << power for lane in range(self.width)])
        return total

    def pack_pairs(self, other: Floats) -> ShortPairs:
        """Return this vector and `other`, rounded to int16 and interleaved."""
        builder, words = self.builder, self._get_type(_WORD)
        low, high = (builder.fptosi(x._apply_unary("rint").value, words) for x in (self, other))
        packed = builder.or_(builder.and_(low, words(0xFFFF)), builder.shl(high, words(16)))
        return ShortPairs(builder, packed)

    def _apply_unary(self, name: str) -> Floats:
        full_name = f"llvm.{name}.v{self.width}f32"
        return replace(self, value=self._emit_call(full_name, self.value.type, self.value))

    def _to_ir(self, other: Floats | float) -> Any:
        return other.value if isinstance(other, Floats) else self.value.type(float(other))

    def _apply_binary(self, operation: Any, other: Floats | float) -> Floats:
        return replace(self, value=operation(self.value, self._to_ir(other), flags=_FAST_MATH))


class Mask(_Vector):
    """The per-lane result of a vector comparison."""

    def select_lanes(self, true: Floats, false: Floats) -> Floats:
        return Floats(self.builder, self.builder.select(self.value, true.value, false.value))

    def to_bitmask(self) -> Index:
        bits = self.builder.bitcast(self.value, ir.IntType(self.width))
        return Index(self.builder, self.builder.zext(bits, _INDEX))


class Integers(_Vector):
    """A vector of int32."""

    def __add__(self, other: Integers) -> Integers:
        return replace(self, value=self.builder.add(self.value, other.value))

    def to_floats(self) -> Floats:
        return Floats(self.builder, self.builder.sitofp(self.value, self._get_type(_FLOAT)))


class ShortPairs(_Vector):
    """A vector of int16 pairs, each packed into an int32."""

    def __sub__(self, other: ShortPairs) -> ShortPairs:
        return self._from_shorts(self.builder.sub(self._to_shorts(), other._to_shorts()))

    def multiply_add(self, other: ShortPairs) -> Integers:
        """Return ac + bd for each pair (a, b) and pair (c, d) of `other`, exactly (pmaddwd)."""
        builder, left, right = self.builder, self._to_shorts(), other._to_shorts()
        if name := _select_intrinsic(_MULTIPLY_ADD, self.width):
            return Integers(builder, self._emit_call(name, self.value.type, left, right))
        wide_type = ir.VectorType(_WORD, 2 * self.width)
        products = builder.mul(builder.sext(left, wide_type), builder.sext(right, wide_type))
        even, odd = (self._emit_shuffle(products, range(i, 2 * self.width, 2)) for i in (0, 1))
        return Integers(builder, builder.add(even, odd))

    def rotate_pairs(self) -> ShortPairs:
        """Return (-b, a) for each pair (a, b): multiplication by the imaginary unit."""
        swapped = self._emit_shuffle(self._to_shorts(), [i ^ 1 for i in range(2 * self.width)])
        return self._from_shorts(self.builder.mul(swapped, swapped.type([-1, 1] * self.width)))

    def _to_shorts(self) -> Any:
        return self.builder.bitcast(self.value, ir.VectorType(_SHORT, 2 * self.width))

    def _from_shorts(self, shorts: Any) -> ShortPairs:
        return replace(self, value=self.builder.bitcast(shorts, self.value.type))


class Index(_IRValue):
    """An integer that is known only at run time."""

    def __add__(self, other: Index | int) -> Index:
        return replace(self, value=self.builder.add(self.value, _to_ir_integer(other)))

    def __mul__(self, other: Index | int) -> Index:
        return replace(self, value=self.builder.mul(self.value, _to_ir_integer(other)))

    @contextmanager
    def emit_loop(self) -> Iterator[Index]:
        """Emit the `with` body in a run-time loop over range(self), and yield the loop index."""
        with cgutils.for_range(self.builder, self.value) as loop:
            yield replace(self, value=loop.index)

    def emit_if_equal(self, constant: int) -> AbstractContextManager[Any]:
        """Emit the `with` body under the run-time condition `self == constant`."""
        is_equal = self.builder.icmp_signed("==", self.value, _INDEX(constant))
        return cast(AbstractContextManager[Any], self.builder.if_then(is_equal))

    def accumulate_sums[T: (Floats, Integers)](
        self, cls: type[T], count: int, terms: Callable[[Index], Iterator[T]], width: int = LANES
    ) -> list[T]:
        """Return the `count` sums, over i in range(self), of the vectors that `terms(i)` yields."""
        builder = self.builder
        zero = ir.VectorType(_FLOAT if cls is Floats else _WORD, width)(None)
        slots = [cgutils.alloca_once_value(builder, zero) for _ in range(count)]
        with self.emit_loop() as i:
            for slot, term in zip(slots, terms(i), strict=True):
                builder.store((cls(builder, builder.load(slot)) + term).value, slot)
        return [cls(builder, builder.load(slot)) for slot in slots]


class Pointer(_IRValue):
    """An address in a C-contiguous array. Offsets count elements and are not bounds-checked."""

    def __add__(self, offset: Index | int) -> Pointer:
        return replace(self, value=self.builder.gep(self.value, [_to_ir_integer(offset)]))

    def load_floats(self, width: int = LANES) -> Floats:
        """Load `width` elements of a float32 or uint8 array."""
        value = self._load_vector(width)
        if value.type.element != _FLOAT:
            value = self.builder.uitofp(value, ir.VectorType(_FLOAT, width))
        return Floats(self.builder, value)

    def broadcast_float(self, width: int = LANES) -> Floats:
        return self.load_floats(1).shuffle_lanes([0] * width)

    def load_pairs(self, width: int = LANES) -> ShortPairs:
        return ShortPairs(self.builder, self._load_vector(width))

    def load_bytes(self) -> ShortPairs:
        """Load 2 * LANES elements of a uint8 array."""
        shorts = self.builder.zext(self._load_vector(2 * LANES), ir.VectorType(_SHORT, 2 * LANES))
        return ShortPairs(self.builder, self.builder.bitcast(shorts, ir.VectorType(_WORD, LANES)))

    def broadcast_pair(self, width: int = LANES) -> ShortPairs:
        return ShortPairs(self.builder, self._emit_shuffle(self._load_vector(1), [0] * width))

    def load_index(self) -> Index:
        """Load one element of an int32 array."""
        return Index(self.builder, self.builder.sext(self.builder.load(self.value), _INDEX))

    def store_vector(self, vector: Floats | ShortPairs) -> None:
        """Store `vector`. Floats are truncated if the array has an integer dtype."""
        value, address = vector.value, self._as_vector(vector.width)
        if value.type != address.type.pointee:
            words = self.builder.fptosi(value, ir.VectorType(_WORD, vector.width))
            value = self.builder.trunc(words, address.type.pointee)
        self.builder.store(value, address, align=1)

    def copy_from(self, source: Pointer, count: int) -> None:
        self.builder.store(source._load_vector(count), self._as_vector(count), align=1)

    def transpose_matrix(self, rows: int, columns: int) -> None:
        """Transpose a matrix in place by perfect shuffles. `rows`, `columns` are powers of 2."""
        length = rows * columns // 8
        parts = [(self + i * length)._load_vector(length) for i in range(8)]
        order = [i // 2 + i % 2 * length for i in range(2 * length)]
        masks = [ir.VectorType(_WORD, length)(half) for half in (order[:length], order[length:])]
        for _ in range(rows.bit_length() - 1):
            pairs = zip(parts[:4], parts[4:], strict=True)
            parts = [self.builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for i, part in enumerate(parts):
            self.builder.store(part, (self + i * length)._as_vector(length), align=1)

    def prefetch_line(self) -> None:
        """Prefetch the cache line at this address, which may lie beyond the array."""
        start = self.builder.bitcast(self.value, ir.IntType(8).as_pointer())
        self._emit_call("llvm.prefetch.p0", ir.VoidType(), start, _WORD(0), _WORD(3), _WORD(1))

    def emit_fence(self) -> None:
        """Emit a compiler barrier, without which LLVM interleaves long code and spills."""
        signature = ir.FunctionType(ir.VoidType(), [self.value.type])
        self.builder.asm(signature, "", "r,~{memory}", [self.value], side_effect=True)

    def _load_vector(self, width: int) -> Any:
        return self.builder.load(self._as_vector(width), align=1)

    def _as_vector(self, width: int) -> Any:
        vector = ir.VectorType(self.value.type.pointee, width)
        return self.builder.bitcast(self.value, vector.as_pointer())


def _select_intrinsic(choices: tuple[str, str], width: int) -> str | None:
    """Return the intrinsic of `choices` for `width`, or None if the CPU lacks AVX2."""
    return choices[width > LANES] if "+avx2" in _CPU_FEATURES else None


def _to_ir_integer(index: Index | int) -> Any:
    return index.value if isinstance(index, Index) else _INDEX(index)


def jit_unroll(function: Callable[..., Index | None]) -> Callable[..., int]:
    """Return `function` as a numba intrinsic. Kernels pass `(array, offset)` for a `Pointer`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def lower_argument(numba_type: Any, value: Any) -> Any:
            if isinstance(numba_type, types.Integer):
                return context.cast(builder, value, numba_type, types.int64)
            array, offset = cgutils.unpack_tuple(builder, value)
            start = context.make_array(numba_type[0])(context, builder, array).data
            return builder.gep(start, [lower_argument(numba_type[1], offset)])

        arguments = cgutils.unpack_tuple(builder, values[0])
        operands = [*map(lower_argument, signature.args[0], arguments, strict=True)]
        body_type = ir.FunctionType(_INDEX, [value.type for value in operands])
        name = builder.module.get_unique_name(function.__name__)
        body = ir.Function(builder.module, body_type, name)
        body.linkage, body_builder = "internal", ir.IRBuilder(body.append_basic_block())
        wrapped = ((Index if a.type == _INDEX else Pointer)(body_builder, a) for a in body.args)
        body_builder.ret(_to_ir_integer(function(*wrapped) or 0))
        # Inlining a loop into a long kernel would increase register pressure.
        body.attributes.add("noinline" if len(body.blocks) > 1 else "alwaysinline")
        return builder.call(body, operands)

    @intrinsic
    def infer_signature(typing_context, *arguments):  # type: ignore[no-untyped-def]
        return types.int64(types.StarArgTuple.from_types(arguments)), generate_code

    return infer_signature


def allocate_aligned(*shape: int) -> np.ndarray:
    """Return an uninitialised float32 array of `shape` that is aligned to a 64-byte cache line."""
    raw = np.empty(math.prod(shape) + 16, np.float32)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64 // 4
    return raw[start : start - 16].reshape(shape)
