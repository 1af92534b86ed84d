"""Inference by scanning: every window of an image's feature pyramids is a candidate."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixdet.backbone.weights import BackboneWeights
from mixdet.detections import Detections
from mixdet.features.backbone_channels import BackboneChannels, encode_image
from mixdet.features.channels import CELL_SIZE, EncodedImage
from mixdet.features.pyramid import Pyramid, build_pyramid, compute_level_sizes
from mixdet.features.settings import FeatureSettings
from mixdet.features.tiling import get_tile_settings, plan_zoom_levels
from mixdet.modeling.inference import run_inference
from mixdet.modeling.mixture import MIN_WINDOW_FILL, Mixture, Thresholds
from mixdet.modeling.proposals import MixtureBank
from mixdet.modeling.sliced_inference import SlicedInference

_MAX_UPSCALING = 12


class ScannerInference:
    """Detects the classes of `mixtures` with their filters, on the pyramids of `features`."""

    def __init__(
        self, mixtures: Sequence[Mixture], features: FeatureSettings, cache_tokens: bool = False
    ) -> None:
        self._mixtures, self._features, self._cache_tokens = mixtures, features, cache_tokens
        is_refined = all(mixture.refinement for mixture in mixtures)
        self._bank = MixtureBank(mixtures, features.channels, limit_windows=is_refined)
        self.min_sizes = [MIN_WINDOW_FILL * m.min_window_size / features.scale for m in mixtures]
        """The side in pixels of the smallest square object of each class."""
        self.min_size_limit = max(self.min_sizes) * features.scale / _MAX_UPSCALING
        """The lowest `min_size` that `detect_objects` takes."""
        self.feature_names = [extractor.name for extractor in features.channels.extractors]
        extractor = features.channels.find_extractor(BackboneChannels)
        self.backbone: tuple[BackboneWeights, list[int]] | None = (
            (extractor.weights, extractor.layers.tolist()) if extractor else None
        )
        """The weights and layers of any backbone."""

    def fits(self, width: int, height: int) -> bool:
        """Return whether any filter fits in an image of `width` x `height` pixels."""
        size = compute_level_sizes(width, height, self._features)[0]
        return bool((self._bank.bank.shapes <= (size + CELL_SIZE // 2) // CELL_SIZE).all(1).any())

    def detect_objects(
        self,
        image: np.ndarray,
        thresholds: Sequence[float],
        min_size: float | None,
        iou: float | None,
        *,
        parts: bool,
    ) -> Detections:
        """Return the merged detections in the tiles of `image`, with all above `thresholds`."""
        reference = self._mixtures[0].training.get("reference_megapixels")
        (height, width), features = image.shape[:2], self._features
        magnification = 1 if min_size is None else max(self.min_sizes) / min_size
        levels = plan_zoom_levels(width, height, features, reference, magnification)
        stored = np.array([m.get_default_threshold(parts=parts) for m in self._mixtures])
        # Levels are selected and merged at the stored thresholds, whichever the caller asks for.
        scores = np.minimum(thresholds, stored if len(levels) > 1 else np.inf)
        mixtures, settings = self._select_stages(parts=parts), get_tile_settings(features)
        limits = [
            Thresholds.from_mixture(mixture, score).replace_nms_iou(iou)
            for mixture, score in zip(mixtures, scores.tolist(), strict=True)
        ]

        def detect_tile(pixels: np.ndarray) -> Detections:
            encoded = encode_image(pixels, settings, cached=self._cache_tokens)
            pyramid = build_pyramid(encoded, settings)
            return run_inference(self._bank, mixtures, limits, pyramid, encoded)

        inference = SlicedInference(self._mixtures, features, detect_tile, stored, iou)
        return inference.detect_objects(image, levels, min_size)

    def detect_in_pyramid(
        self,
        pyramid: Pyramid,
        threshold: float = -math.inf,
        encoded: EncodedImage | None = None,
        *,
        parts: bool = True,
    ) -> Detections:
        """Return the detections above `threshold` in one tile's `pyramid`, after NMS per class.

        Without the tile's `encoded` image, parts and box refinement are skipped.
        """
        mixtures = self._select_stages(parts=parts and encoded is not None)
        if not encoded:
            mixtures = [replace(m, refinement=None) for m in mixtures]
        thresholds = [Thresholds.from_mixture(mixture, threshold) for mixture in mixtures]
        return run_inference(self._bank, mixtures, thresholds, pyramid, encoded)

    def _select_stages(self, *, parts: bool) -> Sequence[Mixture]:
        """Return the mixtures, without their part rescorers unless `parts`."""
        return self._mixtures if parts else [replace(m, part_rescorer=None) for m in self._mixtures]
