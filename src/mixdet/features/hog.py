"""The 31+1 channel HOG features of Felzenszwalb et al., as in release 4 of their detector.

Channels 0-17 are signed orientations, 18-26 unsigned ones and 27-30 texture energies. Channel 31
is 1 in padding cells and 0 elsewhere, so that a filter can learn a bias for truncation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from mixdet.features.channels import (
    CELL_SIZE,
    FEATURE_SCALE,
    ChannelExtractor,
    ChannelLayout,
    EncodedImage,
    FillFunction,
    PyramidLevel,
)
from mixdet.native.jit import jit_compile
from mixdet.native.simd import SIMD_WIDTH, Floats, Index, Pointer, allocate_aligned, jit_unroll

HOG_CHANNELS = 32
PADDING_CHANNEL = 31
UNSIGNED = slice(18, 27)
_BINS = 18
_CLIP = 0.2
# Histogram rows are normalised as they complete, so they need only a ring buffer.
_RING_SIZE = 4

# A gradient moves from bin k to k+1 where |gy| * _RISE[k] > |gx| * _RUN[k]. The reference code
# rounds its unit vectors to 4 decimals; as integers, they break near-ties exactly as it does.
_ANGLES = np.radians(20 * np.arange(5))
_RISE = tuple(np.diff(np.round(1e4 * np.sin(_ANGLES))).astype(np.float32))
_RUN = tuple(-np.diff(np.round(1e4 * np.cos(_ANGLES))).astype(np.float32))


@dataclass(frozen=True)
class HogChannels(ChannelExtractor):
    name = "hog"
    channel_count = HOG_CHANNELS

    @property
    def padding_value(self) -> np.ndarray:
        return FEATURE_SCALE * (np.arange(HOG_CHANNELS) == PADDING_CHANNEL)

    @property
    def flip_permutation(self) -> np.ndarray:
        return np.r_[9:-1:-1, 17:9:-1, 18, 26:18:-1, 29, 30, 27, 28, 31]

    def prepare_image(self, encoded: EncodedImage, height: int, width: int) -> FillFunction:
        return lambda level, _: fill_cells(
            level.planes, CELL_SIZE, *level.quantization, level.cells
        )


HOG = ChannelLayout((HogChannels(),))
"""The channel layout of the papers."""


def compute_hog(image: np.ndarray, cell_size: int = CELL_SIZE) -> np.ndarray:
    """Return the HOG features of an (H, W, 3) RGB `image` with values from 0 to 255.

    The result is (round(H / cell_size) - 2, round(W / cell_size) - 2, 32) float32: the outer ring
    of cells has too few neighbours to be normalised.
    """
    rows, columns = ((side + cell_size // 2) // cell_size for side in image.shape[:2])
    cells = np.zeros((rows, columns, HOG_CHANNELS), np.float32)
    fill_cells(to_planes(image), cell_size, 1.0, 0.0, cells)
    return cells[1:-1, 1:-1]


def to_planes(image: np.ndarray) -> np.ndarray:
    """Return an (H, W, 3) `image` as (3, H, W) float32."""
    return np.ascontiguousarray(image.transpose(2, 0, 1), dtype=np.float32)


def fill_cells(
    planes: np.ndarray, cell_size: int, gain: float, offset: float, out: np.ndarray
) -> None:
    """Write `feature * gain + offset` into the cells `out`, whose outer ring becomes padding."""
    assert planes.flags.c_contiguous
    assert out.flags.c_contiguous
    columns, width = out.shape[1], planes.shape[2]
    if width < SIMD_WIDTH + 2:
        planes = np.pad(planes, ((0, 0), (0, 0), (0, SIMD_WIDTH)))
    # Buffer rows are padded so that a full vector can be accessed from any cell.
    pitch = (columns // SIMD_WIDTH + 2) * SIMD_WIDTH
    votes = allocate_aligned((2 * _BINS + 1) * 2 * pitch)
    votes.fill(0)
    params, weights = np.array([gain, offset, 2 * pitch], np.float32), _get_vote_weights(cell_size)
    gradients = np.zeros(pitch * cell_size, np.float32), np.zeros(pitch * cell_size, np.int32)
    histograms = np.zeros((_RING_SIZE, _BINS + 1, pitch), np.float32)
    buffers = *gradients, votes, histograms, np.empty((HOG_CHANNELS, SIMD_WIDTH), out.dtype)
    _compute_cells(planes, width, cell_size, params, weights, *buffers, out)


@cache
def _get_vote_weights(cell_size: int) -> np.ndarray:
    """Return each pixel's bilinear weights: upper left, lower left, upper right, lower right."""
    fractions = (np.arange(cell_size) + 0.5) / cell_size
    sides = np.stack([1 - fractions, fractions], axis=1)
    return np.einsum("yv,xh->yxhv", sides, sides).astype(np.float32).reshape(cell_size, -1, 4)


