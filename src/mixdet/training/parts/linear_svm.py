"""Training the multi-scale part models of a mixture's components with a linear latent SVM."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse.csgraph import connected_components

from mixdet.data.records import ImageRecord
from mixdet.features.channels import FEATURE_SCALE, ChannelLayout
from mixdet.features.hog import HOG, HOG_CHANNELS, PADDING_CHANNEL
from mixdet.features.patches import Patch
from mixdet.features.sources import read_record_image
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.part_models import ComponentGroups, PartFilters, PartModel, PartRescorer
from mixdet.modeling.part_placement import (
    PART_SIDE,
    extract_object_vector,
    flip_deltas,
    get_deformation_costs,
    get_root_offset,
    split_object_vectors,
)
from mixdet.modeling.proposals import SHORTLIST_SIZE, Proposals
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import find_group_maxima
from mixdet.training.negatives import select_negative_records
from mixdet.training.parts.samples import (
    BACKGROUND,
    MAX_NEGATIVES,
    PlacedSamples,
    ProposalSamples,
    extract_patches,
    select_samples,
)
from mixdet.training.svm.solver import SVMExamples, SVMSolution, solve_svm

log = logging.getLogger(__name__)

_EXTRA_PROPOSALS = 16
_MAX_ASPECT_MISMATCH = 1.3
_COVERED_ENERGY_FACTOR = 0.1  # Non-zero, so that parts still spread out over a covered filter.
_BOX_RIDGE_ALPHA = 100.0


@dataclass(frozen=True)
class PartConfig:
    count: int = 6
    """Parts per component."""
    multiscale: bool = True
    likeness: float = 0.4
    """The filter correlation above which components share one part model."""
    relative_c: float = 0.6
    """The C of the part models divided by the C of the mixture."""
    stiffness: float = 0.012
    """The prior deformation cost of a one-cell displacement, relative to the part filter's norm."""
    rounds: int = 3
    """Rounds of part placement and solving, after one with the parts at their anchors."""
    gain: float = 0.25
    """The weight of the part score relative to the mixture's score."""


def train_part_models(
    records: Sequence[ImageRecord],
    proposals: Sequence[Proposals],
    mixture: Mixture,
    channels: ChannelLayout,
    config: PartConfig,
    rng: np.random.Generator,
    read_image: Callable[[ImageRecord], np.ndarray] = read_record_image,
) -> tuple[PartRescorer, dict[int, PlacedSamples]]:
    """Return the linear rescorer trained on each record's `proposals`, and its placed samples."""
    label, svm_config = mixture.label, mixture.training["settings"]
    max_objects = max(len(record.get_positives(label)) for record in records)
    max_proposals = _EXTRA_PROPOSALS + SHORTLIST_SIZE * max_objects
    negatives = {
        record.name
        for record in select_negative_records(records, label, svm_config["negatives"], rng)
    }
    groups = group_components(mixture, config.likeness)
    shortlists = [
        image_proposals.select_shortlist().map_to_representatives(groups)
        for image_proposals in proposals
    ]
    samples = select_samples(records, shortlists, label, negatives, max_proposals)
    is_negative = samples.object_ids == BACKGROUND
    is_capped = is_negative.sum() == MAX_NEGATIVES
    min_score = samples.proposals.scores[is_negative].min() if is_capped else mixture.min_score

    # A component needs both a positive and a negative sample.
    components = samples.proposals.components
    with_positives = components[samples.ious >= svm_config["overlap"]]
    samples = samples[np.isin(components, np.intersect1d(with_positives, components[is_negative]))]
    cost = config.relative_c * svm_config["c"]
    models: dict[int, PartModel] = {}
    placed: dict[int, PlacedSamples] = {}
    background_score, converged = 0.0, True
    if len(samples):
        shapes = [weights.shape for weights in mixture.filters]
        patches = extract_patches(
            records, samples, shapes, read_image, multiscale=config.multiscale
        )
        trainer = _PartTrainer(samples, patches, mixture, channels, config, cost)
        # Solving comes last: the weights are valid only for the placements they were fitted to.
        for round_index in range(1 + config.rounds):
            trainer.place_parts()
            trainer.solve_svm()
            log.info("round %d of %d", round_index + 1, config.rounds + 1)
        (models, placed), converged = trainer.export_models(), trainer.solution.converged
        background_score = float(trainer.scores[trainer.negatives].mean())
    rescorer = PartRescorer(
        component_groups=groups,
        part_models=models,
        svms={},
        multiscale=config.multiscale,
        min_proposal_score=float(min_score),
        max_proposals=max_proposals,
        gain=config.gain,
        background_score=background_score,
        threshold=mixture.threshold,
        training={"parts": asdict(config), "c": cost, "converged": converged},
    )
    return rescorer, placed


