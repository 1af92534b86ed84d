"""The state of a latent SVM during training, and the optimisation steps that update it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.errors import InputError
from mixdet.modeling.templates import TemplateBank
from mixdet.ops.columns import rank_within_groups
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.mining import HardNegativeMiner
from mixdet.training.svm.solver import SVMExamples, SVMSolution, solve_svm

log = logging.getLogger(__name__)

# Windows this far outside the margin are mined too: they will violate the next model's margin.
_MARGIN_SLACK = 0.01
_COARSE_TOLERANCE = 0.01
_MIN_SCORE_SCALE = 0.01
# Relative to the largest norm, which equation 1 gives to every component that it uses.
_COLLAPSED_NORM = 1 / 3
# The distance in feature space between the weighted means of the positives and of the negatives.
_MIN_SEPARATION = 0.02
_MAX_WEIGHT_MULTIPLIER = 16
# The fraction of a class's objects that may be dropped with its collapsed components.
_MAX_DROPPED_FRACTION = 1 / 4
_MAX_PASSES = 12
_NEGATIVES_PER_SOLVE = 4000
_MIN_CACHE_SIZE, _MAX_CACHE_SIZE = 6000, 40_000


class NoPositivesError(InputError):
    """No window of any filter reaches the minimum IoU with a ground-truth box."""


class LatentPositives(NamedTuple):
    """n windows, each of which reaches the minimum IoU with a ground-truth box."""

    object_indices: np.ndarray
    """(n,) the index of that box among the positives of the class."""
    components: np.ndarray
    scores: np.ndarray
    features: np.ndarray


class LatentSVM:
    """A mixture's parameters, with the cache of examples for which they are optimal."""

    def __init__(
        self, shapes: Sequence[tuple[int, int, int]], clusters: np.ndarray, miner: HardNegativeMiner
    ) -> None:
        self.shapes, self.miner, self.object_count = list(shapes), miner, len(clusters)
        self.positive_weight_multiplier = 1
        self.cluster_ids = np.arange(len(shapes))
        """The initial cluster of each remaining component."""
        self.cluster_sizes = [np.bincount(clusters[clusters >= 0]).tolist()]
        """The size of each cluster: initially, and after each call of `set_positives`."""
        self.solution = SVMSolution.create_empty(np.prod(shapes, axis=1))
        no_features = np.zeros((0, miner.feature_length), np.uint8)
        self.examples = SVMExamples.from_features(no_features, 0, 1, 0, np.zeros(0, np.int64))
        """Sorted by slack group id, which is -1 - i - n j for window j of object i of n."""
        self.scores, self.objective = np.zeros(0), np.inf
        self.scan_count = 0
        """The number of negative images scanned so far, in cyclic order."""
        self.unmined_fraction: float | None = None
        """The fraction that the last pass added to the objective; None until mining converges."""

    @property
    def config(self) -> LatentSVMConfig:
        return self.miner.config

    @property
    def converged(self) -> bool:
        return self.unmined_fraction is not None and self.solution.converged

    @property
    def score_scale(self) -> float:
        """The factor for tolerances: all scores of a difficult class are close to -1."""
        norm = self.solution.norms.max()
        return float(np.clip(norm, _MIN_SCORE_SCALE, 1)) if norm else 1.0

    @property
    def object_cost(self) -> float:
        """The weight of an object's hinge loss. With flips it counts twice, once for each side."""
        weight = self.config.positive_weight * (2 if self.config.mirrored else 1)
        return self.config.c * weight * self.positive_weight_multiplier

    def get_filters(self) -> tuple[np.ndarray, ...]:
        rows = zip(self.solution.weights, self.solution.lengths, self.shapes, strict=True)
        return tuple(weights[:length].reshape(shape) for weights, length, shape in rows)

    def create_templates(self) -> TemplateBank:
        channels, mirrored = self.miner.pyramids.settings.channels, bool(self.config.mirrored)
        return TemplateBank(self.get_filters(), self.solution.biases, channels, mirrored=mirrored)

    def get_top_positive_mask(self) -> np.ndarray:
        """Return, for each example, whether it is the highest-scoring window of an object."""
        return (self.examples.targets > 0) & (self.examples.slack_group_ids >= -self.object_count)

    def get_assignments(self) -> np.ndarray:
        """Return the component of each object's top window, or -1 for an object without one."""
        assignments, mask = np.full(self.object_count, -1), self.get_top_positive_mask()
        assignments[-1 - self.examples.slack_group_ids[mask]] = self.examples.components[mask]
        return assignments

    def set_positives(self, windows: LatentPositives) -> None:
        """Replace the positives with `windows`, and drop the components that have none."""
        if not len(objects := windows.object_indices):
            raise NoPositivesError(
                f"no window reaches an IoU of {self.config.overlap} with a box of "
                f"{self.miner.label!r}: the boxes are too small at this `scale`, or too thin"
            )
        window_ranks = rank_within_groups(objects, windows.scores)
        group_ids = -1 - objects - self.object_count * window_ranks
        # The windows of an object share its cost.
        costs = self.object_cost / np.bincount(objects)[objects]
        positives = SVMExamples.from_features(
            windows.features, windows.components, +1, costs, group_ids
        )
        cache = self.examples
        _, old_rows, new_rows = np.intersect1d(
            cache.slack_group_ids, positives.slack_group_ids, return_indices=True
        )
        positives.duals[new_rows] = np.minimum(cache.duals[old_rows], costs[new_rows])
        clusters = self.cluster_ids[windows.components[window_ranks == 0]]
        sizes = np.bincount(clusters, minlength=len(self.cluster_sizes[0]))
        self.cluster_sizes.append(sizes.tolist())
        self.examples = SVMExamples.concatenate_rows([positives, cache[cache.targets < 0]])
        self._keep_components(np.unique(windows.components))

    def extend_dataset(self, negative_records: Sequence[ImageRecord], object_count: int) -> None:
        """Re-index the cache for `object_count` objects, and mine `negative_records` next."""
        cache, miner = self.examples, self.miner
        window_ranks, objects = np.divmod(-1 - cache.slack_group_ids, self.object_count)
        ids = np.where(
            cache.targets > 0, -1 - objects - object_count * window_ranks, cache.slack_group_ids
        )
        # The total cost of the objects is constant, which preserves the scale of the scores.
        ratio = self.object_count / object_count
        costs, duals = ratio * cache.costs, ratio * cache.duals
        self.examples = replace(cache, slack_group_ids=ids, costs=costs, duals=duals)
        config = replace(self.config, c=ratio * self.config.c)
        self.miner = replace(miner, records=[*miner.records, *negative_records], config=config)
        self.object_count, self.scan_count = object_count, len(miner.records)
        self.unmined_fraction = None

    def repair_collapsed_components(self) -> None:
        """Drop each collapsed component or, if it has many objects, increase the positive weight.

        Its weights tend to 0, so every window scores about -1 and mining cannot converge. Before
        the last round it is useful, because it absorbs outliers that would blur other filters.
        """
        while len(collapsed := self._find_collapsed_components()):
            assignments = self.get_assignments()
            if (
                np.isin(assignments[assignments >= 0], collapsed).mean() <= _MAX_DROPPED_FRACTION
                or self.positive_weight_multiplier == _MAX_WEIGHT_MULTIPLIER
            ):
                log.info("dropping collapsed clusters %s", self.cluster_ids[collapsed].tolist())
                self._keep_components(np.setdiff1d(np.arange(len(self.shapes)), collapsed))
                self.fit_cache()
                return
            self._double_positive_weight()

    def increase_positive_weight(self) -> None:
        """Double the weight of the positives while all components are close to collapse.

        If the mean of a varied class lies among its hardest negatives, w = 0 minimises equation 1.
        Heavier positives are balanced by more negatives, and therefore by easier ones.
        """
        while self.positive_weight_multiplier < _MAX_WEIGHT_MULTIPLIER:
            dual_sum = self.examples.duals[self.examples.targets > 0].sum()
            if self.solution.norms.max() >= _MIN_SEPARATION * dual_sum:
                return
            self._double_positive_weight()

    def fit_cache(
        self, negatives: Sequence[SVMExamples] = (), tolerance: float = _COARSE_TOLERANCE
    ) -> None:
        """Add `negatives`, solve equation 1 on the cache, and evict the easiest negatives."""
        examples = SVMExamples.concatenate_rows([self.examples, *negatives])
        tolerance = max(tolerance, self.config.tolerance) * self.score_scale
        self.solution = solve_svm(examples, self.solution, tolerance)
        scores, is_positive = self.solution.score_examples(examples), examples.targets > 0
        is_required = is_positive | (examples.duals > 0)
        support_count = is_required.sum() - is_positive.sum()
        capacity = max(np.clip(3 * support_count, _MIN_CACHE_SIZE, _MAX_CACHE_SIZE), support_count)
        order = np.argsort(np.where(is_required, -np.inf, -scores), kind="stable")
        kept = order[: is_positive.sum() + capacity]
        kept = kept[np.argsort(examples.slack_group_ids[kept], kind="stable")]
        self.examples, self.scores = examples[kept], scores[kept]
        self.objective = self.solution.compute_objective(self.examples)
        log.debug("objective %.5f, %d negative support vectors", self.objective, support_count)

    def mine_images(self, image_count: int) -> None:
        """Run hard-negative mining on the next `image_count` images, solving after each batch."""
        stop = self.scan_count + image_count
        while self.scan_count < stop:
            self.fit_cache(self._collect_negatives(stop - self.scan_count, np.inf)[0])
            self.increase_positive_weight()

    def mine_to_convergence(self) -> None:
        """Mine until a pass with fixed weights adds at most `config.unmined` to the objective."""
        image_count = len(self.miner.records)
        pass_size = min(image_count, self.config.checked_images or image_count)
        stop = self.scan_count + _MAX_PASSES * image_count
        while self.scan_count < stop:
            self.repair_collapsed_components()
            self.increase_positive_weight()
            start, objective = self.scan_count, self.objective * (pass_size / image_count)
            max_loss = self.config.unmined * objective
            negatives, loss = self._collect_negatives(pass_size, max_loss, _MAX_CACHE_SIZE)
            self.fit_cache(negatives, self.config.tolerance)
            if self.scan_count - start == pass_size and loss <= max_loss:
                self.unmined_fraction = loss / objective
                return

    def _find_collapsed_components(self) -> np.ndarray:
        """Return the components that have a small norm, and no positive with a score above 0."""
        norms, examples = self.solution.norms, self.examples
        weak = np.flatnonzero(norms < _COLLAPSED_NORM * norms.max())
        return np.setdiff1d(weak, examples.components[(examples.targets > 0) & (self.scores > 0)])

    def _double_positive_weight(self) -> None:
        self.positive_weight_multiplier *= 2
        log.info("positive weight multiplier: %d", self.positive_weight_multiplier)
        costs, is_positive = self.examples.costs, self.examples.targets > 0
        self.examples = replace(self.examples, costs=np.where(is_positive, 2 * costs, costs))
        self.fit_cache()

    def _keep_components(self, components: np.ndarray) -> None:
        """Drop every component that is not in the sorted `components`, with its examples."""
        if len(components) == len(self.shapes):
            return
        examples = self.examples[np.isin(self.examples.components, components)]
        indices = np.searchsorted(components, examples.components)
        self.examples = replace(examples, components=indices)
        self.shapes = [self.shapes[component] for component in components]
        self.cluster_ids = self.cluster_ids[components]
        self.solution = self.solution.select_components(components)

    def _collect_negatives(
        self, image_count: int, max_loss: float, max_count: int = _NEGATIVES_PER_SOLVE
    ) -> tuple[list[SVMExamples], float]:
        """Return new negatives and their extra loss, from `image_count` images or up to a limit."""
        templates, min_score = self.create_templates(), -1 - _MARGIN_SLACK * self.score_scale
        batches: list[SVMExamples] = []
        count, loss, exact_loss = 0, 0.0, max_loss < np.inf
        for _ in range(min(image_count, len(self.miner.records))):
            index = self.scan_count % len(self.miner.records)
            negatives, extra_loss = self.miner.mine_hard_negatives(
                index, templates, min_score, self.examples, self.scores, exact_loss=exact_loss
            )
            self.scan_count += 1
            batches.append(negatives)
            count, loss = count + len(negatives), loss + extra_loss
            if count > max_count or (loss > max_loss and count >= self.config.new_negatives):
                break
        log.debug("%d new negatives in %d images add a loss of %.5f", count, len(batches), loss)
        return batches, loss
