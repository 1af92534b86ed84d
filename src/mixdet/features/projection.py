"""Fits the projection and linear heads of the backbone channels on labelled patch tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from mixdet.data.records import ImageRecord, sample_stratified
from mixdet.features.backbone_channels import BackboneChannels, apply_linear
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import ImageEncoder
from mixdet.ops import boxes as geometry
from mixdet.ops.resampling import compute_coverage

_CELL_NORM = 0.55
"""The typical L2 norm of a cell's backbone channels, which weights them against HOG in the
regulariser. At 1, templates underweight the edges that separate similar classes."""

# Relative to the mean variance. A few hundred boxes cannot determine low-variance directions.
_LDA_RIDGE = 2.0
_OBJECTNESS_RIDGE = 0.3


def fit_backbone_channels(
    features: FeatureSettings,
    records: Sequence[ImageRecord],
    labels: Sequence[str],
    encoder: ImageEncoder,
) -> FeatureSettings:
    """Return `features` with any backbone's projection and size head fitted on `records`."""
    if not (extractor := features.channels.find_extractor(BackboneChannels)):
        return features
    records = select_fitting_records(records, labels)
    sample = sample_labelled_tokens(records, encoder, labels, _assign_regions)
    objectness = sample.targets.sum(axis=2).max(axis=1) * sample.foreground
    objectness_head = fit_rescaled_ridge(sample.tokens, objectness[:, None], _OBJECTNESS_RIDGE)
    size_head = np.hstack([objectness_head, sample.fit_extents()[:, :2]])
    projection = fit_projection(sample, extractor.projection.shape[1])
    return features.with_extractor(replace(extractor, projection=projection, size_head=size_head))


