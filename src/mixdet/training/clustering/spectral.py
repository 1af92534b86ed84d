"""Assigning objects to components: spectral clustering (section 2.3), or the aspect ratio."""

import numpy as np
from scipy.linalg import eigh

from mixdet.ops import boxes as geometry

_MAX_EIGENVECTORS, _KMEANS_RESTARTS = 64, 30


def compute_laplacian_spectrum(affinities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest eigenvalues of L_sym (equation 8), ascending, and eigenvector columns.

    The diagonal of `affinities` is ignored: self-similarity would make each outlier a cluster.
    """
    laplacian = affinities.astype(np.float64)
    np.fill_diagonal(laplacian, 0)
    degrees = laplacian.sum(axis=1)
    scale = np.divide(1, np.sqrt(degrees), out=np.zeros_like(degrees), where=degrees > 0)
    laplacian *= scale
    laplacian *= -scale[:, None]
    np.fill_diagonal(laplacian, 1)
    count = min(_MAX_EIGENVECTORS, len(laplacian))
    values, vectors = eigh(laplacian, subset_by_index=(0, count - 1), overwrite_a=True)
    # The sign of an eigenvector is arbitrary; fixing it makes figures reproducible.
    return values, vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(count)])


def compute_spectral_projection(eigenvectors: np.ndarray, dimensions: int) -> np.ndarray:
    """Return the spectral projection: eigenvectors 1 to `dimensions`, with L2-normalised rows."""
    points = eigenvectors[:, 1 : dimensions + 1]
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)


def cluster_spectrally(
    eigenvectors: np.ndarray,
    count: int,
    rng: np.random.Generator,
    restart_count: int = _KMEANS_RESTARTS,
) -> np.ndarray:
    """Return each object's k-means cluster in the spectral projection; 0 is the largest."""
    points = compute_spectral_projection(eigenvectors, count)
    count = min(count, len(np.unique(points, axis=0)))
    if count == 1:
        return np.zeros(len(points), np.int64)
    from sklearn.cluster import KMeans  # Slow to import, and only this function needs it.

    seed = int(rng.integers(2**31))
    labels = KMeans(count, n_init=restart_count, random_state=seed).fit_predict(points)
    size_order = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(size_order)[labels]


def cluster_by_aspect_ratio(boxes: np.ndarray, count: int) -> np.ndarray:
    """Return each box's cluster under measure `ar`: `count` equal groups, widest first."""
    widths, heights = geometry.compute_sizes(boxes).T
    ranks = np.argsort(np.argsort(heights / widths, kind="stable"))
    return ranks * min(count, len(boxes)) // len(boxes)
