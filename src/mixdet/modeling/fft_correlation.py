"""Overlap-save FFT correlation of a feature pyramid with many filters.

Transforms are vectorised over channels (forward) and over filters (inverse). Inputs are real, so
two rows share one complex transform, and only half of the horizontal frequencies are kept.

Spectra are multiplied as int16, which is faster than float32 and halves memory. Each block has one
scale per frequency, so the error is about 1e-4 of the scores' standard deviation.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mixdet.features.pyramid import Pyramid
from mixdet.native.fft import COMPLEX_SIZE, Complex, emit_fft
from mixdet.native.jit import jit_compile
from mixdet.native.simd import (
    SIMD_WIDTH,
    Floats,
    Index,
    Integers,
    Pointer,
    allocate_aligned,
    jit_unroll,
)

FFT_BLOCK_SIZE = 48
"""The side of an FFT block in cells. Larger blocks overlap less, but filter spectra grow."""
BLOCK_BATCH_SIZE = 6
"""The maximum number of blocks multiplied together. Their sums use 12 of AVX2's 16 registers."""

# The factor by which the forward and inverse transforms together scale a correlation.
_FFT_GAIN = 4 * FFT_BLOCK_SIZE**2
_HALF = FFT_BLOCK_SIZE // 2 + 1
_FREQUENCIES = _HALF * FFT_BLOCK_SIZE
# Row pitches are padded so that strided accesses do not conflict in the cache.
_PITCH = (FFT_BLOCK_SIZE + 1) * COMPLEX_SIZE
_PAIR_PITCH = (FFT_BLOCK_SIZE // 2 + 1) * COMPLEX_SIZE
# By Cauchy-Schwarz, the dot product of two vectors of this norm fits in an int32.
_MAX_NORM = 32760.0
# Spectra exceed the per-core caches, so they are prefetched this many elements ahead.
_PREFETCH_OFFSET, _CACHE_LINE = 1024, 16


class Spectra(NamedTuple):
    """The quantized transforms of a batch of FFT blocks, or of SIMD_WIDTH filters."""

    terms: np.ndarray
    """int16 (real, imaginary) pairs as int32: (frequencies, blocks, channels) for blocks, and
    (frequencies, channels, SIMD_WIDTH) for filters."""
    scales: np.ndarray
    """(frequencies, blocks or filters) float32: the quantization step of `terms`."""


def transform_blocks(cells: np.ndarray, strip: np.ndarray, starts: Sequence[int]) -> Spectra:
    """Return the spectra of the blocks at columns `starts` of `strip`, which indexes `cells`."""
    channels = cells.shape[1]
    terms = allocate_aligned(_FREQUENCIES, len(starts), channels).view(np.int32)
    scales = allocate_aligned(_FREQUENCIES, len(starts))
    chunks, scratch = -(-channels // SIMD_WIDTH), allocate_aligned(FFT_BLOCK_SIZE, COMPLEX_SIZE)
    rows = allocate_aligned(chunks, FFT_BLOCK_SIZE, _PAIR_PITCH)
    column = allocate_aligned(FFT_BLOCK_SIZE, chunks + 1, COMPLEX_SIZE)
    for block, left in enumerate(starts):
        _transform_rows(cells, strip, left, scratch, rows)
        _transform_columns(rows, scratch, column, block, terms, scales)
    return Spectra(terms, scales)


def transform_filters(filters: Sequence[np.ndarray], step: float) -> Spectra:
    """Return the spectra of up to SIMD_WIDTH `filters`, for cells with quantization `step`."""
    channels, count = filters[0].shape[2], len(filters)
    runs = [np.zeros((1, channels))]
    strip = np.zeros((FFT_BLOCK_SIZE, count, FFT_BLOCK_SIZE), np.int32)
    for lane, weights in enumerate(filters):
        rows, columns = weights.shape[:2]
        # Centring the filter on the block's origin puts each score at its window's centre.
        y, x = np.arange(rows)[:, None] - rows // 2, np.arange(columns) - columns // 2
        strip[y, lane, x] = sum(map(len, runs)) + np.arange(rows * columns).reshape(rows, columns)
        runs.append(weights.reshape(-1, channels))
    cells = np.concatenate(runs, dtype=np.float32)
    starts = range(0, count * FFT_BLOCK_SIZE, FFT_BLOCK_SIZE)
    blocks = transform_blocks(cells, strip.reshape(FFT_BLOCK_SIZE, -1), starts)
    terms = allocate_aligned(_FREQUENCIES, channels, SIMD_WIDTH).view(np.int32)
    scales = np.zeros((_FREQUENCIES, SIMD_WIDTH), np.float32)
    terms[:, :, :count] = blocks.terms.transpose(0, 2, 1)
    scales[:, :count] = blocks.scales * (step / _FFT_GAIN)
    return Spectra(terms, scales)


class FFTWorkspace(NamedTuple):
    """The scratch buffers of one thread."""

    scratch: np.ndarray
    products: np.ndarray
    columns: np.ndarray
    """The output of `correlate_spectra` and the input of `invert_rows`."""
    rows: np.ndarray
    """(2, FFT_BLOCK_SIZE, SIMD_WIDTH): the output of `invert_rows`."""

    @staticmethod
    def allocate_buffers() -> FFTWorkspace:
        return FFTWorkspace(
            allocate_aligned(FFT_BLOCK_SIZE, COMPLEX_SIZE),
            allocate_aligned(BLOCK_BATCH_SIZE, _PITCH),
            allocate_aligned(BLOCK_BATCH_SIZE, _HALF, _PITCH),
            allocate_aligned(2, FFT_BLOCK_SIZE, SIMD_WIDTH),
        )


def correlate_spectra(blocks: Spectra, filters: Spectra, workspace: FFTWorkspace) -> None:
    """Correlate every block with every filter, except for the last pass, `invert_rows`."""
    _correlate_columns(*blocks, *filters, workspace.scratch, workspace.products, workspace.columns)


@jit_unroll
def invert_rows(
    columns: Pointer, block: Index, pair: Index, scratch: Pointer, out: Pointer
) -> None:
    """Inverse-transform rows 2 * `pair` and 2 * `pair` + 1 of a block as one complex signal.

    The caller runs this pass, so that it can consume the scores while they are in cache.
    """
    rows = columns + block * (_HALF * _PITCH) + pair * (2 * COMPLEX_SIZE)

    def load_term(k: int) -> Complex:
        address = rows + min(k, FFT_BLOCK_SIZE - k) * _PITCH
        upper, lower = Complex.load_vector(address), Complex.load_vector(address + COMPLEX_SIZE)
        return upper + lower * 1j if k < _HALF else (upper - lower * 1j).to_conjugate()

    for x, term in emit_fft(load_term, FFT_BLOCK_SIZE, +1, scratch):
        (out + x * SIMD_WIDTH).store_vector(term.real)
        (out + (x + FFT_BLOCK_SIZE) * SIMD_WIDTH).store_vector(term.imag)


@jit_unroll
def _transform_row_pair(
    cells: Pointer, channels: Index, indices: Pointer, width: Index, scratch: Pointer, out: Pointer
) -> None:
    """Transform two rows of cell `indices` as the real and imaginary parts of one signal."""

    def load_term(x: int) -> Complex:
        row_cells = (indices + x).load_index(), (indices + width + x).load_index()
        return Complex(*((cells + index * channels).load_floats(SIMD_WIDTH) for index in row_cells))

    for k, term in emit_fft(load_term, FFT_BLOCK_SIZE, -1, scratch):
        term.store_parts(out + k * _PAIR_PITCH)


@jit_compile
def _transform_rows(
    cells: np.ndarray, strip: np.ndarray, left: int, scratch: np.ndarray, rows: np.ndarray
) -> None:
    channels, width = cells.shape[1], strip.shape[1]
    for pair in range(FFT_BLOCK_SIZE // 2):
        indices = (strip, 2 * pair * width + left)
        for chunk in range(len(rows)):
            # The last chunk of channels may overlap the previous one.
            first = chunk * SIMD_WIDTH if chunk < len(rows) - 1 else channels - SIMD_WIDTH
            out = (rows, chunk * FFT_BLOCK_SIZE * _PAIR_PITCH + pair * COMPLEX_SIZE)
            _transform_row_pair((cells, first), channels, indices, width, (scratch, 0), out)


@jit_unroll
def _transform_column(
    column: Pointer, opposite: Pointer, scratch: Pointer, out: Pointer, stride: Index
) -> None:
    """Transform one horizontal frequency along y; the `opposite` one separates the row pairs."""

    def load_term(y: int) -> Complex:
        term = Complex.load_vector(column + y // 2 * COMPLEX_SIZE)
        reflected = Complex.load_vector(opposite + y // 2 * COMPLEX_SIZE).to_conjugate()
        return (term - reflected) * -1j if y % 2 else term + reflected

    for k, term in emit_fft(load_term, FFT_BLOCK_SIZE, -1, scratch):
        term.store_parts(out + stride * k)


@jit_unroll
def _store_scale(terms: Pointer, chunks: Index, scale: Pointer) -> None:
    """Store the quantization step at which one frequency's channels have norm _MAX_NORM."""

    def square_chunk(chunk: Index) -> Iterator[Floats]:
        term = Complex.load_vector(terms + chunk * COMPLEX_SIZE)
        yield term.real * term.real + term.imag * term.imag

    (energy,) = chunks.accumulate_sums(Floats, 1, square_chunk, SIMD_WIDTH)
    norm = (energy.sum_lanes() + 1e-20).compute_sqrt()
    scale.store_vector((norm * (1 / _MAX_NORM)).shuffle_lanes([0]))


@jit_unroll
def _quantize_terms(terms: Pointer, scale: Pointer, out: Pointer) -> None:
    gain, term = 1.0 / scale.broadcast_float(SIMD_WIDTH), Complex.load_vector(terms)
    out.store_vector((term.real * gain).pack_pairs(term.imag * gain))


@jit_compile
def _transform_columns(
    rows: np.ndarray,
    scratch: np.ndarray,
    column: np.ndarray,
    block: int,
    terms: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Finish one `block`'s FFT along its columns, into quantized `terms` and their `scales`."""
    blocks, channels, chunks = terms.shape[1], terms.shape[2], len(rows)
    stride = column.shape[1] * COMPLEX_SIZE
    for kx in range(_HALF):
        for chunk in range(chunks):
            term = (rows, (chunk * FFT_BLOCK_SIZE + kx) * _PAIR_PITCH)
            opposite = (rows, (chunk * FFT_BLOCK_SIZE + -kx % FFT_BLOCK_SIZE) * _PAIR_PITCH)
            _transform_column(term, opposite, (scratch, 0), (column, chunk * COMPLEX_SIZE), stride)
        for ky in range(FFT_BLOCK_SIZE):
            slot = (kx * FFT_BLOCK_SIZE + ky) * blocks + block
            _store_scale((column, ky * stride), chunks, (scales, slot))
        for ky in range(FFT_BLOCK_SIZE):
            slot = (kx * FFT_BLOCK_SIZE + ky) * blocks + block
            for chunk in range(chunks):
                first = chunk * SIMD_WIDTH if chunk < chunks - 1 else channels - SIMD_WIDTH
                out = (terms, slot * channels + first)
                _quantize_terms((column, ky * stride + chunk * COMPLEX_SIZE), (scales, slot), out)


@jit_unroll
def _multiply_spectra(
    terms: Pointer,
    scales: Pointer,
    weights: Pointer,
    weight_scales: Pointer,
    blocks: Index,
    channels: Index,
    out: Pointer,
) -> None:
    """At one frequency, sum each block times each filter's conjugate over the channels."""
    for count in range(1, BLOCK_BATCH_SIZE + 1):

        def multiply_channel(channel: Index, count: int = count) -> Iterator[Integers]:
            (weights + channel * SIMD_WIDTH + _PREFETCH_OFFSET).prefetch_line()
            weight = (weights + channel * SIMD_WIDTH).load_pairs(SIMD_WIDTH)
            rotated = weight.rotate_pairs()
            for block in range(count):
                term = (terms + channels * block + channel).broadcast_pair(SIMD_WIDTH)
                yield from (term.multiply_add(weight), term.multiply_add(rotated))

        with blocks.emit_if_equal(count):
            sums = channels.accumulate_sums(Integers, 2 * count, multiply_channel, SIMD_WIDTH)
            for block in range(count):
                for line in (0, _CACHE_LINE):
                    (terms + channels * block + line + _PREFETCH_OFFSET).prefetch_line()
                scale = (scales + block).broadcast_float(SIMD_WIDTH)
                scale *= weight_scales.load_floats(SIMD_WIDTH)
                real, imag = (sums[2 * block + i].to_floats() * scale for i in (0, 1))
                Complex(real, imag).store_parts(out + block * _PITCH)


@jit_unroll
def _invert_column(column: Pointer, scratch: Pointer, out: Pointer) -> None:
    def load_term(k: int) -> Complex:
        return Complex.load_vector(column + k * COMPLEX_SIZE)

    for y, term in emit_fft(load_term, FFT_BLOCK_SIZE, +1, scratch):
        term.store_parts(out + y * COMPLEX_SIZE)


@jit_compile
def _correlate_columns(
    terms: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
    weight_scales: np.ndarray,
    scratch: np.ndarray,
    products: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Multiply block and filter spectra, and write their inverse column FFTs to `columns`."""
    blocks, channels = terms.shape[1], terms.shape[2]
    for kx in range(_HALF):
        for ky in range(FFT_BLOCK_SIZE):
            k = kx * FFT_BLOCK_SIZE + ky
            features = (terms, k * blocks * channels), (scales, k * blocks)
            filters = (weights, k * SIMD_WIDTH * channels), (weight_scales, k * SIMD_WIDTH)
            _multiply_spectra(*features, *filters, blocks, channels, (products, ky * COMPLEX_SIZE))
        for block in range(blocks):
            column = (columns, (block * _HALF + kx) * _PITCH)
            _invert_column((products, block * _PITCH), (scratch, 0), column)


class Strip(NamedTuple):
    """A pyramid's levels, packed into a strip one FFT block high. Tall levels are split into bands.

    Correlation is circular, so a level that fits in the strip needs no vertical overlap.
    """

    cells: np.ndarray
    """(FFT_BLOCK_SIZE, width) cell indices, with 0 between levels."""
    centres: np.ndarray
    """Like `cells`, but each cell occurs only once: where its window is complete."""
    block_starts: range
    """The first column of each block. Blocks overlap by the filter width minus 1."""


def pack_levels(pyramid: Pyramid, rows: int, columns: int) -> Strip:
    """Return the strip of `pyramid` for filters of at most `rows` x `columns` cells."""
    bands, length = _arrange_bands(tuple(map(tuple, pyramid.shapes.tolist())), rows, columns)
    block_starts = range(0, length, FFT_BLOCK_SIZE - columns + 1)
    cells, centres = np.zeros((2, FFT_BLOCK_SIZE, block_starts[-1] + FFT_BLOCK_SIZE), np.int32)
    _index_strip(bands, pyramid.level_offsets, pyramid.shapes, cells, centres)
    return Strip(cells, centres, block_starts)


def estimate_block_count(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the relative block count of a typical pyramid for filters of `rows` x `columns`."""
    return (25 + rows // 2) * (33 + columns // 2) / (FFT_BLOCK_SIZE - columns + 1)


def _split_level(height: int, rows: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the row range of each band of a level, followed by the range of its centre rows."""
    above, below, top = rows // 2, (rows - 1) // 2, 0
    while top < height:
        first = max(top - above, 0)
        if height - first + above <= FFT_BLOCK_SIZE:
            yield first, height, top, height
            return
        stop = min(first + FFT_BLOCK_SIZE, height) if top else FFT_BLOCK_SIZE - above
        yield first, stop, top, stop - below
        top = stop - below


@lru_cache(1024)
def _arrange_bands(
    shapes: tuple[tuple[int, int], ...], rows: int, columns: int
) -> tuple[np.ndarray, int]:
    """Return each band's level, y, x and row ranges, (bands, 7), and the strip's width.

    Each band, padded by half a window, goes into the free rectangle of minimum height that fits.
    """
    gap, length, bands = columns // 2, 0, []
    free_rects: list[tuple[int, int, int, int]] = []
    for level, (level_height, level_width) in enumerate(shapes):
        for ranges in _split_level(level_height, rows):
            height = min(ranges[1] - ranges[0] + rows // 2, FFT_BLOCK_SIZE)
            width = level_width + gap
            fitting = [rect for rect in free_rects if rect[0] >= height and rect[1] >= width]
            if fitting:
                free_rects.remove(rect := min(fitting))
            else:
                rect, length = (FFT_BLOCK_SIZE, width, 0, length), length + width
            free_height, free_width, y, x = rect
            remainders = [
                (free_height - height, width, y + height, x),
                (free_height, free_width - width, y, x + width),
            ]
            free_rects += [r for r in remainders if r[0] > rows // 2 and r[1] > gap]
            bands.append((level, y, x + gap, *ranges))
    return np.array(bands), length - gap


@jit_compile
def _index_strip(
    bands: np.ndarray,
    level_offsets: np.ndarray,
    shapes: np.ndarray,
    cells: np.ndarray,
    centres: np.ndarray,
) -> None:
    """Fill `cells` with each strip position's cell index, and `centres` with those scored."""
    for i in range(len(bands)):
        level, top, left, first = bands[i, 0], bands[i, 1], bands[i, 2], bands[i, 3]
        width = shapes[level, 1]
        for row in range(first, bands[i, 4]):
            y, start = top + row - first, level_offsets[level] + row * width
            is_centre = bands[i, 5] <= row < bands[i, 6]
            for x in range(width):
                cells[y, np.uint64(left + x)] = start + x
                centres[y, np.uint64(left + x)] = (start + x) * is_centre
