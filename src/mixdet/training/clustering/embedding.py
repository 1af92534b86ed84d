"""The measure `embedding`: cosine similarity of the objects' backbone features."""

from collections.abc import Sequence

import numpy as np

from mixdet.backbone.config import PATCH_SIZE
from mixdet.backbone.tokens import compute_patch_tokens
from mixdet.backbone.weights import get_default_weights
from mixdet.data.records import ImageRecord
from mixdet.features.channels import EncodedImage
from mixdet.features.sources import read_record_image
from mixdet.ops import boxes as geometry
from mixdet.ops.resampling import resample_grid

_LAYERS = (9, 12)
_TOKENS_PER_OBJECT = 100
_MAX_ASPECT_RATIO = 4
# A pooled vector would encode only the category; a coarse grid also encodes the pose.
_GRID_SIZE = 4


def embed_objects(records: Sequence[ImageRecord], label: str) -> np.ndarray:
    """Return the backbone embeddings of the positives of `label`, (n, rows, columns, features)."""
    embeddings = []
    for record in records:
        if len(boxes := record.get_positives(label)):
            image = EncodedImage(read_record_image(record))
            embeddings += [_embed_box(image, box) for box in boxes]
    return np.array(embeddings)


def _embed_box(image: EncodedImage, box: np.ndarray) -> np.ndarray:
    width, height = geometry.compute_sizes(box)
    aspect_ratio = np.clip(height / width, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    rows, columns = (
        round((_TOKENS_PER_OBJECT * aspect_ratio) ** 0.5),
        round((_TOKENS_PER_OBJECT / aspect_ratio) ** 0.5),
    )
    crop = image.crop_region(box.round().astype(int), rows, columns, PATCH_SIZE).image
    tokens = compute_patch_tokens(get_default_weights(), crop, rows, columns, _LAYERS, cached=True)
    return resample_grid(tokens, np.array([0, 0, 1, 1]), _GRID_SIZE, _GRID_SIZE)


def compute_embedding_affinities(embeddings: np.ndarray) -> np.ndarray:
    """Return the (n, n) cosine similarity of mean-centred `embeddings`, maximised over a flip.

    Negative similarities are clipped to 0.
    """
    mean = embeddings.mean(axis=0)
    embeddings = embeddings - (mean + mean[:, ::-1]) / 2
    flat = embeddings.reshape(len(embeddings), -1)
    norms = np.linalg.norm(flat, axis=1) + 1e-12
    products = np.maximum(flat @ flat.T, flat @ embeddings[:, :, ::-1].reshape(flat.shape).T)
    return (np.maximum(products, products.T) / np.outer(norms, norms)).clip(min=0)
