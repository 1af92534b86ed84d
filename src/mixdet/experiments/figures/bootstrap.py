"""A paired bootstrap of mean AP over test images and training seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from mixdet.evaluate.ap import MatchStatus, PrecisionRecallCurve


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic of the test set, and of each bootstrap resample of it."""

    value: float
    resampled: np.ndarray
    """(resamples,) NaN where a resample has no object of the class."""

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.resampled - other.resampled)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile interval."""
        low, high = np.nanquantile(self.resampled, [0.025, 0.975]).tolist()
        return low, high


def draw_resamples(image_count: int, rng: np.random.Generator, count: int = 1000) -> np.ndarray:
    """Return how often each image is drawn, (image_count, count). Paired estimates share it."""
    draws = rng.multinomial(image_count, np.full(image_count, 1 / image_count), count)
    # Single precision halves the time, and holds such counts exactly.
    return np.ascontiguousarray(draws.T, np.float32)


def estimate_ap(curve: PrecisionRecallCurve, draws: np.ndarray) -> Estimate:
    """Return the 11-point AP of `curve`, also with images weighted by each column of `draws`."""
    object_counts = draws[curve.object_image_indices].sum(axis=0)
    true_positives, totals = _accumulate_detections(curve, draws)
    precision = true_positives / np.maximum(totals, 1)
    envelope = [
        np.max(precision, axis=0, where=10 * true_positives >= step * object_counts, initial=0)
        for step in range(11)
    ]
    resampled = np.where(object_counts > 0, np.mean(envelope, axis=0), np.nan)
    return Estimate(curve.ap_11_point, resampled)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates`, ignoring NaN in each resample."""
    resampled = np.ma.masked_invalid([estimate.resampled for estimate in estimates]).mean(axis=0)
    value = float(np.mean([estimate.value for estimate in estimates]))
    return Estimate(value, resampled.filled(np.nan))


def average_over_seeds(estimates: Sequence[Estimate], rng: np.random.Generator) -> Estimate:
    """Return the mean of one model's `estimates` for n seeds, with the seeds resampled too.

    Each resample draws n - 1 seeds: n would underestimate the variance by the factor (n - 1) / n.
    """
    resampled = np.array([estimate.resampled for estimate in estimates])
    seed_count, resample_count = resampled.shape
    indices = rng.integers(seed_count, size=(max(seed_count - 1, 1), resample_count))
    means = np.take_along_axis(resampled, indices, 0).mean(axis=0)
    return Estimate(average_estimates(estimates).value, means)


def _accumulate_detections(
    curve: PrecisionRecallCurve, draws: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true positives and all counted detections up to each true positive's rank.

    Both are (true positives, resamples). Precision peaks only at those ranks.
    """
    ranks = np.flatnonzero(curve.outcomes == MatchStatus.TRUE_POSITIVE)
    counted = np.flatnonzero(curve.outcomes[: ranks.max(initial=-1) + 1] != MatchStatus.IGNORED)
    indices = np.searchsorted(ranks, counted), curve.image_indices[counted]
    segments = csr_array((np.ones(len(counted), draws.dtype), indices), (len(ranks), len(draws)))
    return draws[curve.image_indices[ranks]].cumsum(axis=0), (segments @ draws).cumsum(axis=0)
