"""Dual coordinate descent on equation 1, for fixed regulariser weights λ.

Component c has w_c = Σ α y (x − μ_c) / λ_c over its examples. Centring on their mean μ_c speeds up
convergence. It is implicit, so that x stays uint8: only u = Σ α y x, t = Σ α y and u · μ are
stored. The unregularised bias requires t = 0, which the method of multipliers enforces.
"""

from typing import NamedTuple

import numpy as np

from mixdet.features.channels import FEATURE_SCALE
from mixdet.native.jit import jit_compile

_FEATURE_SCALE = 1 / FEATURE_SCALE
_BIAS_FEATURE = 1.0
_MAX_EPOCHS = 2000


class DualState(NamedTuple):
    """The solver state for n examples and k components. The first fields are `SVMExamples`'."""

    features: np.ndarray
    components: np.ndarray
    targets: np.ndarray
    costs: np.ndarray
    duals: np.ndarray
    next_in_group: np.ndarray  # (n,) the next example of the slack group, as a circular list
    lengths: np.ndarray  # (k,) feature count
    lambdas: np.ndarray  # (k,) λ
    biases: np.ndarray  # (k,) the score of μ, which is the multiplier of t = 0
    means: np.ndarray  # (k, length) μ
    u: np.ndarray  # (k, length)
    t: np.ndarray  # (k,)
    u_dot_mean: np.ndarray  # (k,) u · μ
    mean_dot_mean: np.ndarray  # (k,) μ · μ
    x_dot_mean: np.ndarray  # (n,) x · μ
    curvatures: np.ndarray  # (n,) ‖x − μ‖², including the bias feature


@jit_compile
def _dot_row(weights: np.ndarray, c: int, features: np.ndarray, i: int, length: int) -> float:
    """Return `weights[c]` · `features[i]`, dequantised, over the first `length` columns."""
    total = np.float32(0)
    for k in range(length):
        total += weights[c, k] * np.float32(features[i, k])
    return float(total * _FEATURE_SCALE)


@jit_compile
def _add_row(
    sums: np.ndarray, c: int, features: np.ndarray, i: int, length: int, factor: float
) -> None:
    """Add `factor` * `features[i]`, dequantised, to the first `length` columns of `sums[c]`."""
    scale = np.float32(factor * _FEATURE_SCALE)
    for k in range(length):
        sums[c, k] += scale * np.float32(features[i, k])


@jit_compile
def compute_dot_products(
    weights: np.ndarray, features: np.ndarray, components: np.ndarray
) -> np.ndarray:
    """Return the (n,) dot products of each row of `features` with its component's `weights`."""
    out = np.empty(len(features))
    for i in range(len(features)):
        out[i] = _dot_row(weights, components[i], features, i, features.shape[1])
    return out


@jit_compile
def initialise_state(state: DualState) -> None:
    """Fill the zeroed fields of `state`, from `means` on, given its examples and dual variables."""
    features, components = state.features, state.components
    lengths, means = state.lengths, state.means
    counts = np.zeros(len(lengths))
    for i in range(len(features)):
        counts[components[i]] += 1
    for i in range(len(features)):
        c = components[i]
        _add_row(means, c, features, i, lengths[c], 1 / counts[c])
    for c in range(len(lengths)):
        for k in range(lengths[c]):
            state.mean_dot_mean[c] += means[c, k] ** 2
    for i in range(len(features)):
        c = components[i]
        distance = np.float32(0)
        for k in range(lengths[c]):
            distance += (np.float32(features[i, k]) * np.float32(_FEATURE_SCALE) - means[c, k]) ** 2
        state.curvatures[i] = distance + _BIAS_FEATURE
        state.x_dot_mean[i] = _dot_row(means, c, features, i, lengths[c])
        coefficient = state.duals[i] * state.targets[i]
        if coefficient != 0:
            _add_row(state.u, c, features, i, lengths[c], coefficient)
            state.t[c] += coefficient
            state.u_dot_mean[c] += coefficient * state.x_dot_mean[i]


@jit_compile
def run_coordinate_descent(state: DualState, tolerance: float) -> bool:
    """Update `state` until no margin error exceeds `tolerance`. Return whether it converged.

    With thousands of support vectors a few margins converge very slowly without affecting the
    solution, so a duality gap of `tolerance` / 4, relative to Σ α, also counts as converged.
    """
    features, components, targets, costs, duals, next_in_group, lengths, lambdas, biases = state[:9]
    _, u, t, u_dot_mean, mean_dot_mean, x_dot_mean, curvatures = state[9:]

    def compute_gradient(i: int) -> float:
        c = components[i]
        product = _dot_row(u, c, features, i, lengths[c]) - u_dot_mean[c]
        product += t[c] * (mean_dot_mean[c] - x_dot_mean[i] + _BIAS_FEATURE)
        return 1 - targets[i] * (product / lambdas[c] + biases[c])

    def update_dual(i: int, step: float) -> None:
        c = components[i]
        duals[i] += step
        _add_row(u, c, features, i, lengths[c], step * targets[i])
        t[c] += step * targets[i]
        u_dot_mean[c] += step * targets[i] * x_dot_mean[i]

    np.random.seed(0)  # noqa: NPY002 - numba's generator is thread-local
    order = np.arange(len(features))
    active_count, shrink_threshold = len(order), np.inf
    for _epoch in range(_MAX_EPOCHS):
        is_full_pass = active_count == len(order)
        max_violation, gap, position = 0.0, 0.0, 0
        while position < active_count:
            drawn = np.random.randint(position, active_count)  # noqa: NPY002
            i = order[drawn]
            order[drawn], order[position] = order[position], i
            gradient, curvature = compute_gradient(i), curvatures[i] / lambdas[components[i]]
            capacity, j = costs[i] - duals[i], next_in_group[i]
            while j != i:
                capacity, j = capacity - duals[j], next_in_group[j]
            is_saturated = capacity <= 1e-9 * costs[i]
            if (gradient < 0 and duals[i] > 0) or (gradient > 0 and not is_saturated):
                max_violation = max(max_violation, abs(gradient))
                gap += max(gradient * capacity, -gradient * duals[i])
                update_dual(i, max(min(gradient / curvature, capacity), -duals[i]))
            elif gradient > 0 and next_in_group[i] != i:
                # The group's duals sum to C: transfer from a member with a smaller gradient.
                j = next_in_group[i]
                while j != i:
                    gain = gradient - compute_gradient(j) if duals[j] > 0 else 0.0
                    if gain > 0:
                        max_violation, gap = max(max_violation, gain), gap + gain * duals[j]
                        pair_curvature = curvature + curvatures[j] / lambdas[components[j]]
                        step = min(gain / pair_curvature, duals[j])
                        update_dual(j, -step)
                        update_dual(i, step)
                        break
                    j = next_in_group[j]
            elif abs(gradient) > shrink_threshold:
                # Shrinking: deactivate a variable that is at a bound with a large gradient.
                active_count -= 1
                order[position], order[active_count] = order[active_count], i
                continue
            position += 1
        max_bias_step = 0.0
        for c in range(len(biases)):
            step = _BIAS_FEATURE * t[c] / lambdas[c]
            biases[c] += step
            max_bias_step = max(max_bias_step, abs(step))
        error = min(max_violation, 4 * gap / (duals.sum() + 1e-20))
        if is_full_pass and max(error, max_bias_step) <= tolerance:
            return True
        # Reactivate all variables once the active set has converged or cannot satisfy t = 0.
        if error <= max(tolerance, max_bias_step / 4):
            active_count = len(order)
        shrink_threshold = max(max_violation, max_bias_step) / 2
    return False
