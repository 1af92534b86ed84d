"""Minimising equation 1 on fixed examples: ½ max_c ‖w_c‖² + Σ cost · hinge, with free biases.

The maximum over components equals the maximum of Σ λ_c ‖w_c‖² over λ on the simplex. For fixed λ
this is a standard SVM; an outer loop moves λ towards the components with the largest norms.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mixdet.ops.columns import ColumnTable
from mixdet.training.svm.coordinate_descent import (
    DualState,
    compute_dot_products,
    initialise_state,
    run_coordinate_descent,
)


@dataclass(frozen=True, eq=False)
class SVMExamples(ColumnTable):
    """n training windows. A slack group shares one hinge term, that of its largest violation."""

    features: np.ndarray
    """(n, length) uint8, zero-padded for components with fewer features."""
    components: np.ndarray
    """(n,) int64."""
    targets: np.ndarray
    """(n,) the targets, +1 or -1."""
    costs: np.ndarray
    """(n,) C, the weight of the hinge loss. It is constant within a slack group."""
    slack_group_ids: np.ndarray
    """(n,) int64 slack group ids."""
    duals: np.ndarray
    """(n,) the dual variables α. The solver warm-starts from them and updates them in place."""

    @classmethod
    def from_features(
        cls,
        features: np.ndarray,
        components: np.ndarray | int,
        target: int,
        cost: np.ndarray | float,
        slack_group_ids: np.ndarray,
    ) -> Self:
        """Return examples that all have `target`, with zero dual variables."""
        count = len(features)
        components = np.full(count, components, np.int64)
        targets, costs = np.full(count, float(target)), np.full(count, cost, np.float64)
        return cls(features, components, targets, costs, slack_group_ids, np.zeros(count))

    def compute_loss(self, scores: np.ndarray) -> float:
        """Return the cost-weighted hinge loss of equation 1 for the (n,) `scores`."""
        return sum_group_hinges(self.costs * (1 - self.targets * scores), self.slack_group_ids)


def sum_group_hinges(violations: np.ndarray, slack_group_ids: np.ndarray) -> float:
    """Return the sum, over slack groups, of each group's largest positive value in `violations`."""
    group_ids, group_indices = np.unique(slack_group_ids[violations > 0], return_inverse=True)
    slacks = np.zeros(len(group_ids))
    np.maximum.at(slacks, group_indices, violations[violations > 0])
    return float(slacks.sum())


_MAX_LAMBDA_UPDATES = 300
_MOMENTUM = 0.9


@dataclass(frozen=True, eq=False)
class SVMSolution:
    """The parameters of k components."""

    lengths: np.ndarray
    """(k,) the weight count of each component."""
    weights: np.ndarray
    """(k, length) float32, zero-padded."""
    biases: np.ndarray
    lambdas: np.ndarray
    """(k,) λ, the weight of each component in the regulariser."""
    converged: bool = False

    @classmethod
    def create_empty(cls, lengths: np.ndarray) -> Self:
        """Return the cold start: zero weights, biases of -1 and uniform λ."""
        count = len(lengths)
        weights = np.zeros((count, lengths.max()), np.float32)
        return cls(lengths, weights, np.full(count, -1.0), np.full(count, 1 / count))

    @property
    def norms(self) -> np.ndarray:
        """(k,) ‖w_c‖."""
        return np.linalg.norm(self.weights, axis=1)

    def select_components(self, indices: np.ndarray) -> SVMSolution:
        """Return the components at `indices`, with λ renormalised."""
        lambdas = self.lambdas[indices] / self.lambdas[indices].sum()
        return SVMSolution(
            self.lengths[indices], self.weights[indices], self.biases[indices], lambdas
        )

    def score_examples(self, examples: SVMExamples) -> np.ndarray:
        return self.score_features(examples.features, examples.components)

    def score_features(self, features: np.ndarray, components: np.ndarray) -> np.ndarray:
        """Return the (n,) scores w_c · x + b_c of uint8 `features` under their `components`."""
        return compute_dot_products(self.weights, features, components) + self.biases[components]

    def compute_objective(self, examples: SVMExamples) -> float:
        """Return the value of equation 1 on `examples`."""
        regulariser = 0.5 * float(np.square(self.weights).sum(axis=1).max())
        return regulariser + examples.compute_loss(self.score_examples(examples))


