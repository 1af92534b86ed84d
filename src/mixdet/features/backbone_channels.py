"""Backbone channels: an image's patch tokens, projected and resampled to each pyramid level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mixdet.backbone.tokens import compute_patch_tokens
from mixdet.backbone.weights import BackboneWeights, get_default_weights
from mixdet.features.channels import (
    CELL_SIZE,
    ChannelExtractor,
    EncodedImage,
    FillFunction,
    PyramidLevel,
)
from mixdet.ops.resampling import resample_grid

if TYPE_CHECKING:
    from mixdet.features.settings import FeatureSettings

# The maximum token count, which bounds latency, and the minimum, the backbone's training size.
_TOKEN_LIMITS = np.array([1600, 256])
# In cells. Template sides are close to the second bin.
_LOG_SIZE_BINS = np.log([3, 6, 12, 24], dtype=np.float32)
_SIZE_WEIGHT = 0.5


@dataclass(frozen=True, eq=False)
class BackboneChannels(ChannelExtractor):
    """These channels are invariant to flips, and have valid values in the outer ring of cells."""

    name = "learnt"
    zero_point = 128

    repository: str
    revision: str
    sha256: str
    layers: np.ndarray
    token_size: float
    """The side of one token's patch, in pixels of the first level."""
    projection: np.ndarray
    """(features + 1, k) float32. The last row is the bias."""
    size_head: np.ndarray
    """(features + 1, 3): predicts objectness and the object's log width and height in tokens. Its 8
    channels tell a template that it covers only part of an object, or several objects."""

    @staticmethod
    def create_unfitted(
        token_size: float, layers: Sequence[int] = (9, 12), count: int = 24
    ) -> BackboneChannels:
        """Return an extractor that can encode images, with `count` channels yet to be fitted."""
        projection, size_head = (np.zeros((0, width), np.float32) for width in (count, 3))
        weights = get_default_weights()
        source = weights.repository, weights.revision, weights.sha256
        return BackboneChannels(*source, np.array(layers), token_size, projection, size_head)

    @property
    def channel_count(self) -> int:  # type: ignore[override]
        return self.projection.shape[1] + 2 * len(_LOG_SIZE_BINS)

    @property
    def weights(self) -> BackboneWeights:
        return BackboneWeights(self.repository, self.revision, self.sha256)

    def compute_grid_shape(self, width: int, height: int, scale: float) -> tuple[int, int]:
        """Return the token grid's (rows, columns) for an image whose first level has `scale`."""
        size = np.clip(self.token_size / scale, *np.sqrt(width * height / _TOKEN_LIMITS))
        return max(round(height / size), 2), max(round(width / size), 2)

    def prepare_image(self, encoded: EncodedImage, height: int, width: int) -> FillFunction:
        assert encoded.tokens is not None, "encoded.tokens is None: call encode_image first"
        projected = apply_linear(encoded.tokens, self.projection)
        sizes = apply_linear(encoded.tokens, self.size_head)
        objectness = _SIZE_WEIGHT * sizes[..., :1].clip(0, 1)
        token_fraction = np.divide(encoded.token_scale, sizes.shape[1::-1])  # Of the image's sides.
        log_sizes = sizes[..., 1:] + np.log(token_fraction, dtype=np.float32)

        def fill_level(level: PyramidLevel, span: slice) -> None:
            (rows, columns), (gain, offset) = level.cells.shape[:2], level.quantization
            # The cell grid may be slightly smaller or larger than the image.
            extent = np.array([0, 0, columns, rows]) * CELL_SIZE
            region = extent / np.tile(level.planes.shape[:0:-1], 2)
            in_cells = log_sizes + np.log([columns, rows], dtype=np.float32)
            distances = np.abs(in_cells.clip(*_LOG_SIZE_BINS[[0, -1]])[..., None] - _LOG_SIZE_BINS)
            bin_weights = (1 - distances / np.diff(_LOG_SIZE_BINS[:2])).clip(0)
            size_channels = objectness * bin_weights.reshape(*sizes.shape[:2], -1)
            features = np.dstack([projected, size_channels]) * gain + (self.zero_point + offset)
            values = resample_grid(features, region, rows, columns)
            level.cells[:, :, span] = values.clip(0, 255, out=values)

        return fill_level


def encode_image(
    image: np.ndarray, settings: FeatureSettings, *, cached: bool = False
) -> EncodedImage:
    """Return the RGB `image` with its patch tokens, if `settings` has backbone channels."""
    if not (extractor := settings.channels.find_extractor(BackboneChannels)):
        return EncodedImage(image)
    height, width = image.shape[:2]
    rows, columns = extractor.compute_grid_shape(
        width, height, settings.compute_first_scale(width, height)
    )
    layers = extractor.layers.tolist()
    tokens = compute_patch_tokens(extractor.weights, image, rows, columns, layers, cached=cached)
    return EncodedImage(image, tokens)


def apply_linear(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (..., features) `tokens` times (features + 1, k) `weights`; the last row is a bias."""
    flat = tokens.reshape(-1, tokens.shape[-1])
    return (flat @ weights[:-1] + weights[-1]).reshape(*tokens.shape[:-1], -1)
