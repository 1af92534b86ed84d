"""Background feature statistics, and the LDA filters that follow from them in closed form.

After Hariharan, Malik and Ramanan, "Discriminative decorrelation for clustering and
classification" (ECCV 2012): one stationary Gaussian models the negatives of every class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft

from mixdet.data.records import ImageRecord
from mixdet.features.channels import FEATURE_SCALE
from mixdet.features.sources import PyramidSource

MAX_TEMPLATE_SIDE = 12
"""The maximum template side, in cells, that the statistics cover."""

_SAMPLED_LEVELS = 120
_RIDGE = 0.01
CG_ITERATIONS = 40


@dataclass(frozen=True, eq=False)
class BackgroundStatistics:
    mean: np.ndarray
    """(channels,) the mean of a cell."""
    covariance: np.ndarray
    """(n, n, channels, channels), n = 2 * MAX_TEMPLATE_SIDE. Entry [dy, dx] is the covariance of
    two cells at that offset; negative offsets wrap around."""
    appearance: np.ndarray
    """(channels,) bool: the channels that a filter may use."""

    def compute_lda_filters(
        self, templates: Sequence[np.ndarray], steps: int = CG_ITERATIONS
    ) -> list[np.ndarray]:
        """Return the LDA filter (Σ + 0.01 I)⁻¹ (x − μ) of each (rows, columns, channels) template.

        Σ is a convolution, so `steps` conjugate-gradient iterations solve this without forming it.
        """
        side, channels = MAX_TEMPLATE_SIDE, len(self.mean)
        residual = np.zeros((side, side, channels, len(templates)), np.float32)
        mask = np.zeros_like(residual)
        for i, template in enumerate(templates):
            rows, columns = template.shape[:2]
            residual[:rows, :columns, :, i] = template - self.mean
            mask[:rows, :columns, :, i] = self.appearance
        residual *= mask
        spectrum = fft.rfft2(self.covariance, axes=(0, 1)).conj()
        size = (2 * side, 2 * side)

        def apply_covariance(filters: np.ndarray) -> np.ndarray:
            product = spectrum @ fft.rfft2(filters, size, axes=(0, 1))
            return fft.irfft2(product, size, axes=(0, 1))[:side, :side] * mask + _RIDGE * filters

        def compute_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.einsum("yxci,yxci->i", a, b) + np.float32(1e-20)

        solution, direction = np.zeros_like(residual), residual.copy()
        norm = compute_dots(residual, residual)
        for _ in range(steps):
            product = apply_covariance(direction)
            step = norm / compute_dots(direction, product)
            solution += step * direction
            residual -= step * product
            norm, previous_norm = compute_dots(residual, residual), norm
            direction = residual + norm / previous_norm * direction
        return [solution[: t.shape[0], : t.shape[1], :, i].copy() for i, t in enumerate(templates)]


def sample_levels(
    records: Sequence[ImageRecord], pyramids: PyramidSource, count: int = _SAMPLED_LEVELS
) -> list[np.ndarray]:
    """Return `count` pyramid levels of about 700 to 2,500 cells, evenly spread over `records`."""
    levels = []
    for i, index in enumerate(np.linspace(0, len(records) - 1, count).astype(int)):
        pyramid = pyramids(records[index])
        target_cells = 2500 * 0.5 ** (i % 10 / 5)
        level_index = np.abs(pyramid.shapes.prod(axis=1) - target_cells).argmin()
        levels.append(pyramid.get_level(level_index).copy())
    return levels


def estimate_background(
    levels: Sequence[np.ndarray], appearance: np.ndarray
) -> BackgroundStatistics:
    """Return the statistics of `levels`, each (rows, columns, channels) with its padding ring."""
    side, channels = MAX_TEMPLATE_SIDE, levels[0].shape[2]
    inner = [level[1:-1, 1:-1] for level in levels]
    count = max(sum(level.shape[0] * level.shape[1] for level in inner), 1)
    mean = sum(level.sum(axis=(0, 1)) for level in inner) / (count * FEATURE_SCALE)
    covariance = np.zeros((2 * side, 2 * side, channels, channels), np.float32)
    for level in inner:
        # With each row zero-padded on the right, an offset is a shift of the flattened level.
        centred = np.pad(level / FEATURE_SCALE - mean, ((0, 0), (0, side), (0, 0)))
        flat = centred.reshape(-1, channels).astype(np.float32)
        for dy in range(side):
            for dx in range(1 - side if dy else 0, side):
                shifted = flat[dy * centred.shape[1] + dx :]
                covariance[dy, dx] += flat[: len(shifted)].T @ shifted
    opposite = np.roll(covariance[::-1, ::-1], 1, axis=(0, 1)).swapaxes(2, 3)
    opposite[0, 0] = 0
    # Dividing by the cell count, not by each offset's pair count, keeps Σ positive semi-definite.
    covariance = (covariance + opposite) / np.float32(count)
    return BackgroundStatistics(np.asarray(mean, np.float32), covariance, appearance)
