"""The token features with which the backbone models of format 4 refine their boxes.

These models scan a pyramid. Nothing trains them any more: this is their inference alone.
"""

from functools import cached_property

import numpy as np

from mixdet.features.backbone_channels import apply_linear
from mixdet.features.channels import EncodedImage
from mixdet.features.projection import compute_extents, compute_token_centres
from mixdet.ops import boxes as geometry
from mixdet.ops.resampling import compute_coverage

# The head's outputs: five position maps, objectness, six extents, and two pooled IoU terms.
OBJECTNESS, _EXTENTS, _WITHIN, _AROUND = 5, slice(6, 12), 12, 13
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1])


class DensePredictions:
    """One class's linear head on one image's tokens. Methods take (n, 4) boxes in image pixels."""

    def __init__(self, encoded: EncodedImage, weights: np.ndarray) -> None:
        assert encoded.tokens is not None
        self.shape: tuple[int, int] = encoded.tokens.shape[:2]
        self.tokens = encoded.tokens.reshape(-1, encoded.tokens.shape[2])
        self.token_density = np.tile(np.divide(self.shape, encoded.image.shape[:2])[::-1], 2)
        self.values = apply_linear(self.tokens, weights)
        """(tokens, 14)."""

    def cover_boxes(self, boxes: np.ndarray, growth: float = 0, margin: float = 0) -> np.ndarray:
        """Return the (n, tokens) coverage of `boxes`, grown by `growth` sides + `margin` tokens."""
        scaled = boxes * self.token_density
        offsets = growth * np.tile(geometry.compute_sizes(scaled), 2) + margin
        return compute_coverage(scaled + _OUTWARD_SIGNS * offsets, self.shape)

    def compute_pooling_weights(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, tokens) weights of a mean inside each box, and of one around it."""
        inside = self.cover_boxes(boxes)
        around = self.cover_boxes(boxes, 0.25, 0.5) - inside
        return _normalise_rows(inside + 2 * self.cover_boxes(boxes, -0.2)), _normalise_rows(around)

    def compute_token_penalties(self, boxes: np.ndarray) -> np.ndarray:
        """Return (n, 4) penalties of at most 0: for low objectness, for a low pooled IoU term, and
        for a box that is larger, and smaller, than its tokens predict."""
        touched = self.cover_boxes(boxes) > 0
        ranked = -np.sort(np.where(touched, -self.values[:, OBJECTNESS], np.inf), axis=1)
        is_top = np.arange(ranked.shape[1]) < np.maximum(touched.sum(axis=1, keepdims=True) // 4, 1)
        objectness = np.mean(ranked.clip(-1), axis=1, where=is_top)
        within, around = self.compute_pooling_weights(boxes)
        iou_term = within @ self.values[:, _WITHIN] + around @ self.values[:, _AROUND]
        excess = self.compute_extent_errors(boxes)[:, :2]
        too_large, too_small = -excess.clip(0).sum(1), excess.clip(max=0).sum(1)
        return np.column_stack([objectness - 1, iou_term - 1, too_large, too_small]).clip(max=0)

    def compute_extent_errors(self, boxes: np.ndarray) -> np.ndarray:
        """Return (n, 6): each box's extents less those that the class's tokens in it predict."""
        objectness = self.values[:, OBJECTNESS].clip(0.05, 1)
        weights = _normalise_rows(self.cover_boxes(boxes) * objectness**2)
        extents = compute_extents(
            boxes * self.token_density, weights @ compute_token_centres(self.shape)
        )
        return extents - weights @ self.values[:, _EXTENTS]

    def compute_token_ious(self, boxes: np.ndarray) -> np.ndarray:
        """Return (n, tokens): the IoU of each box with the box that each token predicts."""
        return geometry.compute_iou(boxes * self.token_density, self._predicted_boxes).astype(
            np.float32
        )

    def sample_token_maps(
        self,
        boxes: np.ndarray,
        corners: np.ndarray,
        steps: np.ndarray,
        unit_tokens: np.ndarray,
        grid_size: int,
        core_span: slice,
    ) -> np.ndarray:
        """Return (n, 8, grid, grid): the head's first six maps, each token's cosine with the box's
        core, and its objectness times the IoU of its predicted box with this one."""
        (rows, columns), density = self.shape, self.token_density[:2]
        starts, steps = (corners + steps / 2) * density - 0.5, steps * density
        positions = starts[..., None] + steps[..., None] * np.arange(grid_size)
        x_weights = _compute_bilinear_weights(positions[:, 0], columns)
        y_weights = _compute_bilinear_weights(positions[:, 1], rows)
        values = self.values[:, : OBJECTNESS + 1].T.reshape(-1, rows, columns)
        core = y_weights[:, core_span].sum(1)[:, :, None] * x_weights[:, core_span].sum(1)[:, None]
        core = core * np.maximum(values[OBJECTNESS], 0.05)
        cores = core.reshape(len(core), -1) @ unit_tokens
        cores /= np.linalg.norm(cores, axis=1, keepdims=True) + 1e-6
        cosines = (cores @ unit_tokens.T).reshape(-1, 1, rows, columns)
        ious = self.compute_token_ious(boxes).reshape(cosines.shape)
        repeated = np.broadcast_to(values, (len(core), *values.shape))
        stacked = np.concatenate([repeated, cosines, ious * values[OBJECTNESS].clip(0, 1)], 1)
        return y_weights[:, None] @ stacked @ x_weights.swapaxes(1, 2)[:, None]

    @cached_property
    def _predicted_boxes(self) -> np.ndarray:
        distances = np.expm1(self.values[:, _EXTENTS][:, 2:].clip(0.2, 5))
        return (np.tile(compute_token_centres(self.shape), 2) + _OUTWARD_SIGNS * distances).astype(
            np.float32
        )


def _normalise_rows(weights: np.ndarray) -> np.ndarray:
    """Return `weights` with rows that sum to 1. A row of zeros becomes uniform."""
    weights = weights + np.float32(1e-9)
    return weights / weights.sum(axis=1, keepdims=True)


def _compute_bilinear_weights(positions: np.ndarray, length: int) -> np.ndarray:
    """Return the (n, samples, `length`) weights that interpolate at `positions`."""
    distances = positions.clip(0, length - 1)[..., None] - np.arange(length)
    return np.maximum(1 - np.abs(distances, dtype=np.float32), 0)
