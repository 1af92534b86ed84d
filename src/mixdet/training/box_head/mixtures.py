"""The papers' mixture on boxes: clustering by exemplar responses (MCI), and a latent SVM (MCL)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from mixdet.box_head.descriptors import CELL_COUNT, DESCRIPTOR_LENGTH
from mixdet.data.records import collect_positives
from mixdet.errors import InputError
from mixdet.features.channels import FEATURE_SCALE
from mixdet.modeling.mixture import Mixture
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import ColumnTable, find_group_maxima
from mixdet.training.box_head.box_regression import fit_box_weights
from mixdet.training.box_head.examples import ZERO_POINT, BoxExamples
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.clustering.measures import compute_affinities
from mixdet.training.clustering.responses import SVM_MARGIN, fit_sigmoid
from mixdet.training.clustering.spectral import (
    cluster_by_aspect_ratio,
    cluster_spectrally,
    compute_laplacian_spectrum,
)
from mixdet.training.svm.coordinate_descent import compute_dot_products
from mixdet.training.svm.solver import SVMExamples, SVMSolution, solve_svm
from mixdet.utils import seeding

_MAX_NEGATIVE_IOU = 0.4
_MAX_OBJECT_COUNT = 1500
_CLUSTERED_OBJECT_COUNT, _EXEMPLAR_COUNT, _EXEMPLAR_NEGATIVE_COUNT = 300, 32, 300
_KMEANS_RESTARTS = 4
_NEW_NEGATIVE_COUNT = 600
_RELABEL_ROUND_COUNT, _MAX_MINING_ROUND_COUNT = 2, 12
_MAX_UNMINED_FRACTION = 0.05
_TOLERANCE = 0.03
_MIN_SCORE = -1.2
_NOVEL_QUANTILE, _NOVEL_FRACTION = 0.02, 0.7
"""A box is novel if its similarity is under that quantile, and that fraction of the median."""
_COST, _POSITIVE_WEIGHT, _OBJECT_COUNT_RANGE = 0.12, 3, (20, 1000)
"""C of equation 1 is `_COST` over the square root of the object count, within that range."""


@dataclass(frozen=True, eq=False)
class _Candidates(ColumnTable):
    """n boxes that may be the positives of one class."""

    descriptors: np.ndarray
    boxes: np.ndarray
    object_ids: np.ndarray
    """(n,) the object's index among the class's positives, over all views."""
    is_proposed: np.ndarray


class _Negatives:
    """The boxes of `examples` that match no object of a class. They are indexed over all views."""

    def __init__(self, examples: Sequence[BoxExamples], label: str) -> None:
        self._descriptors = [item.descriptors for item in examples]
        self.mask = np.concatenate([_is_negative(item, label) for item in examples])
        if not self.mask.any():  # Every proposal is an object, but the solver needs a negative.
            self._descriptors.append(np.full((1, DESCRIPTOR_LENGTH), ZERO_POINT, np.uint8))
            self.mask = np.append(self.mask, True)
        self._offsets = np.cumsum([0, *map(len, self._descriptors)])

    def get_descriptors(self, indices: np.ndarray) -> np.ndarray:
        views = np.searchsorted(self._offsets, indices, side="right") - 1
        pairs = zip(views, indices - self._offsets[views], strict=True)
        rows = [self._descriptors[view][row] for view, row in pairs]
        return np.array(rows, np.uint8).reshape(len(indices), DESCRIPTOR_LENGTH)

    def create_examples(
        self, indices: np.ndarray, components: np.ndarray, cost: float
    ) -> SVMExamples:
        """The components of one box share its slack, whose id is the box's index."""
        return SVMExamples.from_features(
            self.get_descriptors(indices), components, -1, cost, indices
        )

    def compute_scores(self, solution: SVMSolution) -> np.ndarray:
        """Return the (boxes, components) scores, which are -inf for a box that is no negative."""
        scores = np.vstack([_score_boxes(rows, solution) for rows in self._descriptors])
        return np.where(self.mask[:, None], scores, -np.inf)


