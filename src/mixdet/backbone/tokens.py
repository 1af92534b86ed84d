"""The backbone's forward pass."""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, lru_cache
from importlib.metadata import version
from threading import Lock

import numpy as np
from llvmlite.binding import get_host_cpu_name
from PIL import Image

from mixdet.backbone.cache import get_user_cache
from mixdet.backbone.config import PATCH_SIZE, BackboneConfig
from mixdet.backbone.weights import BackboneWeights, fetch_weights
from mixdet.graph.runtime import Graph
from mixdet.utils.hashing import compute_code_version, compute_digest

_graph_lock = Lock()


def compute_patch_tokens(
    weights: BackboneWeights,
    image: np.ndarray,
    rows: int,
    columns: int,
    layers: Sequence[int],
    *,
    cached: bool = False,
) -> np.ndarray:
    """Return `encode_pixels` in float32, of `image` resized to `rows` x `columns` patches."""
    size = columns * PATCH_SIZE, rows * PATCH_SIZE
    pixels = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))
    config = BackboneConfig(weights, tuple(map(int, layers)))
    return encode_pixels(config, pixels, cached=cached).astype(np.float32)


def encode_pixels(
    config: BackboneConfig, pixels: np.ndarray, thread_count: int = 1, *, cached: bool = False
) -> np.ndarray:
    """Return the (rows, columns, embedding width * len(layers)) float16 patch tokens.

    `pixels` is (height, width, 3) uint8 RGB, in whole patches. The result is the same if `cached`
    on disk. Calls are thread-safe.
    """

    def run_backbone() -> np.ndarray:
        with _graph_lock:
            graph = _get_graph(config)
        return graph.run({"pixels": pixels}, thread_count)["tokens"]

    if not cached:
        return run_backbone()
    content = hashlib.sha256(pixels.tobytes()).hexdigest(), pixels.shape
    key = compute_digest([_compute_model_key(config), content])
    tokens = get_user_cache().get_or_compute(key, lambda: run_backbone().tobytes())
    rows, columns = (length // config.patch_size for length in pixels.shape[:2])
    return np.frombuffer(tokens, np.float16).reshape(rows, columns, -1)


def serialise_backbone(config: BackboneConfig) -> bytes:
    """Return the ONNX model of `config`. The weights are downloaded if necessary."""
    fetch_weights(config.weights)  # A cached graph does not excuse missing or wrong weights.

    def build_from_weights() -> bytes:
        from mixdet.backbone.graph import trace_backbone
        from mixdet.graph.tensor import Tensor, build_model

        pixels = Tensor(np.uint8, (None, None, 3))
        tokens = trace_backbone(config, pixels)
        model = build_model({"pixels": pixels}, {"tokens": tokens}, is_compact=config.is_compact)
        return model.SerializeToString()

    return get_user_cache().get_or_compute(_compute_model_key(config), build_from_weights)


@cache
def _compute_model_key(config: BackboneConfig) -> str:
    """Return a hash of all but the pixels that tokens depend on. CPUs differ in rounding."""
    machine = version("onnxruntime"), get_host_cpu_name()
    return compute_digest([astuple(config), compute_code_version(__name__), machine])


@lru_cache(maxsize=4)
def _get_graph(config: BackboneConfig) -> Graph:
    return Graph(serialise_backbone, config)
