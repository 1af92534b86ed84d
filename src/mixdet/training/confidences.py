"""The logistic regression that turns a detection's features into its confidence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import block_diag, csr_array
from scipy.special import expit, log_expit


class WeightPrior(NamedTuple):
    """A hierarchical Gaussian prior. Each field has one value per feature."""

    mean: np.ndarray
    model_std: np.ndarray
    """Of a model's weights from `mean`."""
    class_std: np.ndarray
    """Of a class's weights from its model's."""
    minimum: np.ndarray


def fit_confidences(
    features: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    sample_weights: Sequence[np.ndarray],
    prior: WeightPrior,
) -> np.ndarray:
    """Return (classes, k) weights for each class's (n, k) `features` and `targets` from 0 to 1.

    A class with a dozen boxes cannot be calibrated alone, so the `prior` is hierarchical.
    """
    inputs = block_diag(list(map(csr_array, features)), "csr")
    transposed, outcomes, all_weights = (
        inputs.T,
        np.concatenate(targets),
        np.concatenate(sample_weights),
    )

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, len(prior.mean))
        gradient = np.zeros_like(weights)
        model_offset, class_offsets = weights[0] - prior.mean, weights[1:] - weights[0]
        gradient[0] = model_offset / prior.model_std**2
        gradient[1:] = class_offsets / prior.class_std**2
        total = (gradient[0] @ model_offset + np.vdot(gradient[1:], class_offsets)) / 2
        gradient[0] -= gradient[1:].sum(axis=0)
        logits = inputs @ weights[1:].ravel()
        total -= all_weights @ (log_expit(logits) - (1 - outcomes) * logits)
        errors = all_weights * (expit(logits) - outcomes)
        gradient[1:] += (transposed @ errors).reshape(gradient[1:].shape)
        return total, gradient.ravel()

    start = np.tile(prior.mean, 1 + len(targets))
    bounds = [(bound, np.inf) for bound in np.tile(prior.minimum, 1 + len(targets))]
    result = minimize(compute_loss, start, jac=True, bounds=bounds)
    return result.x.reshape(-1, len(prior.mean))[1:]