def solve_svm(examples: SVMExamples, initial: SVMSolution, tolerance: float = 2e-3) -> SVMSolution:
    """Return the minimiser of equation 1, warm-started from `examples.duals` and `initial`.

    `tolerance` bounds the error of any margin, and the relative duality gap due to λ. Each
    component needs a positive and a negative example.
    """
    state = _create_state(examples, initial)
    count = len(initial.lengths)
    # Approximate inner solutions suffice while λ is still changing.
    inner_tolerance = tolerance if count == 1 else 10 * tolerance
    step = np.zeros(count)
    for _ in range(_MAX_LAMBDA_UPDATES):
        inner_converged = run_coordinate_descent(state, inner_tolerance)
        weights = (state.u - state.t[:, None] * state.means) / state.lambdas[:, None]
        biases = state.biases - (weights * state.means).sum(axis=1)
        lambdas = state.lambdas.copy()
        squared_norms = np.square(weights).sum(axis=1) + 1e-20
        gap = 0.5 * (squared_norms.max() - lambdas @ squared_norms)
        lambdas_converged = gap <= tolerance * (state.duals.sum() - 0.5 * lambdas @ squared_norms)
        converged = bool(inner_converged and lambdas_converged)
        if converged and inner_tolerance == tolerance:
            break
        if lambdas_converged:
            inner_tolerance = tolerance
        else:
            step = _update_lambdas(state, squared_norms, step, tolerance / count)
    return SVMSolution(initial.lengths, weights.astype(np.float32), biases, lambdas, converged)


def _update_lambdas(
    state: DualState, squared_norms: np.ndarray, previous_step: np.ndarray, min_lambda: float
) -> np.ndarray:
    """Update `state.lambdas` in place, and return the step in log λ.

    Given the dual variables, the optimal λ is proportional to λ ‖w‖. The norm of a component that
    separates its examples barely depends on its λ, so consecutive steps of equal sign get momentum.
    If that norm is below the maximum, λ tends to 0 and is clamped at `min_lambda`.
    """
    step = 0.5 * np.log(squared_norms / (state.lambdas @ squared_norms))
    step += _MOMENTUM * np.where(step * previous_step > 0, previous_step, 0).clip(-0.05, 0.05)
    lambdas = state.lambdas * np.exp(step)
    lambdas = np.maximum(lambdas / lambdas.sum(), min_lambda)
    state.lambdas[:] = lambdas / lambdas.sum()
    return step


def _create_state(examples: SVMExamples, initial: SVMSolution) -> DualState:
    count = len(initial.lengths)
    state = DualState(
        examples.features,
        examples.components,
        examples.targets,
        examples.costs,
        examples.duals,
        next_in_group=_link_groups(examples.slack_group_ids),
        lengths=initial.lengths,
        lambdas=initial.lambdas.copy(),
        biases=initial.biases.copy(),
        means=np.zeros_like(initial.weights),
        u=np.zeros_like(initial.weights),
        t=np.zeros(count),
        u_dot_mean=np.zeros(count),
        mean_dot_mean=np.zeros(count),
        x_dot_mean=np.zeros(len(examples)),
        curvatures=np.zeros(len(examples)),
    )
    initialise_state(state)
    state.biases[:] += (initial.weights * state.means).sum(axis=1)
    return state


def _link_groups(group_ids: np.ndarray) -> np.ndarray:
    """Return the index of the next item with the same id; a group's last links to its first."""
    order = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[order]
    successors = np.arange(1, len(order) + 1)
    is_last = successors == np.searchsorted(sorted_ids, sorted_ids, side="right")
    successors[is_last] = np.searchsorted(sorted_ids, sorted_ids[is_last])
    links = np.empty_like(order)
    links[order] = order[successors]
    return links