@jit_unroll
def _compute_gradients(
    pixels: Pointer, plane: Index, row: Index, pitch: Pointer, magnitudes: Pointer, bins: Pointer
) -> None:
    """Store the dominant colour's gradient magnitude and bin * `pitch` for one vector of pixels."""

    def load_gradient(address: Pointer) -> tuple[Floats, ...]:
        (address + row * 2).prefetch_line()  # The planes of a large image exceed the cache.
        dx = (address + 1).load_floats(SIMD_WIDTH) - (address + -1).load_floats(SIMD_WIDTH)
        dy = (address + row).load_floats(SIMD_WIDTH) - (address + row * -1).load_floats(SIMD_WIDTH)
        return dx, dy, dx * dx + dy * dy

    best = load_gradient(pixels)
    for colour in (1, 2):
        other = load_gradient(pixels + plane * colour)
        best = tuple(map((other[2] > best[2]).select_lanes, other, best, strict=True))
    gx, gy, energy = best
    sector = gx.broadcast_scalar(0)
    for rise, run in zip(_RISE, _RUN, strict=True):
        sector = (abs(gy) * rise > abs(gx) * run).select_lanes(sector + 1, sector)
    downward = (gx < 0).select_lanes(9 - sector, sector)
    upward = (gx > 0).select_lanes((sector > 0).select_lanes(18 - sector, sector), sector + 9)
    orientation = (gy < 0).select_lanes(upward, downward)
    bins.store_vector(orientation * pitch.broadcast_float(SIMD_WIDTH))
    magnitudes.store_vector(energy.compute_sqrt())


@jit_unroll
def _cast_votes(
    magnitudes: Pointer,
    bins: Pointer,
    cell_size: Index,
    pair_count: Index,
    weights: Pointer,
    even: Pointer,
    odd: Pointer,
) -> None:
    """Accumulate one pixel row's votes, alternating squares to avoid store-to-load stalls."""
    with cell_size.emit_loop() as x:
        weight = (weights + x * 4).load_floats(4)
        with pair_count.emit_loop() as pair:
            for parity, squares in enumerate((even, odd)):
                pixel = (pair * 2 + parity) * cell_size + x
                corners = squares + pair * 4 + (bins + pixel).load_index()
                counts, magnitude = corners.load_floats(4), (magnitudes + pixel).broadcast_float(4)
                corners.store_vector(counts + weight * magnitude)


@jit_unroll
def _flush_votes(even: Pointer, odd: Pointer, pitch: Index, upper: Pointer, lower: Pointer) -> None:
    """Move one vector of cells' votes into two histogram rows; append the `upper` row's energy."""

    def flush_orientation(orientation: Index) -> Iterator[Floats]:
        counts = []
        for start in (orientation * pitch, (orientation + 9) * pitch):
            addresses = even + start * 2, odd + start * 2
            votes = Floats.__add__(*(address.load_floats(2 * SIMD_WIDTH) for address in addresses))
            for address in addresses:
                address.store_vector(votes.broadcast_scalar(0))
            previous = (upper + start).load_floats(SIMD_WIDTH)
            counts.append(previous + votes.shuffle_lanes(range(0, 2 * SIMD_WIDTH, 2)))
            (upper + start).store_vector(counts[-1])
            (lower + start).store_vector(votes.shuffle_lanes(range(1, 2 * SIMD_WIDTH, 2)))
        yield (counts[0] + counts[1]) * (counts[0] + counts[1])

    (energy,) = pitch.create_index(9).accumulate_sums(Floats, 1, flush_orientation, SIMD_WIDTH)
    (upper + pitch * _BINS).store_vector(energy)


