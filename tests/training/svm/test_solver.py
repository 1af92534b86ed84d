import numpy as np
import pytest
from scipy.optimize import minimize

from mixdet.training.svm.solver import SVMExamples, SVMSolution, solve_svm, sum_group_hinges


def create_problem(seed, lengths, cost):
    """Return examples whose negative slack groups span all components, twice for the first."""
    rng = np.random.default_rng(seed)
    batches = []
    for component, length in enumerate(lengths):
        is_used = np.arange(max(lengths)) < length
        centre = rng.uniform(60, 200, max(lengths))
        positives, negatives = (
            rng.normal(centre, 40, (6, len(is_used))),
            rng.normal(120, 50, (18, len(is_used))),
        )
        group_ids = np.arange(18) % 9 if component == 0 else np.arange(18)
        for points, target, ids in (
            (positives, 1, -1 - 6 * component - np.arange(6)),
            (negatives, -1, group_ids),
        ):
            features = (points.clip(0, 255) * is_used).astype(np.uint8)
            batches.append(
                SVMExamples.from_features(
                    features, component, target, cost * (2 if target > 0 else 1), ids
                )
            )
    return SVMExamples.concatenate_rows(batches)


def solve_with_slsqp(examples: SVMExamples, count):
    """Return the minimum of equation 1, as a program over weights, biases, slacks and a bound."""
    _, first, group_indices = np.unique(
        examples.slack_group_ids, return_index=True, return_inverse=True
    )
    points = examples.features / 255
    ends = np.cumsum([count * points.shape[1], count, len(first)])

    def evaluate_constraints(variables):
        flat, biases, slacks, bound = np.split(variables, ends)
        weights = flat.reshape(count, -1)
        scores = (weights[examples.components] * points).sum(axis=1) + biases[examples.components]
        norms = bound - 0.5 * np.square(weights).sum(axis=1)
        return np.concatenate(
            [examples.targets * scores - 1 + slacks[group_indices], slacks, norms]
        )

    coefficients = np.concatenate([np.zeros(ends[1]), examples.costs[first], [1]])
    initial, constraint = np.sign(coefficients), {"type": "ineq", "fun": evaluate_constraints}
    result = minimize(
        coefficients.dot,
        initial,
        jac=lambda _: coefficients,
        constraints=constraint,
        options={"maxiter": 500, "ftol": 1e-9},
    )
    assert evaluate_constraints(result.x).min() > -1e-6
    return result.fun


@pytest.mark.parametrize("cost", [0.1, 1, 10])
@pytest.mark.parametrize("lengths", [[5], [4, 6], [6, 3, 5]])
@pytest.mark.parametrize("seed", [0, 1])
def test_solve_matches_slsqp(seed, lengths, cost):
    examples = create_problem(seed, lengths, cost)
    solution = solve_svm(examples, SVMSolution.create_empty(np.array(lengths)), tolerance=5e-4)
    assert solution.compute_objective(examples) == pytest.approx(
        solve_with_slsqp(examples, len(lengths)), rel=2e-3
    )


def test_solve_warm_start_from_another_problem():
    lengths = np.array([6, 3, 5])
    examples = create_problem(0, lengths, 1)
    other_solution = solve_svm(create_problem(1, lengths, 1), SVMSolution.create_empty(lengths))
    cold = solve_svm(examples, SVMSolution.create_empty(lengths))
    warm = solve_svm(examples, other_solution)
    assert cold.converged
    assert warm.converged
    assert warm.compute_objective(examples) == pytest.approx(
        cold.compute_objective(examples), rel=5e-3
    )


def test_sum_group_hinges_takes_maximum_per_group():
    assert sum_group_hinges(np.array([0.5, 2, -1, 0.25, -3]), np.array([7, 7, 7, 1, 2])) == 2.25


@pytest.mark.parametrize("seed", [5, 11, 18])
def test_solve_recovers_from_near_zero_lambdas(seed):
    lengths = np.array([6, 3, 5])
    examples, initial = create_problem(seed, lengths, 1), SVMSolution.create_empty(lengths)
    initial.lambdas[:] = [0.001, 0.001, 0.998]
    solution = solve_svm(examples, initial)
    assert solution.converged
    assert solution.compute_objective(examples) == pytest.approx(
        solve_with_slsqp(examples, 3), rel=5e-3
    )
