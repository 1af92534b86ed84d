"""The sliding-window scanner: scores every filter of a bank at every window of a pyramid."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.pyramid import Pyramid
from mixdet.modeling import fft_correlation as fft
from mixdet.modeling.fft_correlation import (
    FFT_BLOCK_SIZE,
    estimate_block_count,
    invert_rows,
    pack_levels,
)
from mixdet.native.jit import jit_compile
from mixdet.native.simd import LANES, SIMD_WIDTH, Index, Integers, Pointer, jit_unroll
from mixdet.ops.columns import ColumnTable, rank_within_groups

MAX_FILTER_SIDE = FFT_BLOCK_SIZE // 2
"""The maximum height and width of a filter, in cells."""

# FFT blocks per chunk: enough to reuse a filter's spectrum, few enough to stay in cache.
_BLOCKS_PER_CHUNK = 30
# Transforming a block costs as much as correlating it with this many filter groups.
_TRANSFORM_COST = 1.5
_MIN_SCORE = -1e30


@dataclass(frozen=True, eq=False)
class ScoredWindows(ColumnTable):
    """The centre cell index, filter index and score of n windows, each (n,)."""

    cells: np.ndarray
    filters: np.ndarray
    scores: np.ndarray

    def keep_top_per_filter(self, count: int) -> ScoredWindows:
        return self[rank_within_groups(self.filters, self.scores) < count]


class _SizeBucket(NamedTuple):
    """Filters of similar size that share FFT blocks, in groups of SIMD_WIDTH."""

    rows: int
    columns: int
    groups: list[tuple[np.ndarray, fft.Spectra]]
    """Each group's filter indices, with -1 in unused lanes, and its spectra."""


# Three workspace buffers, `Strip.centres`, and the batch's layout: its first column in the strip,
# the block count, the step between blocks, and the column of a block's first complete window.
_Correlations = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, tuple[int, int, int, int]]


