"""The filter bank of a mixture's templates and their horizontal flips."""

from collections.abc import Sequence

import numpy as np

from mixdet.features.channels import ChannelLayout
from mixdet.features.pyramid import Pyramid
from mixdet.modeling.cascade import create_filter_bank
from mixdet.modeling.filter_bank import ScoredWindows
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.windows import (
    compute_anchor_offsets,
    compute_window_boxes,
    extract_windows,
    flip_anchor_offsets,
)


class TemplateBank:
    """A filter bank in which filter 2i is template i and filter 2i + 1 is its horizontal flip.

    If `mirrored` is false, filter i is template i.
    """

    def __init__(
        self,
        weights: Sequence[np.ndarray],
        biases: np.ndarray,
        channels: ChannelLayout,
        *,
        mirrored: bool,
        anchor_offsets: np.ndarray | None = None,
    ) -> None:
        self.flip_count = 2 if mirrored else 1
        filters = channels.interleave_flips(weights, self.flip_count)
        self.bank = create_filter_bank(filters, np.repeat(biases, self.flip_count), channels)
        shapes = self.bank.shapes[:: self.flip_count]
        anchors = compute_anchor_offsets(shapes) if anchor_offsets is None else anchor_offsets
        both_sides = [anchors, flip_anchor_offsets(anchors, shapes)]
        self.anchor_offsets = np.hstack(both_sides[: self.flip_count]).reshape(-1, 4)
        """(filters, 4) the box that each filter reports; see `compute_anchor_offsets`."""

    @classmethod
    def from_mixture(cls, mixture: Mixture, channels: ChannelLayout) -> TemplateBank:
        return cls(mixture.filters, mixture.biases, channels, mirrored=mixture.mirrored)

    def get_template_indices(self, windows: ScoredWindows) -> np.ndarray:
        """Return the template index of each of `windows`."""
        return windows.filters // self.flip_count

    def compute_boxes(self, pyramid: Pyramid, windows: ScoredWindows) -> np.ndarray:
        return compute_window_boxes(pyramid, windows.cells, self.anchor_offsets[windows.filters])

    def extract_features(self, pyramid: Pyramid, windows: ScoredWindows, length: int) -> np.ndarray:
        """Return the (n, `length`) features of `windows`, oriented like the unflipped templates."""
        shapes, mirrored = self.bank.shapes[windows.filters], windows.filters % self.flip_count == 1
        return extract_windows(pyramid, windows.cells, shapes, mirrored, length)
