"""Training the structure kernel: its part weights, and one kernel latent SVM per component."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.channels import ChannelLayout
from mixdet.features.sources import read_record_image
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.part_models import KernelSVM, PartRescorer, StructureKernel
from mixdet.modeling.part_placement import get_appearance_spans
from mixdet.modeling.proposals import Proposals
from mixdet.modeling.structure_kernel import (
    StructureKernelConfig,
    compute_base_kernels,
    compute_kernel_scores,
    compute_squared_distances,
    compute_structure_kernel,
)
from mixdet.ops.columns import find_group_maxima
from mixdet.training.parts.linear_svm import PartConfig, train_part_models
from mixdet.training.parts.samples import BACKGROUND, PlacedSamples

log = logging.getLogger(__name__)

_MIN_POSITIVES = 10
# These bound the Gram matrix and the number of support vectors, and with it detection latency.
_MAX_POSITIVES = 1000
_MAX_NEGATIVES = 2000
_NEGATIVES_PER_ROUND = 300
_MINING_POOL_SIZE = 5000
_CALIBRATION_SAMPLE_SIZE = 2000
_MAX_ROUNDS = 8
# The kernel normalises features by their variance, which makes its values this much smaller.
_RELATIVE_C = 300

_WEIGHT_SAMPLE_SIZE = 200
_WEIGHT_STEPS = 300
_WEIGHT_BATCH_SIZE = 32
_WEIGHT_REGULARISATION = 4


@dataclass(frozen=True)
class KernelSVMConfig:
    c: float | None = None
    """None derives it from the C of the linear part models."""
    weighted: bool = True
    """Whether part weights are learnt, rather than uniform."""


def fit_kernel(
    vectors: np.ndarray, part_count: int, config: StructureKernelConfig
) -> StructureKernel:
    """Return a kernel with uniform part weights, normalised for the (n, length) `vectors`."""
    centre = np.round(vectors.mean(axis=0)).astype(np.uint8)
    spans = get_appearance_spans(part_count, len(centre))
    variances = compute_squared_distances(vectors, centre[None], spans).mean(axis=(1, 2)).clip(1)
    weights = np.full(part_count, 1 / part_count)
    return StructureKernel(**vars(config), part_weights=weights, centre=centre, variances=variances)


def initialise_kernels(
    samples: Mapping[int, PlacedSamples], part_count: int, config: StructureKernelConfig
) -> dict[int, StructureKernel]:
    """Return a kernel with uniform part weights for each component that has enough positives."""
    kernels = {}
    for component, component_samples in samples.items():
        positives, negatives = select_initial_rows(component_samples)
        if len(positives) >= _MIN_POSITIVES:
            vectors = component_samples.features[np.concatenate([positives, negatives])]
            kernels[component] = fit_kernel(vectors, part_count, config)
    return kernels


def initialise_part_weights(
    samples: Mapping[int, PlacedSamples],
    kernels: Mapping[int, StructureKernel],
    rng: np.random.Generator,
) -> dict[int, StructureKernel]:
    """Return `kernels` with part weights learnt on the initial training set of each component."""
    return {
        key: update_part_weights(kernel, samples[key], *select_initial_rows(samples[key]), rng)
        for key, kernel in kernels.items()
    }


def add_kernel_svms(
    rescorer: PartRescorer,
    samples: Mapping[int, PlacedSamples],
    kernels: Mapping[int, StructureKernel],
    config: KernelSVMConfig,
    rng: np.random.Generator,
) -> PartRescorer:
    """Return the linear `rescorer` with one trained SVM for each of `kernels`."""
    cost = config.c or _RELATIVE_C * rescorer.training["c"]
    svms, all_converged = {}, rescorer.training["converged"]
    for component, kernel in kernels.items():
        svms[component], converged = train_kernel_svm(
            samples[component], kernel, cost, rng, weighted=config.weighted
        )
        all_converged &= converged
        log.info(
            "component %d: %d support vectors", component, len(svms[component].support_vectors)
        )
    metadata = {"kernel_svm": asdict(config) | {"c": cost}, "converged": all_converged}
    return replace(rescorer, svms=svms, training=rescorer.training | metadata)


def train_kernel_svm(
    samples: PlacedSamples,
    kernel: StructureKernel,
    cost: float,
    rng: np.random.Generator,
    *,
    weighted: bool,
) -> tuple[KernelSVM, bool]:
    """Return the calibrated SVM, and whether hard-negative mining converged.

    Each round solves the dual, reselects each object's latent window, mines the background
    proposals and, if `weighted`, updates the part weights.
    """
    calibration = samples[rng.permutation(samples.background_rows)[:_CALIBRATION_SAMPLE_SIZE]]
    # Negatives that are easy for the linear model dominate the cost and are not support vectors.
    hardest = _select_top(samples.background_rows, samples.scores, _MINING_POOL_SIZE)
    samples = samples[np.union1d(hardest, np.flatnonzero(samples.object_ids != BACKGROUND))]
    features, background = samples.features, samples.background_rows
    positives, negatives = select_initial_rows(samples)
    for _ in range(_MAX_ROUNDS):
        svm = _solve_dual(kernel, features[positives], features[negatives], cost)
        scores = compute_kernel_scores(svm, features)
        violators = np.setdiff1d(background[scores[background] > -1], negatives)
        converged = len(violators) <= 0.05 * len(svm.support_vectors)
        if converged:
            break
        positives = _select_positives(samples, scores)
        kept = _select_top(negatives, scores, _MAX_NEGATIVES - _NEGATIVES_PER_ROUND)
        negatives = np.concatenate([kept, _select_top(violators, scores, _NEGATIVES_PER_ROUND)])
        if weighted:
            kernel = update_part_weights(kernel, samples, positives, negatives, rng)
    return _calibrate_svm(svm, calibration), converged


def select_initial_rows(samples: PlacedSamples) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of the positives and hardest negatives under the linear model."""
    negatives = _select_top(samples.background_rows, samples.scores, _NEGATIVES_PER_ROUND)
    return _select_positives(samples, samples.scores), negatives


