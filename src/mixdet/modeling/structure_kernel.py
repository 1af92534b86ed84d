"""The structure kernel of Wang et al. (ICIP 2012): root, part and spatial similarity of objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mixdet.features.hog import HOG_CHANNELS
from mixdet.modeling.part_models import KernelSVM, StructureKernel
from mixdet.modeling.part_placement import MAX_DISPLACEMENT, get_appearance_spans, get_displacements
from mixdet.native.jit import jit_compile
from mixdet.native.simd import LANES, Index, Integers, Pointer, jit_unroll

_ROW_BLOCK_SIZE = 16
_OBJECT_BATCH_SIZE = 1024


@dataclass(frozen=True)
class StructureKernelConfig:
    """See `StructureKernel`. The slides give no values; docs/parts.md explains the defaults."""

    base: Literal["linear", "poly", "rbf"] = "rbf"
    degree: int = 2
    delta: float = 0.2
    spatial: float = 0.003
    gamma: float = 0.1


def compute_kernel_scores(svm: KernelSVM, vectors: np.ndarray) -> np.ndarray:
    """Return the (n,) scores of `svm` for the (n, length) object `vectors`."""
    batches = np.split(vectors, range(_OBJECT_BATCH_SIZE, len(vectors), _OBJECT_BATCH_SIZE))
    sums = [
        compute_structure_kernel(svm.kernel, batch, svm.support_vectors) @ svm.coefficients
        for batch in batches
    ]
    return np.concatenate(sums) + svm.bias


def compute_structure_kernel(
    kernel: StructureKernel, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return the (n, m) Gram matrix of the structure kernel for n and m object vectors."""
    weights = np.append(kernel.part_weights, 1).astype(np.float32)
    visual = np.tensordot(weights, compute_base_kernels(kernel, left, right), 1)
    count = len(kernel.part_weights)
    spatial = _compute_spatial_term(
        get_displacements(left, count), get_displacements(right, count), kernel.gamma
    )
    return visual + kernel.spatial * spatial


def compute_base_kernels(
    kernel: StructureKernel, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return the base kernel k of each part and then the root, (parts + 1, n, m) float32."""
    spans = get_appearance_spans(len(kernel.part_weights), len(kernel.centre))
    variances = kernel.variances[:, None, None].astype(np.float32)
    distances = compute_squared_distances(left, right, spans) / variances
    if kernel.base == "rbf":
        return np.exp(-np.float32(kernel.delta) * distances)
    left_norms = compute_squared_distances(left, kernel.centre[None], spans)
    right_norms = compute_squared_distances(kernel.centre[None], right, spans)
    products = ((left_norms + right_norms) / variances - distances) / 2
    return products if kernel.base == "linear" else (products + 1) ** int(kernel.degree)


def compute_squared_distances(left: np.ndarray, right: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return (spans, n, m) squared distances between uint8 rows, per span of whole cells."""
    out = np.empty((len(spans), len(left), len(right)), np.float32)
    _fill_distances(np.ascontiguousarray(left), np.ascontiguousarray(right), spans, out)
    return out


@jit_unroll
def _store_distance(left: Pointer, right: Pointer, cell_count: Index, out: Pointer) -> None:
    def square_differences(cell: Index) -> Iterator[Integers]:
        for channel in range(0, HOG_CHANNELS, 2 * LANES):
            a, b = ((row + (cell * HOG_CHANNELS + channel)).load_bytes() for row in (left, right))
            yield (a - b).multiply_add(a - b)

    first, *others = cell_count.accumulate_sums(
        Integers, HOG_CHANNELS // (2 * LANES), square_differences
    )
    out.store_vector(sum(others, first).to_floats().sum_lanes().shuffle_lanes([0]))


@jit_compile
def _fill_distances(
    left: np.ndarray, right: np.ndarray, spans: np.ndarray, out: np.ndarray
) -> None:
    n, m, length = len(left), len(right), left.shape[1]
    for block_start in range(0, n, _ROW_BLOCK_SIZE):
        for j in range(m):
            for span in range(len(spans)):
                start, cell_count = (
                    spans[span, 0],
                    (spans[span, 1] - spans[span, 0]) // HOG_CHANNELS,
                )
                for i in range(block_start, min(block_start + _ROW_BLOCK_SIZE, n)):
                    rows = (left, i * length + start), (right, j * length + start)
                    _store_distance(rows[0], rows[1], cell_count, (out, (span * n + i) * m + j))


@jit_compile
def _compute_spatial_term(left: np.ndarray, right: np.ndarray, gamma: float) -> np.ndarray:
    """Return Σ exp(−γ ‖g − g'‖²) over parts, for (n, parts, 3) and (m, parts, 3) displacements."""
    axis_factors = np.exp(-gamma * np.arange(2 * MAX_DISPLACEMENT + 1) ** 2)
    out = np.zeros((len(left), len(right)))
    for i in range(len(left)):
        for j in range(len(right)):
            for part in range(left.shape[1]):
                product = 1.0
                for axis in range(3):
                    product *= axis_factors[abs(left[i, part, axis] - right[j, part, axis])]
                out[i, j] += product
    return out
