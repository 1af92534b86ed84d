from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mixdet.features.patches import Patch
from mixdet.modeling.part_models import PartFilters
from mixdet.modeling.part_placement import (
    extract_object_vector,
    get_displacements,
    split_object_vectors,
)
from mixdet.modeling.structure_kernel import (
    StructureKernelConfig,
    compute_kernel_scores,
    compute_structure_kernel,
)
from mixdet.training.parts.kernel_svm import (
    fit_kernel,
    initialise_kernels,
    learn_part_weights,
    project_onto_simplex,
    select_initial_rows,
    train_kernel_svm,
    update_part_weights,
)
from mixdet.training.parts.samples import BACKGROUND, PlacedSamples

PART_COUNT = 3
BASES = ["linear", "poly", "rbf"]


def create_object_vectors(count, rng):
    filters = rng.normal(size=(PART_COUNT, 6, 6, 32)).astype(np.float32)
    parts = PartFilters(filters, np.zeros((PART_COUNT, 2), int), np.zeros((PART_COUNT, 2, 3)))
    patches = (
        Patch(*(rng.integers(0, 100, size, np.uint8) for size in [(5, 5, 32), (3, 14, 14, 32)]))
        for _ in range(count)
    )
    return np.array([extract_object_vector(patch, parts) for patch in patches])


def create_samples(positives, negatives, seed):
    """Return samples whose positives differ from the background only in part 1."""
    rng = np.random.default_rng(seed)
    features = create_object_vectors(positives + negatives, rng)
    split_object_vectors(features, PART_COUNT).parts[:positives, 1, :2] += 40
    objects = np.concatenate([np.arange(positives), np.full(negatives, BACKGROUND)])
    return PlacedSamples(features, objects, rng.normal(-1, 0.1, len(objects)))


@pytest.mark.parametrize("base", BASES)
def test_compute_structure_kernel_matches_formula(base):
    objects = create_object_vectors(6, np.random.default_rng(0))
    config = StructureKernelConfig(base, degree=3, delta=0.7, spatial=0.4, gamma=0.2)
    kernel = replace(
        fit_kernel(objects, PART_COUNT, config), part_weights=np.array([0.5, 0.2, 0.3])
    )
    parts, _, roots = split_object_vectors(objects.astype(float) - kernel.centre, PART_COUNT)

    def compute_base_kernel(vectors):
        vectors = vectors.reshape(len(objects), -1)
        a, b = (vectors / np.sqrt(np.square(vectors).sum(axis=1).mean()))[[1, 4]]
        return {"linear": a @ b, "poly": (a @ b + 1) ** 3, "rbf": np.exp(-0.7 * (a - b) @ (a - b))}[
            base
        ]

    displacements = get_displacements(objects, PART_COUNT)
    expected = compute_base_kernel(roots) + sum(
        w * compute_base_kernel(parts[:, i]) for i, w in enumerate([0.5, 0.2, 0.3])
    )
    expected += (
        0.4 * np.exp(-0.2 * np.square(displacements[1] - displacements[4]).sum(axis=1)).sum()
    )
    assert compute_structure_kernel(kernel, objects[:2], objects)[1, 4] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("base", BASES)
def test_compute_structure_kernel_symmetric_positive_semi_definite(base):
    rng = np.random.default_rng(1)
    objects = create_object_vectors(40, rng)
    # Duplicates make the matrix singular, which exposes any small negative eigenvalue.
    objects[30:] = objects[:10]
    kernel = fit_kernel(objects, PART_COUNT, StructureKernelConfig(base, spatial=0.5))
    matrix = compute_structure_kernel(
        replace(kernel, part_weights=rng.dirichlet([1] * PART_COUNT)), objects, objects
    )
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-6)
    assert np.linalg.eigvalsh(matrix).min() == pytest.approx(0, abs=1e-4)


@given(arrays(float, 5, elements=st.floats(-3, 3)), st.integers(0, 99))
def test_project_onto_simplex_returns_nearest_point(point, seed):
    nearest, other = project_onto_simplex(point), np.random.default_rng(seed).dirichlet([0.3] * 5)
    assert nearest.min() >= 0
    assert nearest.sum() == pytest.approx(1)
    assert (point - nearest) @ (other - nearest) <= 1e-9


def test_learn_part_weights_stay_on_simplex():
    gains = np.array([1.0] * 7 + [-30])[:, None, None]
    weights = learn_part_weights(
        gains * np.ones((4, 4)), np.zeros((8, 4, 9)), np.random.default_rng(0)
    )
    np.testing.assert_allclose(weights, [1 / 7] * 7 + [0], atol=1e-9)


@pytest.mark.parametrize("base", BASES)
def test_update_part_weights_favours_informative_part(base):
    samples = create_samples(20, 60, seed=0)
    kernel = initialise_kernels({0: samples}, PART_COUNT, StructureKernelConfig(base))[0]
    weights = update_part_weights(
        kernel, samples, *select_initial_rows(samples), np.random.default_rng(0)
    ).part_weights
    assert weights.sum() == pytest.approx(1)
    assert weights[1] > 1.5 * weights[[0, 2]].max()
    assert weights.min() > 0.1


def test_initialise_kernels_skips_component_with_few_positives():
    samples = {3: create_samples(9, 20, seed=0), 5: create_samples(10, 20, seed=0)}
    assert list(initialise_kernels(samples, PART_COUNT, StructureKernelConfig())) == [5]


def test_train_kernel_svm_mines_generalises_and_calibrates():
    samples, unseen = create_samples(20, 500, seed=0), create_samples(20, 100, seed=1)
    # Hard negatives that the linear model scores lowest, so that only mining can find them.
    split_object_vectors(samples.features, PART_COUNT).parts[-10:, 1, :1] += 40
    samples.scores[-10:] = -1.4
    kernel = initialise_kernels({0: samples}, PART_COUNT, StructureKernelConfig())[0]
    svm, converged = train_kernel_svm(samples, kernel, 0.1, np.random.default_rng(0), weighted=True)
    assert converged
    assert (svm.support_vectors[:, None] == samples.features[-10:]).all(axis=2).any(axis=0).all()
    scores = compute_kernel_scores(svm, unseen.features)
    assert scores[:20].min() > scores[20:].max()
    kernel_values, linear_scores = (
        compute_kernel_scores(svm, samples.features[20:]),
        samples.scores[20:],
    )
    assert kernel_values.std() == pytest.approx(linear_scores.std(), rel=1e-3)
    assert np.quantile(kernel_values, 0.9) == pytest.approx(
        np.quantile(linear_scores, 0.9), abs=1e-3
    )
