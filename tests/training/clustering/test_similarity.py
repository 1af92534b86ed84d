import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.errors import InputError
from mixdet.training.clustering.embedding import compute_embedding_affinities
from mixdet.training.clustering.measures import MEASURES, compute_affinities

seeds = st.integers(0, 1000)


@given(st.integers(1, 140), st.sampled_from([1, 2, 17, 270]), seeds)
def test_compute_affinities_matches_equations_6_and_7(exemplar_count, object_count, seed):
    responses = np.random.default_rng(seed).random((exemplar_count, object_count), np.float32)
    minima = np.minimum(responses[:, :, None], responses[:, None, :])
    np.testing.assert_array_equal(compute_affinities(responses, "mmi"), minima.max(axis=0))
    np.testing.assert_allclose(compute_affinities(responses, "mi"), minima.sum(axis=0), rtol=1e-5)


@pytest.mark.parametrize("measure", MEASURES)
@given(count=st.integers(1, 20), seed=seeds)
def test_compute_affinities_symmetric_and_permutation_equivariant(measure, count, seed):
    rng = np.random.default_rng(seed)
    responses, order = rng.random((count, count)), rng.permutation(count)
    matrix = compute_affinities(responses, measure)
    np.testing.assert_array_equal(matrix, matrix.T)
    np.testing.assert_allclose(
        compute_affinities(responses[order][:, order], measure), matrix[order][:, order], rtol=1e-5
    )


def test_compute_embedding_affinities_ignores_flip_and_mean():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(30, 4, 4, 50))
    embeddings[1] = embeddings[0, :, ::-1]
    matrix = compute_embedding_affinities(embeddings + 10 * rng.normal(size=50))
    np.testing.assert_array_equal(matrix, matrix.T)
    assert matrix[0, 1] == pytest.approx(1)
    assert matrix.min() == 0
    assert np.triu(matrix, 1)[1:].max() < 0.2


def test_compute_affinities_unknown_measure():
    with pytest.raises(InputError, match=r"one of hog, e.*got 'mmmi'"):
        compute_affinities(np.eye(2), "mmmi")


def test_compute_affinities_matches_equation_5():
    assert compute_affinities(np.array([[1, 0.25], [0.75, 1]]), "e")[0, 1] == 0.5


@given(seeds)
def test_compute_affinities_mi_is_positive_semi_definite(seed):
    assert (
        np.linalg.eigvalsh(
            compute_affinities(np.random.default_rng(seed).random((5, 30)), "mi")
        ).min()
        > -1e-4
    )