class _PartTrainer:
    """Trains all components in one SVM (equation 1), so that their scores are comparable."""

    def __init__(
        self,
        samples: ProposalSamples,
        patches: Sequence[Patch],
        mixture: Mixture,
        channels: ChannelLayout,
        config: PartConfig,
        cost: float,
    ) -> None:
        self.samples, self.patches, self.config, self.cost = samples, patches, config, cost
        self.components, first_rows, self.model_indices = np.unique(
            samples.proposals.components, return_index=True, return_inverse=True
        )
        self.anchors = [
            choose_anchors(mixture.filters[c], channels, config.count) for c in self.components
        ]
        lengths = get_root_offset(config.count) + np.array(
            [patches[i].root.size for i in first_rows]
        )
        self.solution = SVMSolution.create_empty(lengths)
        self.candidates = np.flatnonzero(samples.ious >= mixture.training["settings"]["overlap"])
        self.negatives = np.flatnonzero(samples.object_ids == BACKGROUND)
        self.features = np.zeros((len(patches), lengths.max()), np.uint8)
        self.scores = samples.proposals.scores
        self.parts: list[PartFilters] = []

    def place_parts(self) -> None:
        """Recompute every object vector. The initial solution leaves the parts at their anchors."""
        self.parts = [self._build_parts(i) for i in range(len(self.components))]
        for row, patch, i in zip(self.features, self.patches, self.model_indices, strict=True):
            row[: self.solution.lengths[i]] = extract_object_vector(patch, self.parts[i])

    def solve_svm(self) -> None:
        """Solve, with the best window of each pair of object and component as a positive."""
        pairs = self.samples.object_ids * len(self.components) + self.model_indices
        best = self.candidates[
            find_group_maxima(pairs[self.candidates], self.scores[self.candidates])
        ]
        rows = np.concatenate([best, self.negatives])
        targets = np.repeat([1.0, -1.0], [len(best), len(self.negatives)])
        # As in the mixture, a positive counts twice, for itself and its horizontal flip.
        costs = self.cost * np.where(targets > 0, 2, 1)
        examples = SVMExamples(
            self.features[rows], self.model_indices[rows], targets, costs, rows, np.zeros(len(rows))
        )
        self.solution = solve_svm(examples, self.solution, tolerance=0.01)
        self.scores = self.solution.score_features(self.features, self.model_indices)

    def export_models(self) -> tuple[dict[int, PartModel], dict[int, PlacedSamples]]:
        """Return each component's part model, with box regression, and its placed samples."""
        samples, models, placed = self.samples, {}, {}
        for i, component in enumerate(self.components.tolist()):
            weights, bias = self._get_weights(i), float(self.solution.biases[i])
            features = self.features[:, : len(weights)]
            rows = np.flatnonzero((self.model_indices == i) & (samples.object_ids != BACKGROUND))
            roots, matched = (
                split_object_vectors(features[rows], self.config.count).root,
                samples[rows],
            )
            box_weights = fit_box_weights(roots, matched.proposals, matched.box_offsets)
            models[component] = PartModel(self.parts[i], weights, bias, box_weights)
            rows = np.concatenate([self.candidates, self.negatives])
            rows = rows[self.model_indices[rows] == i]
            placed[component] = PlacedSamples(features, samples.object_ids, self.scores)[rows]
        return models, placed

    def _get_weights(self, index: int) -> np.ndarray:
        return self.solution.weights[index, : self.solution.lengths[index]]

    def _build_parts(self, index: int) -> PartFilters:
        weights, count = self._get_weights(index), self.config.count
        filters, costs = (
            split_object_vectors(weights, count).parts,
            get_deformation_costs(weights, count),
        )
        # Deformation costs cannot be learnt from few objects, so the learnt ones add to a prior.
        norm = np.sqrt(np.square(filters).sum() / count)
        costs[:, 0] = np.maximum(costs[:, 0], 0) + self.config.stiffness * (norm or 1)
        return PartFilters(filters, self.anchors[index], costs)