def fit_projection(sample: LabelledTokens, count: int) -> np.ndarray:
    """Return (features + 1, `count`) weights: LDA directions of box regions, then PCA directions.

    Object tokens are rare, so they are reweighted to the total weight of the background.
    """
    tokens, regions = sample.tokens, sample.targets * sample.foreground[:, None, None]
    by_class = regions.sum(axis=2)
    weights = 1 / len(tokens) + (by_class / np.maximum(by_class.sum(axis=0), 1)).mean(axis=1)
    weights /= weights.sum()
    mean = weights @ tokens
    tokens = tokens - mean
    regions = regions.reshape(len(tokens), -1)
    means = (regions / np.maximum(regions.sum(axis=0), 1e-6)).T @ tokens
    tokens *= np.sqrt(weights)[:, None]
    covariance = (tokens.T @ tokens).astype(np.float64)

    variances, eigenvectors = scipy.linalg.eigh(covariance)
    whitening = eigenvectors / np.sqrt(variances + _LDA_RIDGE * variances.mean() + 1e-12)
    leading = np.linalg.svd(means @ whitening, full_matrices=False)[2][: count * 3 // 4]
    directions = np.hstack([whitening @ leading.T, eigenvectors[:, ::-1]])[:, :count]
    # Cholesky whitening decorrelates each direction from the earlier ones and equalises variances.
    moments = directions.T @ covariance @ directions
    lower = np.linalg.cholesky(moments + np.diag(1e-3 * moments.diagonal() + 1e-12))
    directions = np.linalg.solve(lower, directions.T).T * _CELL_NORM / math.sqrt(count)
    return np.vstack([directions, -mean @ directions]).astype(np.float32)


def _assign_regions(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Return masks of six box regions: the centre and the sides of each horizontal third."""
    row, is_side = np.minimum(3 * y, 2).astype(int), x > 0.5
    return [2 * row + is_side == region for region in range(6)]


TargetFunction = Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]

_MIN_IMAGES, _IMAGES_PER_CLASS = 120, 50
_MAX_TOKENS = 120_000
# Tokens in boxes are background below the first quantile, and foreground above the second.
_FOREGROUND_QUANTILES = (0.3, 0.55)
_SUPERSAMPLING = 4
_EXTENT_RIDGE = 0.1


class LabelledTokens(NamedTuple):
    tokens: np.ndarray
    """(n, features)."""
    targets: np.ndarray
    """(n, classes, k) from `rasterize_boxes`."""
    foreground: np.ndarray
    """(n,) from 0 to 1: the dissimilarity of a token in a box to all tokens outside the boxes."""
    extents: np.ndarray
    """(n, 6) the log width, height and four edge distances of the token's box, in tokens."""
    weights: np.ndarray
    """(n,) each token's weight in the regression of `extents`; lower in large boxes."""

    def fit_extents(self) -> np.ndarray:
        """Return the (features + 1, 6) weights of a ridge regression of `extents` on `tokens`."""
        mask = self.weights > 0
        return fit_ridge(self.tokens[mask], self.extents[mask], _EXTENT_RIDGE, self.weights[mask])


def select_fitting_records(
    records: Sequence[ImageRecord], labels: Sequence[str]
) -> list[ImageRecord]:
    """Return a subset of `records` that suffices to fit the weights shared by all `labels`."""
    count = max(_MIN_IMAGES, _IMAGES_PER_CLASS * len(labels))
    return sample_stratified(records, labels, count)


def sample_labelled_tokens(
    records: Sequence[ImageRecord],
    encoder: ImageEncoder,
    labels: Sequence[str],
    target_fn: TargetFunction,
) -> LabelledTokens:
    """Return a sample of bounded size with equally many tokens from each of `records`."""
    samples, rng = [], np.random.default_rng(0)
    for record in records:
        token_grid = encoder(record).tokens
        assert token_grid is not None
        grid, tokens = token_grid.shape[:2], token_grid.reshape(-1, token_grid.shape[2])
        class_targets = [rasterize_boxes(record, label, grid, target_fn) for label in labels]
        targets = np.stack(class_targets, axis=2).reshape(len(tokens), len(labels), -1)
        foreground = _estimate_foreground(tokens, targets.max(axis=(1, 2)))
        boxes = record.boxes[np.isin(record.labels, labels)]
        scale = np.tile(np.divide(grid, (record.height, record.width))[::-1], 2)
        extents, weights = _assign_extents(boxes * scale, grid)
        kept = rng.permutation(len(tokens))[: _MAX_TOKENS // len(records) + 1]
        columns = tokens, targets, foreground, extents, weights * foreground
        samples.append([column[kept] for column in columns])
    return LabelledTokens(*map(np.concatenate, zip(*samples, strict=True)))


def rasterize_boxes(
    record: ImageRecord, label: str, grid: tuple[int, int], target_fn: TargetFunction
) -> np.ndarray:
    """Return each token's mean of k targets over the boxes of `label`, (rows, columns, k).

    `target_fn(x, y)` takes the distances from a box's centre line and from its top, both 0 to 1.
    Targets are 0 outside the boxes. Where boxes overlap, the smallest takes precedence.
    """
    fine, count = _SUPERSAMPLING * np.array(grid), len(target_fn(np.zeros(1), np.zeros(1)))
    if label not in record.labels:
        return np.zeros((*grid, count), np.float32)
    targets = np.zeros((*fine, count), np.float32)
    boxes = record.get_boxes(label) * np.tile(fine[::-1] / [record.width, record.height], 2)
    corners = np.hstack([np.floor(boxes[:, :2] + 0.499), np.ceil(boxes[:, 2:] - 0.499)]).astype(int)
    for left, top, right, bottom in corners[np.argsort(-geometry.compute_areas(corners))].tolist():
        y, x = np.indices((bottom - top, right - left)) + 0.5
        values = target_fn(np.abs(2 * x / max(right - left, 1) - 1), y / max(bottom - top, 1))
        targets[top:bottom, left:right] = np.stack(values, axis=-1)
    return targets.reshape(grid[0], _SUPERSAMPLING, grid[1], _SUPERSAMPLING, -1).mean(axis=(1, 3))


def compute_extents(boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `LabelledTokens.extents` for (n, 4) `boxes` and (n, 2) `points`, both in tokens."""
    distances = np.hstack([points - boxes[:, :2], boxes[:, 2:] - points]).clip(0)
    sizes = geometry.compute_sizes(boxes).clip(0)
    return np.log(np.hstack([sizes + 0.5, distances + 1]), dtype=np.float32)


def compute_token_centres(grid: tuple[int, int]) -> np.ndarray:
    """Return the (tokens, 2) x and y of the token centres of a (rows, columns) `grid`."""
    return np.indices(grid)[::-1].reshape(2, -1).T + 0.5


def _assign_extents(boxes: np.ndarray, grid: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's extents and weight. Where boxes overlap, the smaller is favoured."""
    boxes = np.vstack([np.zeros(4), boxes])
    sizes = np.sqrt(geometry.compute_areas(boxes) + 1, dtype=np.float32)
    weights = compute_coverage(boxes, grid) / sizes[:, None]
    assigned_boxes = boxes[weights.argmax(axis=0)]
    return compute_extents(assigned_boxes, compute_token_centres(grid)), weights.max(axis=0)


def _estimate_foreground(tokens: np.ndarray, box_targets: np.ndarray) -> np.ndarray:
    directions, in_box = normalise_tokens(tokens), box_targets > 0
    foreground = np.ones(len(tokens), np.float32)
    if in_box.any() and not in_box.all():
        distances = -(directions[in_box] @ directions[~in_box].T).max(axis=1)
        low, high = np.quantile(distances, _FOREGROUND_QUANTILES)
        foreground[in_box] = np.clip((distances - low) / (high - low + 1e-3), 0, 1)
    return foreground


def normalise_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return one image's (n, features) `tokens`, mean-centred and L2-normalised."""
    centred = tokens - tokens.mean(axis=0)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)


def fit_ridge(
    inputs: np.ndarray, targets: np.ndarray, strength: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return (features + 1, k) weights and bias. `strength` is relative to the mean variance."""
    weights = np.ones(len(inputs), np.float32) if weights is None else weights
    weights = weights / (weights.sum() or 1)
    mean, roots = weights @ inputs, np.sqrt(weights)[:, None]
    centred = inputs - mean
    centred *= roots
    gram = (centred.T @ centred).astype(np.float64)
    gram += (strength * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
    slopes = scipy.linalg.solve(gram, centred.T @ (roots * targets), assume_a="pos")
    return np.vstack([slopes, weights @ targets - mean @ slopes], dtype=np.float32)


def fit_rescaled_ridge(inputs: np.ndarray, targets: np.ndarray, strength: float) -> np.ndarray:
    """Return `fit_ridge` weights, rescaled to undo the shrinkage of rare `targets` in 0 to 1."""
    weights = fit_ridge(inputs, targets, strength)
    responses = (apply_linear(inputs, weights) * targets).sum(axis=0)
    return weights * (np.square(targets).sum(axis=0) / np.maximum(responses, 1e-6))