def update_part_weights(
    kernel: StructureKernel,
    samples: PlacedSamples,
    positives: np.ndarray,
    negatives: np.ndarray,
    rng: np.random.Generator,
) -> StructureKernel:
    """Return `kernel` with part weights that separate the rows `positives` from `negatives`."""
    subsets = [
        samples.features[rng.permutation(rows)[:_WEIGHT_SAMPLE_SIZE]]
        for rows in (positives, negatives)
    ]
    within, between = (compute_base_kernels(kernel, subsets[0], other)[:-1] for other in subsets)
    return replace(kernel, part_weights=learn_part_weights(within, between, rng))


def learn_part_weights(
    within: np.ndarray, between: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the structure kernel's (n,) part weights w, by normalised stochastic gradient ascent.

    `within` (n, p, p) holds each part's base kernel among p ≥ 2 positives, and `between` (n, p, q)
    to q negatives; a_i is the difference of their means. The slides maximise a · w on the simplex,
    which puts all weight on one part. This maximises a · w − ρ/2 ‖w − 1/n‖² with ρ = 4 Σ |a_i|.
    """
    part_count, positive_count, negative_count = between.shape
    first = rng.integers(positive_count, size=(_WEIGHT_STEPS, _WEIGHT_BATCH_SIZE))
    second = (first + rng.integers(1, positive_count, first.shape)) % positive_count
    negative = rng.integers(negative_count, size=first.shape)
    gradients = (within[:, first, second] - between[:, first, negative]).mean(axis=2)
    rho = _WEIGHT_REGULARISATION * np.abs(gradients.mean(axis=1)).sum() or 1.0
    weights = np.full(part_count, 1 / part_count)
    for step, gradient in enumerate(gradients.T, 1):
        # Centring preserves Σ w = 1; only the projection keeps w non-negative.
        centred = gradient - gradient.mean() - rho * (weights - 1 / part_count)
        weights = project_onto_simplex(weights + centred / (rho * step))
    return weights


def project_onto_simplex(point: np.ndarray) -> np.ndarray:
    """Return the vector nearest to `point` whose entries are non-negative and sum to 1."""
    shifts = (np.cumsum(np.sort(point)[::-1]) - 1) / np.arange(1, len(point) + 1)
    return np.maximum(point - shifts.max(), 0)


def _select_positives(samples: PlacedSamples, scores: np.ndarray) -> np.ndarray:
    """Return the highest-scoring row of each object, evenly subsampled to `_MAX_POSITIVES`."""
    candidates = np.flatnonzero(samples.object_ids != BACKGROUND)
    rows = candidates[find_group_maxima(samples.object_ids[candidates], scores[candidates])]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_POSITIVES)).astype(int)]


def _select_top(rows: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    return rows[np.argsort(-scores[rows], kind="stable")[:count]]


def _solve_dual(
    kernel: StructureKernel, positives: np.ndarray, negatives: np.ndarray, cost: float
) -> KernelSVM:
    from sklearn.svm import SVC  # Slow to import, and training without parts does not need it.

    vectors = np.concatenate([positives, negatives])
    targets = np.repeat([1, -1], [len(positives), len(negatives)])
    svc = SVC(C=cost, kernel="precomputed", class_weight={1: 2}, tol=1e-4)
    svc.fit(compute_structure_kernel(kernel, vectors, vectors), targets)
    return KernelSVM(kernel, vectors[svc.support_], svc.dual_coef_[0], float(svc.intercept_[0]))


def _calibrate_svm(svm: KernelSVM, background: PlacedSamples) -> KernelSVM:
    """Return `svm` rescaled to the linear model's deviation and 90th percentile on `background`.

    Positives are unsuitable for this: they are few, and both stages were fitted to them.
    """
    scores = compute_kernel_scores(svm, background.features)
    slope = background.scores.std() / (scores.std() or np.inf)
    bias = np.quantile(background.scores, 0.9) + slope * (svm.bias - np.quantile(scores, 0.9))
    return replace(svm, coefficients=slope * svm.coefficients, bias=float(bias))


def train_part_rescorer(
    records: Sequence[ImageRecord],
    proposals: Sequence[Proposals],
    mixture: Mixture,
    channels: ChannelLayout,
    config: PartConfig,
    base_kernel: str,
    rng: np.random.Generator,
    read_image: Callable[[ImageRecord], np.ndarray] = read_record_image,
) -> PartRescorer:
    """Return linear part models plus, unless `base_kernel` is "none", structure kernel SVMs."""
    rescorer, samples = train_part_models(
        records, proposals, mixture, channels, config, rng, read_image
    )
    if base_kernel == "none":
        return rescorer
    kernels = initialise_kernels(samples, config.count, StructureKernelConfig(base_kernel))  # type: ignore[arg-type]
    kernels = initialise_part_weights(samples, kernels, rng)
    return add_kernel_svms(rescorer, samples, kernels, KernelSVMConfig(), rng)
