import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from mixdet.training.clustering.spectral import (
    cluster_by_aspect_ratio,
    cluster_spectrally,
    compute_laplacian_spectrum,
    compute_spectral_projection,
)


def create_block_affinities(labels, seed=0):
    noise = np.random.default_rng(seed).uniform(0, 0.05, (len(labels), len(labels)))
    return (labels[:, None] == labels) + noise + noise.T


def test_compute_laplacian_spectrum_matches_equation_8():
    matrix = create_block_affinities(np.repeat([0, 1], 4))
    weights = matrix - np.diag(np.diag(matrix))
    laplacian = np.eye(8) - weights / np.sqrt(np.outer(weights.sum(axis=0), weights.sum(axis=0)))
    values, vectors = compute_laplacian_spectrum(matrix)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(laplacian), atol=1e-12)
    np.testing.assert_allclose(laplacian @ vectors, vectors * values, atol=1e-12)
    np.testing.assert_allclose(np.linalg.norm(compute_spectral_projection(vectors, 3), axis=1), 1)


@pytest.mark.parametrize("seed", range(3))
def test_cluster_spectrally_recovers_blocks_sorted_by_size(seed):
    labels = np.repeat([0, 1, 2, 3], [20, 16, 13, 10])
    _, vectors = compute_laplacian_spectrum(create_block_affinities(labels, seed))
    clusters = cluster_spectrally(vectors, 4, np.random.default_rng(seed))
    assert adjusted_rand_score(labels, clusters) > 0.95
    assert (np.diff(np.bincount(clusters)) <= 0).all()


@pytest.mark.parametrize("matrix", [np.ones((1, 1)), np.zeros((3, 3)), np.ones((4, 4))])
def test_cluster_spectrally_degenerate_input_has_no_empty_cluster(matrix):
    clusters = cluster_spectrally(
        compute_laplacian_spectrum(matrix)[1], 10, np.random.default_rng(0)
    )
    assert len(clusters) == len(matrix)
    assert np.bincount(clusters).all()


def test_cluster_by_aspect_ratio_equal_groups_widest_first():
    boxes = np.array([[0, 0, 10, height] for height in (30, 5, 11, 6, 40, 12)])
    assert cluster_by_aspect_ratio(boxes, 3).tolist() == [2, 0, 1, 0, 2, 1]
    assert cluster_by_aspect_ratio(boxes[:2], 3).tolist() == [1, 0]