def choose_anchors(root_filter: np.ndarray, channels: ChannelLayout, count: int) -> np.ndarray:
    """Return (count, 2) rows and columns in fine cells, greedily covering positive weights."""
    positive = np.maximum(root_filter[..., channels.appearance_mask], 0)
    energy = cv2.resize(np.square(positive).sum(axis=2), None, fx=2, fy=2)
    padding = np.maximum(PART_SIDE - np.array(energy.shape), 0) // 2  # If thinner than a part.
    energy = np.pad(energy, padding[:, None])
    anchors = []
    for _ in range(count):
        covered = sliding_window_view(energy, (PART_SIDE, PART_SIDE)).sum(axis=(2, 3))
        row, column = np.unravel_index(covered.argmax(), covered.shape)
        energy[row : row + PART_SIDE, column : column + PART_SIDE] *= _COVERED_ENERGY_FACTOR
        anchors.append([row, column])
    return np.array(anchors) - padding


def fit_box_weights(roots: np.ndarray, proposals: Proposals, offsets: np.ndarray) -> np.ndarray:
    """Return (features + 1, 4) ridge weights from (n, features) `roots` to pixel `offsets`."""
    from sklearn.linear_model import Ridge  # Slow to import, and only parts need it.

    targets = flip_deltas(
        offsets / np.tile(geometry.compute_sizes(proposals.windows), 2), proposals
    )
    ridge = Ridge(_BOX_RIDGE_ALPHA).fit(roots / np.float32(FEATURE_SCALE), targets)
    return np.vstack([ridge.coef_.T, ridge.intercept_]).astype(np.float32)


def group_components(mixture: Mixture, min_correlation: float) -> ComponentGroups:
    """Return the groups linked by filter correlation, each represented by its medoid."""
    filters = [weights[..., :HOG_CHANNELS] for weights in mixture.filters]
    flips = [filters, [HOG.flip_features(weights) for weights in filters]][: mixture.flip_count]
    by_flip = np.array([[[_correlate_filters(a, b) for b in f] for a in filters] for f in flips])
    correlations = by_flip.max(axis=0)
    _, group_ids = connected_components(correlations > min_correlation, directed=False)
    same_group = group_ids[:, None] == group_ids
    medoids = np.where(same_group, (correlations * same_group).sum(axis=1), -np.inf).argmax(axis=1)
    components = np.arange(len(filters))
    is_flipped = by_flip[:, medoids, components].argmax(axis=0) == 1
    return ComponentGroups(medoids, is_flipped & (medoids != components))


def _correlate_filters(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two filters' HOG weights, or 0 if their aspect ratios differ."""
    rows, columns = first.shape[:2]
    aspect_mismatch = rows * second.shape[1] / (columns * second.shape[0])
    if not 1 / _MAX_ASPECT_MISMATCH < aspect_mismatch < _MAX_ASPECT_MISMATCH:
        return 0.0
    pair = first[..., :PADDING_CHANNEL], cv2.resize(second[..., :PADDING_CHANNEL], (columns, rows))
    # A channel's mean encodes the amount of texture, not its layout.
    a, b = (weights - weights.mean(axis=(0, 1)) for weights in pair)
    return float(np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1))