def train_mixture(plan: BoxHeadPlan, examples: Sequence[BoxExamples], label: str) -> Mixture:
    """Return the mixture of `label` that minimises equation 1 on `examples`."""
    config, rng = plan.config, seeding.create_rng(plan.config.seed, "mixture", label)
    all_candidates, negatives = (
        _find_candidates(examples, label, config.positive_iou_threshold),
        _Negatives(examples, label),
    )
    object_ids = rng.permutation(np.unique(all_candidates.object_ids))[:_MAX_OBJECT_COUNT]
    candidates = all_candidates[np.isin(all_candidates.object_ids, object_ids)]
    rows = rng.permutation(np.flatnonzero(~candidates.is_proposed))[:_CLUSTERED_OBJECT_COUNT]
    sampled = rng.permutation(np.flatnonzero(negatives.mask))[:_NEW_NEGATIVE_COUNT]
    if not len(rows):
        raise InputError(f"class {label!r} has no box in the train split that is large enough")
    train = [record for record in plan.records if record.split == "train"]
    count = config.get_component_count(len(collect_positives(train, label)))
    background = negatives.get_descriptors(sampled[:_EXEMPLAR_NEGATIVE_COUNT])
    components = _cluster_objects(candidates[rows], background, count, config.measure, rng)
    count = components.max() + 1
    solution = SVMSolution.create_empty(np.full(count, DESCRIPTOR_LENGTH))
    cost = _COST / np.sqrt(np.clip(len(object_ids), *_OBJECT_COUNT_RANGE))
    sampled = np.resize(sampled, max(len(sampled), count))
    cache = negatives.create_examples(sampled, np.arange(len(sampled)) % count, cost)
    for round_index in range(1 + _RELABEL_ROUND_COUNT + _MAX_MINING_ROUND_COUNT):
        if round_index <= _RELABEL_ROUND_COUNT:
            if round_index:
                rows, components = _select_positives(candidates, solution)
            positives = SVMExamples.from_features(
                candidates.descriptors[rows],
                components,
                1,
                _POSITIVE_WEIGHT * cost,
                -1 - np.arange(len(rows)),
            )
        training_set = SVMExamples.concatenate_rows([positives, cache])
        solution = solve_svm(training_set, solution, _TOLERANCE)
        positives, cache = training_set[: len(positives)], training_set[len(positives) :]
        cache, unmined_loss = _mine_negatives(negatives, cache, solution, cost)
        objective = solution.compute_objective(training_set)
        converged = solution.converged and unmined_loss <= _MAX_UNMINED_FRACTION * objective
        if converged and round_index >= _RELABEL_ROUND_COUNT:
            break
    filters = solution.weights.reshape(count, CELL_COUNT, CELL_COUNT, -1)
    biases = solution.biases + solution.weights.sum(axis=1) * (ZERO_POINT / FEATURE_SCALE)
    truth = all_candidates[~all_candidates.is_proposed]
    training = {
        "settings": {
            "c": float(cost),
            "overlap": config.positive_iou_threshold,
            "negatives": "all",
        },
        "converged": bool(converged),
        "objective": objective,
        "members": _score_boxes(truth.descriptors, solution).argmax(axis=1).tolist(),
        "flip": label not in plan.oriented_classes,
        "min_tokens": plan.get_min_tokens(label),
    }
    return Mixture(
        label,
        tuple(filters),
        biases,
        False,
        _MIN_SCORE,
        0.5,
        training,
        box_weights=fit_box_weights(examples, label, rng),
        prototype=_fit_prototype(examples, label),
    )


def _fit_prototype(examples: Sequence[BoxExamples], label: str) -> np.ndarray:
    """Return the `Mixture.prototype` of `label`. A template only knows its dataset's negatives,
    and may accept any unseen object, which this tells from the class."""
    embeddings = np.vstack(
        [item.embeddings[item.proposal_count :][item.true_labels == label] for item in examples],
        dtype=np.float32,
    )
    mean = embeddings.mean(axis=0)
    direction = mean / np.linalg.norm(mean)
    lowest, median = np.quantile(embeddings @ direction, [_NOVEL_QUANTILE, 0.5])
    return np.append(direction, -min(lowest, _NOVEL_FRACTION * median)).astype(np.float32)


def _find_candidates(examples: Sequence[BoxExamples], label: str, min_iou: float) -> _Candidates:
    """Return each true box of `label`, and the proposals with an IoU of `min_iou` with one."""
    candidates, first_id = [], 0
    for item in [item for item in examples if label in item.view.labels] or examples[:1]:
        objects, proposal_count = item.view.get_positives(label), item.proposal_count
        rows, ids = np.nonzero(
            geometry.compute_iou(item.boxes[:proposal_count], objects) >= min_iou
        )
        true_rows = proposal_count + np.flatnonzero(item.true_labels == label)
        rows, ids = np.append(rows, true_rows), np.append(ids, np.arange(len(objects)))
        candidates.append(
            _Candidates(
                item.descriptors[rows], item.boxes[rows], first_id + ids, rows < proposal_count
            )
        )
        first_id += len(objects)
    return _Candidates.concatenate_rows(candidates)


