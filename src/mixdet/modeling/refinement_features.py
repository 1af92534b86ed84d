"""The inputs of a scanned model's box refinement: profiles across each edge."""

from functools import cached_property, partial

import numpy as np

from mixdet.features.channels import EncodedImage
from mixdet.features.projection import normalise_tokens
from mixdet.modeling.format4 import OBJECTNESS, DensePredictions
from mixdet.ops import boxes as geometry
from mixdet.ops.resampling import OctaveSampler

PENALTY_COUNT = 4

_SIDE = 20
"""The number of samples along a box's side. There are half as many beyond each edge."""
_GRID = 2 * _SIDE
_PROFILE_LENGTH = 24
_INNER = slice(_SIDE // 2, _GRID - _SIDE // 2)
_CORE = slice(_GRID // 2 - _SIDE // 4, _GRID // 2 + _SIDE // 4)
_BATCH_SIZE = 64
_COLOUR_NOISE = 4.0


class EdgeFeatureExtractor:
    """Samples profiles across box edges in one image. Extreme points define a box, so a profile
    has each map's maximum along the edge as well as its mean."""

    def __init__(self, encoded: EncodedImage) -> None:
        self.encoded = encoded
        self.image_size = np.array(encoded.image.shape[1::-1])
        self._sampler = OctaveSampler(encoded.image)

    def extract_profiles(self, boxes: np.ndarray, head: np.ndarray) -> np.ndarray:
        """Return (n, 4, features) float32 for the four edges, each sampled from outside inwards."""
        dense = None if self.encoded.tokens is None else DensePredictions(self.encoded, head)
        return np.concatenate([self._extract_batch(rows, dense) for rows in _split_batches(boxes)])

    def _extract_batch(self, boxes: np.ndarray, dense: DensePredictions | None) -> np.ndarray:
        sides = np.maximum(geometry.compute_sizes(boxes), 1)
        corners, steps = boxes[:, :2] - sides / 2, sides / _SIDE
        pixels = self._sample_pixels(corners, steps)
        if dense:
            token_maps = dense.sample_token_maps(
                boxes, corners, steps, self._unit_tokens, _GRID, _CORE
            )
            foreground = token_maps[:, OBJECTNESS].clip(0, 1)
            layers = [token_maps[:, :2], token_maps[:, OBJECTNESS:]]
            extent_errors = dense.compute_extent_errors(boxes)
        else:
            foreground, layers = np.zeros((1, _GRID, _GRID), np.float32), []
            foreground[:, _INNER, _INNER] = 1
            extent_errors = np.zeros((len(boxes), 6))
        similarity = _compute_colour_similarity(pixels, foreground)
        grids, edges = np.concatenate([similarity[:, None], *layers], axis=1), []
        for edge in range(4):
            axis, colours = edge % 2, _crop_edge_strip(pixels, edge)
            gradients = np.abs(np.diff(colours, axis=2, append=colours[:, :, -1:]))
            gradients = gradients.sum(axis=1, keepdims=True)
            gradients = gradients / (gradients.mean(axis=(2, 3), keepdims=True) + 3)
            layers = [_crop_edge_strip(grids, edge), gradients]
            if dense:
                layers.append(_crop_edge_strip(token_maps[:, [2, 3, 2, 4][edge], None], edge))
            strips = np.concatenate(layers, axis=1)
            profiles = (p.reshape(len(boxes), -1) for p in (strips.max(3), strips.mean(3)))
            samples = np.arange(_PROFILE_LENGTH) + 0.5
            samples = samples if edge < 2 else _GRID - samples
            positions = corners[:, axis, None] + steps[:, axis, None] * samples
            outside = (positions < 0) | (positions > self.image_size[axis])
            shape = np.column_stack([sides[:, axis] / sides[:, 1 - axis], sides[:, axis] / 64])
            edge_type = np.broadcast_to([edge == 1, edge == 3], (len(boxes), 2))
            errors = 3 * extent_errors[:, [axis, 1 - axis, 2 + edge, 2 + (edge + 2) % 4]]
            columns = [*profiles, outside, np.log(shape), edge_type, errors]
            edges.append(np.hstack(columns, dtype=np.float32))
        return np.stack(edges, axis=1)

    def compute_token_penalties(self, boxes: np.ndarray, head: np.ndarray) -> np.ndarray:
        """Return the penalties of `DensePredictions`, or zeros without a backbone."""
        if self.encoded.tokens is None or not len(boxes):
            return np.zeros((len(boxes), PENALTY_COUNT))
        predictions = DensePredictions(self.encoded, head)
        return np.concatenate([*map(predictions.compute_token_penalties, _split_batches(boxes))])

    def _sample_pixels(self, corners: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return (n, 3, grid, grid) pixels, each from the octave at which it does not alias."""
        octaves = (np.log2(steps.prod(axis=1)) / 2).astype(int).clip(0)
        mappings = np.dstack([steps[:, None] * np.eye(2), corners + steps / 2 - 0.5])
        sample_pixels = partial(self._sampler.sample_pixels, size=(_GRID, _GRID))
        samples = map(sample_pixels, octaves.tolist(), mappings, strict=True)
        return np.stack([*samples]).transpose(0, 3, 1, 2).astype(np.float32, order="C")

    @cached_property
    def _unit_tokens(self) -> np.ndarray:
        assert self.encoded.tokens is not None
        return normalise_tokens(self.encoded.tokens.reshape(-1, self.encoded.tokens.shape[2]))


def _split_batches(boxes: np.ndarray) -> list[np.ndarray]:
    return np.split(boxes, range(_BATCH_SIZE, len(boxes), _BATCH_SIZE))


def _compute_colour_similarity(pixels: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return (n, grid, grid): each colour's whitened projection on the mean of `foreground`."""
    flat = pixels.reshape(len(pixels), 3, -1)
    flat = flat - flat.mean(axis=2, keepdims=True)
    weights = foreground.reshape(len(foreground), -1, 1)
    foreground_mean = flat @ (weights / (weights.sum(axis=1, keepdims=True) + 1e-3))
    covariance = flat @ flat.swapaxes(1, 2) / _GRID**2 + _COLOUR_NOISE * np.eye(3, dtype=np.float32)
    direction = np.linalg.solve(covariance, foreground_mean)
    direction /= np.sqrt((direction * foreground_mean).sum(axis=1, keepdims=True) + 1e-3)
    return np.tanh(direction.swapaxes(1, 2) @ flat / 2).reshape(-1, _GRID, _GRID)


def _crop_edge_strip(grids: np.ndarray, edge: int) -> np.ndarray:
    """Return the (n, maps, profile length, side) strip across `edge`, from outside inwards."""
    rotated = grids if edge % 2 else grids.swapaxes(2, 3)
    return (rotated if edge < 2 else rotated[:, :, ::-1])[:, :, :_PROFILE_LENGTH, _INNER]
