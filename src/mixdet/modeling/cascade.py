"""A cascade that scans two-scale (+S) filters at little more than the cost of plain ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixdet.features.channels import ChannelLayout
from mixdet.features.hog import HOG_CHANNELS, FineHogChannels
from mixdet.features.pyramid import Pyramid
from mixdet.modeling.filter_bank import FilterBank, ScoredWindows
from mixdet.native.jit import jit_compile
from mixdet.native.simd import LANES, Index, Pointer, jit_unroll

_HOG_WIDTH = HOG_CHANNELS + FineHogChannels.channel_count
_HOG_COUNT = _HOG_WIDTH // HOG_CHANNELS
_INITIAL_FRACTION = 1 / 128
_MIN_HIT_RATE = 1 / 20
_MIN_CASCADE_CELLS = 2048
# Quantiles are estimated from a strided sample of cells. A prime rarely aliases with a row.
_QUANTILE_STRIDE = 7


def create_filter_bank(
    filters: Sequence[np.ndarray], biases: np.ndarray, channels: ChannelLayout
) -> FilterBank:
    """Return a cascade if `channels` has fine HOG, and otherwise a plain filter bank."""
    cls = CascadeFilterBank if channels.find_extractor(FineHogChannels) else FilterBank
    return cls(filters, biases)


class CascadeFilterBank(FilterBank):
    """Scans two-scale (+S) filters. Scores are exact, but `find_windows` may miss a few windows.

    A cell correlates with its four subcells, so the sum of a filter's five parts, applied to the
    mean of the five, approximates the score. Only the best windows are then scored in full.
    """

    def __init__(self, filters: Sequence[np.ndarray], biases: np.ndarray) -> None:
        super().__init__(filters, biases)
        self._coarse_bank = FilterBank([_collapse_filter(weights) for weights in filters], biases)

    def find_windows(self, pyramid: Pyramid, thresholds: np.ndarray | float) -> ScoredWindows:
        """Score each filter's top windows, and double their count while enough of them pass."""
        self._check_channels(pyramid)
        count, cell_indices = len(self.shapes), pyramid.get_cell_indices()
        if len(cell_indices) < _MIN_CASCADE_CELLS:
            return super().find_windows(pyramid, thresholds)
        thresholds = np.broadcast_to(thresholds, count)
        estimates = self._coarse_bank.compute_scores(_collapse_pyramid(pyramid, cell_indices))
        sample = np.concatenate(estimates[:, 1::_QUANTILE_STRIDE].swapaxes(1, 2))
        ranked = np.sort(sample)[:count, ::-1]
        batches: list[ScoredWindows] = []
        is_active, upper = thresholds < np.inf, np.full(count, np.inf)
        fraction, scored_count = _INITIAL_FRACTION, 0
        # Beyond this many direct evaluations, an exhaustive scan is faster.
        while scored_count < len(cell_indices) * (count + LANES) / 16 and fraction < 1:
            lower = np.where(is_active, ranked[:, int(fraction * ranked.shape[1])], np.inf)
            bounds = _pad_to_lanes(lower, np.inf), _pad_to_lanes(upper, 0)
            positions, filters = _find_scores_between(estimates, *bounds)
            windows = self.score_windows(pyramid, cell_indices[positions], filters)
            passes = windows.scores > thresholds[filters]
            batches.append(windows[passes])
            is_active &= np.bincount(filters, passes - _MIN_HIT_RATE, count) >= 0
            if not is_active.any():
                return ScoredWindows.concatenate_rows(batches)
            upper, fraction, scored_count = lower, 2 * fraction, scored_count + len(passes)
        return super().find_windows(pyramid, thresholds)


def _pad_to_lanes(values: np.ndarray, fill_value: float) -> np.ndarray:
    """Return one of `values` per filter as (groups, LANES) float32, padded with `fill_value`."""
    out = np.full(-(-len(values) // LANES) * LANES, fill_value, np.float32)
    out[: len(values)] = values
    return out.reshape(-1, LANES)


def _collapse_filter(weights: np.ndarray) -> np.ndarray:
    """Return two-scale `weights` with the five HOG parts summed, and other channels unchanged."""
    edges, others = np.split(weights, [_HOG_WIDTH], axis=2)
    return np.dstack([sum(np.split(edges, _HOG_COUNT, axis=2)), others])


def _collapse_pyramid(pyramid: Pyramid, indices: np.ndarray) -> Pyramid:
    """Return a single-scale pyramid of the cells at `indices`, each averaged with its subcells."""
    offsets = np.searchsorted(indices, pyramid.level_offsets)
    coarse, _, *others = pyramid.channels.extractors
    cells, channels = _average_subcells(pyramid.cells, indices), ChannelLayout((coarse, *others))
    return replace(pyramid, cells=cells, level_offsets=offsets, channels=channels)


@jit_compile
def _average_subcells(cells: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
    others = cells.shape[1] - _HOG_WIDTH
    out = np.empty((len(cell_indices), HOG_CHANNELS + others), np.uint8)
    for i in range(len(cell_indices)):
        cell = np.uint64(cell_indices[i])
        for channel in range(HOG_CHANNELS):
            total = np.float32(0)
            for part in range(_HOG_COUNT):
                total += np.float32(cells[cell, part * HOG_CHANNELS + channel])
            out[i, channel] = np.int32(total * np.float32(1 / _HOG_COUNT) + np.float32(0.5))
        for channel in range(others):
            out[i, HOG_CHANNELS + channel] = cells[cell, _HOG_WIDTH + channel]
    return out


@jit_unroll
def _compare_lanes(left: Pointer, right: Pointer) -> Index:
    return (left.load_floats() > right.load_floats()).to_bitmask()


@jit_compile
def _find_scores_between(
    scores: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells and filters with `lower` < score <= `upper`; bounds are (groups, LANES)."""
    keys = []
    for group in range(len(scores)):
        for cell in range(scores.shape[1]):
            start = (group * scores.shape[1] + cell) * LANES
            if _compare_lanes((scores, start), (lower, group * LANES)):
                for lane in range(LANES):
                    if lower[group, lane] < scores[group, cell, lane] <= upper[group, lane]:
                        keys.append(cell * lower.size + group * LANES + lane)
    return np.divmod(np.array(keys), lower.size)