def _is_negative(examples: BoxExamples, label: str) -> np.ndarray:
    """Return the mask of the boxes on background, on another class, or loosely on `label`."""
    view, boxes = examples.view, examples.boxes
    if label not in view.labels and not len(view.ignore_regions):
        return np.ones(len(boxes), bool)
    ignored = np.vstack(
        [view.ignore_regions, view.boxes[view.difficult & view.get_class_mask(label)]]
    )
    covered = geometry.compute_intersections(boxes, ignored).max(axis=1, initial=0)
    ious = geometry.compute_iou(boxes, view.get_boxes(label)).max(axis=1, initial=0)
    return (ious < _MAX_NEGATIVE_IOU) & (
        covered < _MAX_NEGATIVE_IOU * geometry.compute_areas(boxes)
    )


def _cluster_objects(
    objects: _Candidates, negatives: np.ndarray, count: int, measure: str, rng: np.random.Generator
) -> np.ndarray:
    """Return the component of each of `objects`, whose first few are the exemplars."""
    if count == 1 or measure == "ar":
        return cluster_by_aspect_ratio(objects.boxes, count)
    responses = _compute_responses(objects.descriptors, negatives)
    _, eigenvectors = compute_laplacian_spectrum(compute_affinities(responses, measure))
    return cluster_spectrally(eigenvectors, count, rng, _KMEANS_RESTARTS)


def _compute_responses(objects: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return E of equation 4, (exemplars, objects), for LDA exemplars against `negatives`."""
    mean = negatives.mean(axis=0, dtype=np.float32)
    x, background = (objects - mean) / FEATURE_SCALE, (negatives - mean) / FEATURE_SCALE
    gram = background @ background.T
    gram += (np.trace(gram) / len(gram) + 1e-6) * np.eye(len(gram), dtype=np.float32)
    exemplars = x[:_EXEMPLAR_COUNT]
    # The inverse of the regularised covariance, by the Woodbury identity.
    weights = exemplars - np.linalg.solve(gram, background @ exemplars.T).T @ background
    # An exemplar scores itself 1, and the mean negative at the SVM's margin.
    weights *= 2 / ((weights * exemplars).sum(axis=1, keepdims=True) + 1e-6)
    scores, negative_scores = weights @ x.T + SVM_MARGIN, weights @ background.T + SVM_MARGIN
    sigmoids = np.array(
        [
            fit_sigmoid(row, n[n > SVM_MARGIN], 1)
            for row, n in zip(scores, negative_scores, strict=True)
        ]
    )
    return expit(sigmoids[:, :1] * (scores - sigmoids[:, 1:]))


def _score_boxes(descriptors: np.ndarray, solution: SVMSolution) -> np.ndarray:
    """Return the (boxes, components) scores of uint8 `descriptors`."""
    components = np.arange(len(solution.biases))[:, None].repeat(len(descriptors), axis=1)
    products = [compute_dot_products(solution.weights, descriptors, row) for row in components]
    return np.transpose(products) + solution.biases


def _select_positives(
    candidates: _Candidates, solution: SVMSolution
) -> tuple[np.ndarray, np.ndarray]:
    """Return the latent rows and components: of each object's true box and its best proposal."""
    scores = _score_boxes(candidates.descriptors, solution)
    best = find_group_maxima(2 * candidates.object_ids + candidates.is_proposed, scores.max(axis=1))
    # The solver needs a positive of each component.
    components = np.arange(scores.shape[1])
    pairs = np.array([[*best, *scores.argmax(axis=0)], [*scores[best].argmax(axis=1), *components]])
    rows, components = np.unique(pairs, axis=1)
    return rows, components


def _mine_negatives(
    negatives: _Negatives, cache: SVMExamples, solution: SVMSolution, cost: float
) -> tuple[SVMExamples, float]:
    """Return the support vectors of `cache` plus the hardest other negatives, and the loss that
    `cache` did not account for."""
    scores, cached = negatives.compute_scores(solution), (cache.slack_group_ids, cache.components)
    cached_scores = scores[cached]
    unmined_loss = cost * (scores.max(axis=1) + 1).clip(0).sum() - cache.compute_loss(cached_scores)
    is_kept = (cache.duals > 0) | (cached_scores > SVM_MARGIN - _TOLERANCE)
    is_kept[find_group_maxima(cache.components, cached_scores)] = True
    scores[cached] = -np.inf
    components, scores = scores.argmax(axis=1), scores.max(axis=1)
    hardest = np.argsort(-scores, kind="stable")[: max(_NEW_NEGATIVE_COUNT, is_kept.sum())]
    hardest = hardest[scores[hardest] > SVM_MARGIN]
    added = negatives.create_examples(hardest, components[hardest], cost)
    return SVMExamples.concatenate_rows([cache[is_kept], added]), float(unmined_loss)
