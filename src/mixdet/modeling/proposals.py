"""Proposals: the windows that the mixtures' filters select, after NMS and voting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixdet.features.channels import ChannelLayout
from mixdet.features.pyramid import Pyramid
from mixdet.modeling.cascade import create_filter_bank
from mixdet.modeling.filter_bank import ScoredWindows
from mixdet.modeling.mixture import PROPOSAL_NMS_IOU, Mixture, Thresholds
from mixdet.modeling.part_models import ComponentGroups
from mixdet.modeling.windows import compute_anchor_offsets, compute_unclipped_boxes
from mixdet.ops import boxes as geometry
from mixdet.ops.columns import ColumnTable, rank_within_groups
from mixdet.ops.nms import DPM_NMS_IOA, apply_nms, find_suppressors, vote_boxes

SHORTLIST_SIZE = 4
"""The number of proposals per NMS cluster that the part rescorer sees."""


@dataclass(frozen=True, eq=False)
class Proposals(ColumnTable):
    """n windows of one class."""

    windows: np.ndarray
    """(n, 4) boxes, which may extend outside the image."""
    components: np.ndarray
    mirrored: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    """(n, 4) the predicted object boxes, clipped to the image."""

    @classmethod
    def from_windows(
        cls, pyramid: Pyramid, windows: ScoredWindows, anchor_offsets: np.ndarray, flip_count: int
    ) -> Proposals:
        """Return `windows` of one class as proposals. Filters are indexed as in `TemplateBank`."""
        unclipped = compute_unclipped_boxes(pyramid, windows.cells, anchor_offsets[windows.filters])
        boxes = geometry.clip_boxes(unclipped, pyramid.width, pyramid.height)
        components, flips = np.divmod(windows.filters, flip_count)
        return cls(unclipped, components, flips == 1, windows.scores.astype(np.float64), boxes)

    def map_to_representatives(self, groups: ComponentGroups) -> Proposals:
        """Return the proposals with each component replaced by its representative in `groups`."""
        mirrored = self.mirrored ^ groups.flipped[self.components]
        return replace(self, components=groups.representatives[self.components], mirrored=mirrored)

    def select_shortlist(self, ioa: float = DPM_NMS_IOA) -> Proposals:
        """Return the best few of each NMS cluster at `ioa`, so one object cannot fill the list."""
        clusters = find_suppressors(self.boxes, self.scores, ioa)
        return self[rank_within_groups(clusters, self.scores) < SHORTLIST_SIZE]


def generate_proposals(
    mixture: Mixture,
    pyramid: Pyramid,
    windows: ScoredWindows,
    anchor_offsets: np.ndarray,
    iou_threshold: float | None = PROPOSAL_NMS_IOU,
) -> Proposals:
    """Return `windows` after NMS at `iou_threshold` and any voting, by decreasing score.

    Voting needs all windows above `mixture.min_score`. With `None`, `windows` stay as they are.
    """
    voters = Proposals.from_windows(pyramid, windows, anchor_offsets, mixture.flip_count)
    if iou_threshold is None:
        return voters
    kept = apply_nms(voters.boxes, voters.scores, metric="iou", threshold=iou_threshold)
    proposals = voters[kept]
    if not mixture.voting:
        return proposals
    votes, boxes = vote_boxes(
        voters.boxes, voters.scores - mixture.min_score, windows.filters, kept
    )
    # Divided by the root of the filter count, votes vary about as much as one filter's scores.
    scores = mixture.min_score + votes / np.sqrt(mixture.flip_count * len(mixture.filters))
    shifted = proposals.windows + boxes - proposals.boxes
    voted = replace(proposals, windows=shifted, scores=scores, boxes=boxes)
    return voted[np.argsort(-scores, kind="stable")]


_BASE_WINDOW_LIMIT, _CELLS_PER_WINDOW = 3000, 32
_NO_PROPOSALS = Proposals(
    np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool), np.zeros(0), np.zeros((0, 4))
)


class MixtureBank:
    """Scans the filters of several mixtures in one pass."""

    def __init__(
        self, mixtures: Sequence[Mixture], channels: ChannelLayout, *, limit_windows: bool = True
    ) -> None:
        """With `limit_windows`, a class that fires all over an image keeps only its top windows."""
        self.mixtures, self.limit_windows = mixtures, limit_windows
        rows = [
            (weights, bias, class_index)
            for class_index, mixture in enumerate(mixtures)
            for weights, bias in zip(
                channels.interleave_flips(mixture.filters, mixture.flip_count),
                mixture.biases.repeat(mixture.flip_count),
                strict=True,
            )
        ]
        filters, biases, class_indices = zip(*rows, strict=True)
        self.bank = create_filter_bank(filters, np.array(biases), channels)
        self._class_indices = np.array(class_indices)
        self._anchor_offsets = compute_anchor_offsets(self.bank.shapes)

    def propose_boxes(
        self, pyramid: Pyramid, thresholds: Sequence[Thresholds] | None = None
    ) -> list[Proposals]:
        """Return each class's proposals at its `thresholds`; by default, all above `min_score`.

        A class has none if none of its filters fits in the image.
        """
        default = Thresholds(0, PROPOSAL_NMS_IOU, -np.inf, -np.inf)
        thresholds = thresholds or [
            replace(default, filter_score=m.min_score) for m in self.mixtures
        ]
        fits = np.bincount(self._class_indices, (self.bank.shapes <= pyramid.shapes[0]).all(axis=1))
        min_scores = np.where(fits > 0, [limits.filter_score for limits in thresholds], np.inf)
        all_windows = self.bank.find_windows(pyramid, min_scores[self._class_indices])
        window_classes, by_class = self._class_indices[all_windows.filters], []
        max_count = _BASE_WINDOW_LIMIT + len(pyramid.cells) // _CELLS_PER_WINDOW
        window_counts = np.bincount(window_classes, minlength=len(self.mixtures)).tolist()
        for index, (mixture, limits) in enumerate(zip(self.mixtures, thresholds, strict=True)):
            if not window_counts[index]:
                by_class.append(_NO_PROPOSALS)
                continue
            windows = all_windows[np.flatnonzero(window_classes == index)]
            if self.limit_windows and len(windows) > max_count:
                windows = windows[np.argpartition(windows.scores, -max_count)[-max_count:]]
            first = np.searchsorted(self._class_indices, index)
            windows = replace(windows, filters=windows.filters - first)
            offsets = self._anchor_offsets[first:]
            by_class.append(
                generate_proposals(mixture, pyramid, windows, offsets, limits.proposal_iou)
            )
        return by_class