@jit_unroll
def _normalise_cells(
    above: Pointer, middle: Pointer, below: Pointer, pitch: Index, params: Pointer, out: Pointer
) -> None:
    """Divide one vector of cells by their four block norms, clip, and sum into channels."""
    gain, offset = params.broadcast_float(SIMD_WIDTH), (params + 1).broadcast_float(SIMD_WIDTH)

    def compute_norm(other: Pointer, side: int) -> Floats:
        energies = (row + pitch * _BINS + x for row in (middle, other) for x in (0, side))
        a, b, c, d = (energy.load_floats(SIMD_WIDTH) for energy in energies)
        return 1.0 / (a + b + c + d + 1e-4).compute_sqrt()

    norms = [compute_norm(other, side) for side in (1, -1) for other in (below, above)]

    def store_channel(index: Index, counts: Floats) -> list[Floats]:
        a, b, c, d = clipped = [(counts * norm).clamp_max(_CLIP) for norm in norms]
        (out + index * SIMD_WIDTH).store_vector((a + b + c + d) * (gain * 0.5) + offset)
        return clipped

    def store_orientation(orientation: Index) -> Iterator[Floats]:
        signed_bins = orientation, orientation + 9
        counts = [(middle + pitch * i).load_floats(SIMD_WIDTH) for i in signed_bins]
        store_channel(orientation + _BINS, counts[0] + counts[1])
        positive, negative = map(store_channel, signed_bins, counts, strict=True)
        yield from map(Floats.__add__, positive, negative, strict=True)

    textures = pitch.create_index(9).accumulate_sums(Floats, 4, store_orientation, SIMD_WIDTH)
    for block, texture in enumerate(textures):
        address = out + (UNSIGNED.stop + block) * SIMD_WIDTH
        address.store_vector(texture * (gain * 0.2357) + offset)
    (out + PADDING_CHANNEL * SIMD_WIDTH).store_vector(offset)


@jit_unroll
def _store_cells(channels: Pointer, cells: Index, stride: Index, out: Pointer) -> None:
    channels.transpose_matrix(HOG_CHANNELS, SIMD_WIDTH)
    with cells.emit_loop() as cell:
        (out + cell * stride).copy_from(channels + cell * HOG_CHANNELS, HOG_CHANNELS)


