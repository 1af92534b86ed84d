"""Hard-negative mining: finding the background windows that score inside the margin."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from mixdet.data.records import ImageRecord
from mixdet.features.pyramid import Pyramid
from mixdet.features.sources import PyramidSource
from mixdet.modeling.filter_bank import ScoredWindows
from mixdet.modeling.templates import TemplateBank
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.negatives import is_background
from mixdet.training.svm.solver import SVMExamples, sum_group_hinges

_NEGATIVES_PER_IMAGE = 60
_INITIAL_TOP_K = 2000
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_CELL_BITS = 32


@dataclass(frozen=True)
class HardNegativeMiner:
    """Finds negatives. A negative's slack group id encodes its image index and its centre cell."""

    records: Sequence[ImageRecord]
    label: str
    pyramids: PyramidSource
    config: LatentSVMConfig
    feature_length: int
    exhaustive_records: Container[ImageRecord] = ()
    """The records to which `config.level_cells` does not apply."""

    def load_pyramid(self, index: int) -> Pyramid:
        """Return the pyramid levels of image `index` that are mined."""
        pyramid = self.pyramids(self.records[index], level_stride=self.config.mining_stride)
        if not self.config.level_cells or self.records[index] in self.exhaustive_records:
            return pyramid
        probabilities = np.minimum(self.config.level_cells / pyramid.shapes.prod(axis=1), 1 / 2)
        levels = np.arange(len(probabilities))
        # Multiples of the golden ratio spread the selected levels evenly over images and scales.
        draws = (index * _GOLDEN_RATIO + levels / 2) % 1
        return pyramid.select_levels((draws < probabilities) | (levels == len(levels) - 1))

    def sample_random_negatives(
        self, index: int, templates: TemplateBank, count: int, rng: np.random.Generator
    ) -> SVMExamples:
        """Return up to `count` random background windows of image `index` for each component."""
        pyramid = self.load_pyramid(index)
        filters = np.repeat(
            np.arange(0, len(templates.anchor_offsets), templates.flip_count), count
        )
        sizes = pyramid.shapes.prod(axis=1)
        levels = rng.choice(len(sizes), len(filters), p=sizes / sizes.sum())
        cells = pyramid.level_offsets[levels] + rng.integers(sizes[levels])
        windows = ScoredWindows(cells, filters, np.zeros(len(filters)))
        windows = self._select_background(index, pyramid, templates, windows)
        return self._create_examples(index, pyramid, templates, windows)

    def mine_hard_negatives(
        self,
        index: int,
        templates: TemplateBank,
        min_score: float,
        cache: SVMExamples,
        cache_scores: np.ndarray,
        *,
        exact_loss: bool,
    ) -> tuple[SVMExamples, float]:
        """Return the top uncached negatives of image `index` above `min_score`, and the extra loss.

        That is the loss of all the image's windows, minus that of its windows in `cache`. Without
        `exact_loss`, low-scoring windows are skipped and it is a lower bound.
        """
        pyramid, first_id = self.load_pyramid(index), index << _CELL_BITS
        rows = slice(
            *np.searchsorted(cache.slack_group_ids, [first_id, first_id + (1 << _CELL_BITS)])
        )
        cells, scores = cache.slack_group_ids[rows] - first_id, cache_scores[rows]
        max_count = max(_NEGATIVES_PER_IMAGE, 2 * self.config.new_negatives // len(self.records))
        candidates, top_k = templates.bank.find_windows(pyramid, min_score), _INITIAL_TOP_K
        while True:
            use_all = exact_loss or top_k >= len(candidates)
            cutoff = -np.inf if use_all else np.partition(candidates.scores, -top_k)[-top_k]
            windows = candidates[candidates.scores >= cutoff]
            windows = self._select_background(index, pyramid, templates, windows)
            if use_all or len(windows) >= max_count + len(cells):
                break
            top_k *= 4
        total_loss = sum_group_hinges(1 + windows.scores, windows.cells)
        extra_loss = total_loss - sum_group_hinges(1 + scores, cells)

        windows = windows[np.argsort(-windows.scores, kind="stable")[: max_count + len(cells)]]
        negatives = self._create_examples(index, pyramid, templates, windows)
        # A window and its flip share a slack group and a component, but not their features.
        same_group = negatives.slack_group_ids[:, None] == cache.slack_group_ids[rows]
        new, old = np.nonzero(
            same_group & (negatives.components[:, None] == cache.components[rows])
        )
        is_new = np.ones(len(negatives), bool)
        is_new[new[(negatives.features[new] == cache.features[rows][old]).all(axis=1)]] = False
        return negatives[np.flatnonzero(is_new)[:max_count]], self.config.c * extra_loss

    def _select_background(
        self, index: int, pyramid: Pyramid, templates: TemplateBank, windows: ScoredWindows
    ) -> ScoredWindows:
        boxes = templates.compute_boxes(pyramid, windows)
        return windows[is_background(boxes, self.records[index], self.label)]

    def _create_examples(
        self, index: int, pyramid: Pyramid, templates: TemplateBank, windows: ScoredWindows
    ) -> SVMExamples:
        features = templates.extract_features(pyramid, windows, self.feature_length)
        group_ids = (index << _CELL_BITS) + windows.cells
        return SVMExamples.from_features(
            features, templates.get_template_indices(windows), -1, self.config.c, group_ids
        )