class FilterBank:
    """Filters of any sizes, transformed once and scanned together.

    An h x w filter is scored with its cell (h // 2, w // 2) on each cell of each level, so up to
    half of a window may lie outside the image. A score is filter · features + bias.
    """

    def __init__(self, filters: Sequence[np.ndarray], biases: np.ndarray) -> None:
        self.shapes = np.array([weights.shape[:2] for weights in filters])
        """(filters, 2) rows and columns."""
        if (side := self.shapes.max()) > MAX_FILTER_SIDE:
            raise ValueError(f"filter sides must be at most {MAX_FILTER_SIDE} cells, got {side}")
        self._channels = filters[0].shape[2]
        self._biases = np.append(biases, _MIN_SCORE).astype(np.float32)
        self._filters = filters

    def score_windows(
        self, pyramid: Pyramid, cells: np.ndarray, filters: np.ndarray
    ) -> ScoredWindows:
        """Return the scored windows of the parallel index arrays `cells` and `filters`."""
        self._check_channels(pyramid)
        products = self._quantized.compute_products(pyramid, cells, filters)
        return ScoredWindows(cells, filters, products + self._biases[filters])

    def compute_scores(self, pyramid: Pyramid) -> np.ndarray:
        """Return all scores, indexed [filter // LANES, cell, filter % LANES].

        Only cells of the pyramid's levels are set. Cell 0 and unused lanes score about -1e30.
        """
        group_count = -(-len(self.shapes) // LANES)
        out = np.empty((group_count, len(pyramid.cells), LANES), np.float32)
        for indices, blocks in self._correlate_blocks(pyramid, [self._single_bucket]):
            group_scores = out[indices[0] // LANES :][: SIMD_WIDTH // LANES]
            _store_scores(blocks, self._biases[indices], group_scores)
        out[:, 0] = _MIN_SCORE
        return out

    def find_windows(self, pyramid: Pyramid, thresholds: np.ndarray | float) -> ScoredWindows:
        """Return the windows that score above `thresholds` (scalar or per filter), unordered."""
        thresholds = np.broadcast_to(thresholds, len(self.shapes))
        limits = np.append(thresholds, np.inf).astype(np.float32) - self._biases
        keys = np.empty(fft.BLOCK_BATCH_SIZE * FFT_BLOCK_SIZE**2 * SIMD_WIDTH, np.int64)
        values = np.empty(len(keys), np.float32)
        all_keys, all_values = [keys[:0]], [values[:0]]
        for indices, blocks in self._correlate_blocks(pyramid, self._buckets):
            if count := _collect_windows(blocks, limits[indices], indices, keys, values):
                all_keys.append(keys[:count].copy())
                all_values.append(values[:count].copy())
        keys = np.concatenate(all_keys)
        filters = keys >> 32
        scores = np.concatenate(all_values) + self._biases[filters]
        return ScoredWindows(keys & 0xFFFFFFFF, filters, scores)

    @cached_property
    def _quantized(self) -> QuantizedFilters:
        return QuantizedFilters(self._filters)

    @cached_property
    def _single_bucket(self) -> _SizeBucket:
        return self._build_bucket(np.arange(len(self.shapes)))

    @cached_property
    def _buckets(self) -> list[_SizeBucket]:
        parts = _bucket_by_size(self.shapes)
        return [*map(self._build_bucket, parts)] if len(parts) > 1 else [self._single_bucket]

    def _build_bucket(self, members: np.ndarray) -> _SizeBucket:
        groups = []
        for indices in np.split(members, range(SIMD_WIDTH, len(members), SIMD_WIDTH)):
            filters = [self._filters[index] for index in indices]
            lanes = np.append(indices, np.full(SIMD_WIDTH - len(indices), -1))
            groups.append((lanes, fft.transform_filters(filters, 1 / FEATURE_SCALE)))
        rows, columns = self.shapes[members].max(axis=0).tolist()
        return _SizeBucket(rows, columns, groups)

    def _check_channels(self, pyramid: Pyramid) -> None:
        if (count := pyramid.cells.shape[1]) != self._channels:
            raise ValueError(f"pyramid must have {self._channels} channels, got {count}")

    def _correlate_blocks(
        self, pyramid: Pyramid, buckets: Sequence[_SizeBucket]
    ) -> Iterator[tuple[np.ndarray, _Correlations]]:
        """Yield the filter indices and partly inverted correlations per group and block batch."""
        self._check_channels(pyramid)
        if len(pyramid.level_offsets) == 0:
            return
        workspace = fft.FFTWorkspace.allocate_buffers()
        for rows, columns, filter_groups in buckets:
            strip = pack_levels(pyramid, rows, columns)
            for chunk in _split_evenly(strip.block_starts, _BLOCKS_PER_CHUNK):
                batches = _split_evenly(chunk, fft.BLOCK_BATCH_SIZE)
                spectra = [fft.transform_blocks(pyramid.cells, strip.cells, b) for b in batches]
                for indices, filters in filter_groups:
                    for starts, blocks in zip(batches, spectra, strict=True):
                        fft.correlate_spectra(blocks, filters, workspace)
                        layout = starts.start, len(starts), starts.step, columns // 2
                        buffers = workspace.columns, workspace.scratch, workspace.rows
                        yield indices, (*buffers, strip.centres, layout)


def _split_evenly(items: range, max_length: int) -> list[range]:
    """Return `items` in the fewest runs of at most `max_length`, of nearly equal lengths."""
    count = -(-len(items) // max_length)
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def _bucket_by_size(shapes: np.ndarray) -> list[np.ndarray]:
    """Return filter indices in buckets of similar width, as the widest sets the block overlap.

    Each bucket transforms the pyramid again. Dynamic programming finds the cheapest partition.
    """
    order = np.lexsort(shapes.T)
    sizes = np.maximum.reduceat(shapes[order], range(0, len(order), SIMD_WIDTH))
    costs, cuts = [0.0], [list[int]()]
    for last in range(len(sizes)):
        # Entry i is the cost if the last bucket has i + 1 groups.
        lengths = estimate_block_count(*np.maximum.accumulate(sizes[last::-1]).T)
        totals = costs[::-1] + lengths * (np.arange(last + 1) + 1 + _TRANSFORM_COST)
        first = last - int(totals.argmin())
        costs.append(totals.min())
        cuts.append([*cuts[first], first * SIMD_WIDTH])
    return np.split(order, cuts[-1][1:])


@jit_unroll
def _add_vectors(left: Pointer, right: Pointer, out: Pointer) -> None:
    out.store_vector(left.load_floats() + right.load_floats())


@jit_unroll
def _compare_vectors(left: Pointer, right: Pointer) -> Index:
    return (left.load_floats(SIMD_WIDTH) > right.load_floats(SIMD_WIDTH)).to_bitmask()


@jit_compile
def _store_scores(blocks: _Correlations, biases: np.ndarray, out: np.ndarray) -> None:
    """Like `_collect_windows`, but write every score into `out`, (groups, cells, LANES)."""
    columns, scratch, rows, centres, (start, block_count, step, margin) = blocks
    for block in range(block_count):
        for y in range(FFT_BLOCK_SIZE):
            if y % 2 == 0:
                invert_rows((columns, 0), block, y // 2, (scratch, 0), (rows, 0))
            for group in range(len(out)):
                for x in range(margin, margin + step):
                    cell = centres[y, np.uint64(start + block * step + x)]
                    products = (rows, (y % 2 * FFT_BLOCK_SIZE + x) * SIMD_WIDTH + group * LANES)
                    scores = (out, (group * out.shape[1] + cell) * LANES)
                    _add_vectors(products, (biases, group * LANES), scores)


@jit_compile
def _collect_windows(
    blocks: _Correlations,
    limits: np.ndarray,
    filters: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
) -> int:
    """Write products above `limits` to `values` and `keys` (filter << 32 | cell); count them."""
    columns, scratch, rows, centres, (start, block_count, step, margin) = blocks
    count = 0
    for block in range(block_count):
        for y in range(FFT_BLOCK_SIZE):
            if y % 2 == 0:
                invert_rows((columns, 0), block, y // 2, (scratch, 0), (rows, 0))
            for x in range(margin, margin + step):
                products = (rows, (y % 2 * FFT_BLOCK_SIZE + x) * SIMD_WIDTH)
                mask = _compare_vectors(products, (limits, 0))
                cell = centres[y, start + block * step + x] if mask else 0
                if cell:
                    for lane in range(SIMD_WIDTH):
                        if mask >> lane & 1:
                            keys[count] = filters[lane] << 32 | cell
                            values[count] = rows[y % 2, x, lane]
                            count += 1
    return count


_CHUNK_SIZE = 4 * LANES


class QuantizedFilters:
    """int16 filters for scoring a few windows directly, which is faster than in float32."""

    def __init__(self, filters: Sequence[np.ndarray]) -> None:
        self._shapes = np.array([weights.shape[:2] for weights in filters])
        self._weights = np.zeros((len(filters), max(weights.size for weights in filters)), np.int16)
        self._scales = np.array([_compute_scale(weights) for weights in filters])
        for row, weights, scale in zip(self._weights, filters, self._scales, strict=True):
            row[: weights.size] = np.rint(weights.ravel() / scale)

    def compute_products(
        self, pyramid: Pyramid, cells: np.ndarray, filters: np.ndarray
    ) -> np.ndarray:
        """Return the (n,) float32 dot product of each of `filters` with its window at `cells`."""
        layout = pyramid.cells, pyramid.level_offsets, pyramid.shapes, *pyramid.locate_cells(cells)
        sums = _multiply_windows(*layout, filters, self._weights, self._shapes)
        return (sums * self._scales[filters] / FEATURE_SCALE).astype(np.float32)


def _compute_scale(weights: np.ndarray) -> float:
    """Return the minimum step at which `weights` fit int16 and a row's product fits int32."""
    values = np.abs(weights)
    return float(max(values.max() / 32_000, values.sum(axis=(1, 2)).max() * 255 / 2e9, 1e-30))


@jit_unroll
def _multiply_chunks(weights: Pointer, features: Pointer, chunk_count: Index, out: Pointer) -> None:
    def multiply_chunk(chunk: Index) -> Iterator[Integers]:
        for half in (chunk * 2, chunk * 2 + 1):
            pairs = (weights + half * LANES).load_pairs()
            yield pairs.multiply_add((features + half * 2 * LANES).load_bytes())

    first, second = chunk_count.accumulate_sums(Integers, 2, multiply_chunk)
    out.store_vector((first + second).to_floats().sum_lanes().shuffle_lanes([0]))


@jit_compile
def _multiply_windows(
    features: np.ndarray,
    level_offsets: np.ndarray,
    level_shapes: np.ndarray,
    levels: np.ndarray,
    centre_rows: np.ndarray,
    centre_columns: np.ndarray,
    filters: np.ndarray,
    weights: np.ndarray,
    shapes: np.ndarray,
) -> np.ndarray:
    """Return the product of each window, by level and centre cell, with its filter."""
    channels, flat, pairs = features.shape[1], features.reshape(-1), weights.view(np.int32)
    chunk_sum = np.empty(1, np.float32)

    def multiply_run(index: int, position: int, cell: int, count: int) -> float:
        left, right, length = position * channels, cell * channels, count * channels
        first_pair = (index * weights.shape[1] + left) // 2
        _multiply_chunks((pairs, first_pair), (flat, right), length // _CHUNK_SIZE, (chunk_sum, 0))
        total = float(chunk_sum[0])
        for k in range(length - length % _CHUNK_SIZE, length):
            total += float(weights[index, left + k]) * flat[right + k]
        return total

    out = np.zeros(len(filters))
    for i in range(len(filters)):
        index, level = filters[i], levels[i]
        rows, columns, width = shapes[index, 0], shapes[index, 1], level_shapes[level, 1]
        top, left = centre_rows[i] - rows // 2, centre_columns[i] - columns // 2
        for dy in range(rows):
            dx = 0
            while dx < columns:
                y, x = top + dy, left + dx
                # A row's cells inside the level are contiguous. Every other cell is cell 0.
                inside = 0 <= y < level_shapes[level, 0] and 0 <= x < width
                cell = level_offsets[level] + y * width + x if inside else 0
                count = min(columns - dx, width - x) if inside else 1
                out[i] += multiply_run(index, dy * columns + dx, cell, count)
                dx += count
    return out