@jit_compile
def _compute_cells(
    planes: np.ndarray,
    width: int,
    cell_size: int,
    params: np.ndarray,
    weights: np.ndarray,
    magnitudes: np.ndarray,
    bins: np.ndarray,
    votes: np.ndarray,
    histograms: np.ndarray,
    channels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` from bilinearly weighted votes. `params` holds gain, offset and 2 * pitch.

    The pixels between four cell centres form a square that votes only for those cells, so a vote
    is one 4-vector addition. `votes` is (2, bins, cells, 2): even or odd square, and upper or lower
    count. Both `votes` and `histograms` start one cell outside the image.
    """
    height, stride = planes.shape[1], planes.shape[2]
    rows, columns, pitch = out.shape[0], out.shape[1], histograms.shape[2]
    for row in range(rows):
        for column in range(0, columns, columns - 1 if 0 < row < rows - 1 and columns > 1 else 1):
            for index in range(HOG_CHANNELS):
                out[row, column, index] = params[0] if index == PADDING_CHANNEL else 0
    odd, size, half = 2 * _BINS * pitch + 2 * SIMD_WIDTH, (_BINS + 1) * pitch, cell_size // 2
    voter_count = columns * cell_size - 2
    valid_count = voter_count if voter_count < width - 2 else width - 2
    padded_count = voter_count if voter_count > SIMD_WIDTH else SIMD_WIDTH
    last, plane = valid_count - SIMD_WIDTH, height * stride
    for band in range(rows + 1 if rows > 2 and columns > 2 else 0):
        for dy in range(cell_size):
            y = band * cell_size - half + dy
            if y < 1 or y > rows * cell_size - 2:
                continue
            # Where the cell grid extends beyond the image, the last gradient is repeated.
            start = (y if y < height - 2 else height - 2) * stride
            for first in range(0, valid_count, SIMD_WIDTH):
                x = 1 + (last if 0 < last < first else first)
                outputs = (magnitudes, half + x), (bins, half + x)
                _compute_gradients((planes, start + x), plane, stride, (params, 2), *outputs)
            for x in range(half + 1 + valid_count, half + 1 + padded_count):
                magnitudes[x] = magnitudes[half + valid_count] if x <= half + voter_count else 0
                bins[x] = bins[half + valid_count]
            inputs = (magnitudes, 0), (bins, 0), cell_size, columns // 2 + 1
            _cast_votes(*inputs, (weights, 4 * cell_size * dy), (votes, 0), (votes, odd))
        lower, upper = (band + 3) % _RING_SIZE * size, (band + 2) % _RING_SIZE * size
        middle, above = (band + 1) % _RING_SIZE * size, band % _RING_SIZE * size
        for x in range(0, columns + 2, SIMD_WIDTH):
            halves = (votes, 2 * x), (votes, odd - 2 + 2 * x)
            _flush_votes(*halves, pitch, (histograms, upper + x), (histograms, lower + x))
        for x in range(2, columns if band > 2 else 0, SIMD_WIDTH):
            neighbours = (histograms, above + x), (histograms, middle + x), (histograms, upper + x)
            _normalise_cells(*neighbours, pitch, (params, 0), (channels, 0))
            cells = (out, ((band - 2) * columns + x - 1) * out.shape[2])
            count = SIMD_WIDTH if x + SIMD_WIDTH < columns else columns - x
            _store_cells((channels, 0), count, out.shape[2], cells)


@dataclass(frozen=True)
class FineHogChannels(ChannelExtractor):
    """The HOG features of a cell's 2 x 2 subcells in row-major order, for two-scale (+S) models."""

    name = "quarters"
    channel_count = 4 * HOG_CHANNELS

    sharp: bool = True
    """Whether to copy the level one octave finer, where it exists. Otherwise, as in some stored
    models, subcells pool this level's gradients over 4 pixels."""

    @property
    def padding_value(self) -> np.ndarray:
        return np.tile(HogChannels().padding_value, 4)

    @property
    def flip_permutation(self) -> np.ndarray:
        offsets = HOG_CHANNELS * np.array([[1], [0], [3], [2]])
        return (offsets + HogChannels().flip_permutation).ravel()

    def prepare_image(self, encoded: EncodedImage, height: int, width: int) -> FillFunction:
        return self._fill_level

    def _fill_level(self, level: PyramidLevel, span: slice) -> None:
        rows, columns = level.cells.shape[:2]
        subcells = np.empty((2 * rows, 2 * columns, HOG_CHANNELS), level.cells.dtype)
        if level.finer_cells is None or not self.sharp:
            fill_cells(level.planes, CELL_SIZE // 2, *level.quantization, subcells)
        else:
            # The finer grid may be one row or column smaller or larger. Cell [0, 0] is padding.
            cells = level.finer_cells[: 2 * rows, : 2 * columns, :HOG_CHANNELS]
            subcells[-2:], subcells[:, -2:] = cells[0, 0], cells[0, 0]
            subcells[: cells.shape[0], : cells.shape[1]] = cells
        upper, lower = np.split(level.cells[:, :, span], 2, axis=2)
        upper[:] = subcells[0::2].reshape(rows, columns, -1)
        lower[:] = subcells[1::2].reshape(rows, columns, -1)


def add_fine_hog(channels: ChannelLayout, *, sharp: bool = True) -> ChannelLayout:
    """Return the two-scale form of `channels`, with the fine HOG channels after the first HOG."""
    coarse, *others = channels.extractors
    return ChannelLayout((coarse, FineHogChannels(sharp), *others))


ORIENTATIONS = UNSIGNED.stop - UNSIGNED.start
GRADIENT_ANGLES = np.pi * np.arange(ORIENTATIONS) / ORIENTATIONS
"""Each unsigned orientation's gradient direction in radians, from +x towards +y."""


def compute_edge_strengths(weights: np.ndarray, channels: ChannelLayout) -> list[np.ndarray]:
    """Return a filter's positive weight per orientation, (rows, columns, 9), for each scale."""
    (rows, columns), two_scales = weights.shape[:2], channels.find_extractor(FineHogChannels)
    edges = weights[..., : channels.channel_slices[1 if two_scales else 0].stop]
    cells = edges.reshape(rows, columns, -1, HOG_CHANNELS)[..., : UNSIGNED.stop]
    # Sum the two signed bins and the unsigned bin of each orientation.
    strengths = np.maximum(cells, 0).reshape(rows, columns, -1, 3, ORIENTATIONS).sum(axis=3)
    coarse = strengths[:, :, 0]
    if not two_scales:
        return [coarse]
    fine = strengths[:, :, 1:].reshape(rows, columns, 2, 2, ORIENTATIONS)
    return [coarse, fine.swapaxes(1, 2).reshape(2 * rows, 2 * columns, ORIENTATIONS)]
