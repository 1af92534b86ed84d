"""DINOv2 (Oquab et al. 2023) as an ONNX graph of standard operators, in 8 bits or float32.

ONNX Runtime fuses each 8-bit product with its quantisation and scaling when it loads the graph.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from mixdet.backbone.config import BackboneConfig
from mixdet.backbone.weights import fetch_weights
from mixdet.errors import InputError
from mixdet.graph import array_api as xp
from mixdet.graph.tensor import Tensor, apply_multiple_output_op, apply_op

_HEAD_WIDTH = 64
_EPSILON = 1e-6
_PIXEL_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
_PIXEL_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
# Without VNNI, x86 adds two products of a byte and a weight in 16 bits: 2 * 255 * 64 just fits.
_MAX_WEIGHT = 64
_MIN_GELU, _GELU_OFFSET = -0.17, 32


def trace_backbone(config: BackboneConfig, pixels: Tensor) -> Tensor:
    """Return the (rows, columns, width * len(layers)) float16 tokens of uint8 RGB `pixels`, which
    is (height, width, 3) in whole patches. The weights are downloaded if necessary."""
    tensors, layers = load_file(path := fetch_weights(config.weights)), config.layers
    if not layers or any(f"encoder.layer.{n - 1}.norm1.bias" not in tensors for n in layers):
        raise InputError(f"{path}: not DINOv2 weights that have the layers {layers}")
    network, side = _Transformer(tensors), config.patch_size
    rows, columns = (length // side for length in pixels.shape[:2])
    patches = xp.permute_dims(xp.reshape(pixels, (rows, side, columns, 3 * side)), (0, 2, 1, 3))
    state = network.embed_patches(xp.reshape(patches, (-1, 3 * side**2)), rows, columns, side)
    outputs = {}
    for layer in range(max(layers)):
        # Quantising the first layer lowers the cosine similarity on flat regions to .86.
        network.use_float32 = layer == 0 or config.precision == "float32"
        state = state + network.compute_attention(state, f"encoder.layer.{layer}")
        state = state + network.compute_mlp(state, f"encoder.layer.{layer}")
        if layer + 1 in layers:
            normalised = network.apply_layer_norm(state, "layernorm")
            outputs[layer + 1] = xp.astype(normalised, xp.float16)
    tokens = xp.concat([outputs[layer] for layer in layers], axis=1)
    return xp.reshape(tokens[1:], (rows, columns, network.width * len(layers)))


class _Transformer:
    """The layers, on (1 + patches, width) states whose first token is the class token."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors
        self.width = tensors["embeddings.cls_token"].shape[-1]
        self.use_float32 = True

    def embed_patches(self, patches: Tensor, rows: Tensor, columns: Tensor, side: int) -> Tensor:
        """The bicubic resize of a patch from `side` to DINOv2's size is folded into the kernel."""
        kernel = self.tensors["embeddings.patch_embeddings.projection.weight"]
        identity = Image.fromarray(np.eye(side, dtype=np.float32))
        resize = np.asarray(identity.resize((side, kernel.shape[-1]), Image.Resampling.BICUBIC))
        kernel = (resize.T @ kernel @ resize).transpose(0, 2, 3, 1) / _PIXEL_STD
        bias = self.tensors["embeddings.patch_embeddings.projection.bias"]
        bias = bias - (kernel * _PIXEL_MEAN).sum(axis=(1, 2, 3))
        tokens = xp.astype(patches, xp.float32) @ kernel.reshape(self.width, -1).T
        positions = self.tensors["embeddings.position_embeddings"][0]
        tokens = tokens + self.resize_positions(positions[1:] + bias, rows, columns)
        return xp.concat([self.tensors["embeddings.cls_token"][0] + positions[0], tokens])

    def resize_positions(self, embeddings: np.ndarray, rows: Tensor, columns: Tensor) -> Tensor:
        """Resize bicubically with two matrix products, which is faster than per channel."""
        side = math.isqrt(len(embeddings))

        def compute_weights(length: Tensor) -> Tensor:
            identity, size = np.eye(side, dtype=np.float32), xp.stack([length, side])
            return apply_op("Resize", identity, None, None, size, mode="cubic", shape=(None, side))

        resized_rows = compute_weights(rows) @ embeddings.reshape(side, -1)
        resized = compute_weights(columns) @ xp.reshape(resized_rows, (-1, side, self.width))
        return xp.reshape(resized, (-1, self.width))

    def compute_attention(self, state: Tensor, layer: str) -> Tensor:
        normalised = self.apply_layer_norm(state, f"{layer}.norm1")

        def project_heads(name: str, order: list[int], gain: float = 1) -> list[Tensor]:
            matrix, bias = self.get_weights(f"{layer}.attention.attention.{name}")
            projected = self.apply_linear(normalised, gain * matrix, gain * bias)
            count = self.width // _HEAD_WIDTH
            heads = xp.permute_dims(xp.reshape(projected, (-1, count, _HEAD_WIDTH)), order)
            return [heads[index] for index in range(count)]

        # One head at a time, so that its scores stay in the CPU cache.
        queries = project_heads("query", [1, 0, 2], gain=_HEAD_WIDTH**-0.5)
        scores = map(self.compute_scores, queries, project_heads("key", [1, 2, 0]), strict=True)
        outputs = [
            apply_op("Softmax", score) @ values
            for score, values in zip(scores, project_heads("value", [1, 0, 2]), strict=True)
        ]
        output = self.fold_layer_scale(f"{layer}.attention.output.dense", f"{layer}.layer_scale1")
        return self.apply_linear(xp.concat(outputs, axis=1), *output)

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        if self.use_float32:
            return queries @ keys
        scale = xp.max(xp.abs(keys)) / _MAX_WEIGHT
        return _multiply_quantised(
            queries, apply_op("QuantizeLinear", keys, scale, np.int8(0)), scale
        )

    def compute_mlp(self, state: Tensor, layer: str) -> Tensor:
        normalised = self.apply_layer_norm(state, f"{layer}.norm2")
        hidden = self.apply_linear(normalised, *self.get_weights(f"{layer}.mlp.fc1"))
        hidden = apply_op("Gelu", hidden, approximate="tanh")
        apply_output = self.apply_linear if self.use_float32 else _apply_linear_after_gelu
        return apply_output(
            hidden, *self.fold_layer_scale(f"{layer}.mlp.fc2", f"{layer}.layer_scale2")
        )

    def apply_linear(self, x: Tensor, matrix: np.ndarray, bias: np.ndarray) -> Tensor:
        if self.use_float32:
            return apply_op("Gemm", x, matrix, bias)
        return _multiply_quantised(x, *_quantise_matrix(matrix)) + bias

    def apply_layer_norm(self, x: Tensor, name: str) -> Tensor:
        return apply_op("LayerNormalization", x, *self.get_weights(name), epsilon=_EPSILON)

    def get_weights(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self.tensors[f"{name}.weight"].T, self.tensors[f"{name}.bias"]

    def fold_layer_scale(self, name: str, layer_scale: str) -> tuple[np.ndarray, np.ndarray]:
        matrix, bias = self.get_weights(name)
        scale = self.tensors[f"{layer_scale}.lambda1"]
        return matrix * scale, bias * scale


def _multiply_quantised(x: Tensor, weights: Any, weight_scales: Any) -> Tensor:
    """Return float32 `x` times int8 `weights`, with `x` quantised to its own range."""
    quantised, scale, zero_point = apply_multiple_output_op("DynamicQuantizeLinear", 3, x)
    product = apply_op("MatMulInteger", quantised, weights, zero_point)
    return xp.astype(product, xp.float32) * (scale * weight_scales)


def _apply_linear_after_gelu(x: Tensor, matrix: np.ndarray, bias: np.ndarray) -> Tensor:
    """Quantise with one scale per token, because a few tokens are ten times larger."""
    scales = xp.maximum(xp.max(x, axis=1) / (255 - _GELU_OFFSET), -_MIN_GELU / _GELU_OFFSET)
    quantised = apply_op(
        "QuantizeLinear", x / scales[:, None], np.float32(1), np.uint8(_GELU_OFFSET)
    )
    weights, weight_scales = _quantise_matrix(matrix)
    product = apply_op("MatMulInteger", quantised, weights, np.uint8(_GELU_OFFSET))
    # This 1 is no constant, since ONNX Runtime only fuses a product of two scales.
    one = apply_op("Sign", xp.max(scales))
    return xp.astype(product, xp.float32) * (one * weight_scales) * scales[:, None] + bias


def _quantise_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` in int8, and the scale of each column."""
    scales = np.abs(matrix).max(axis=0).clip(1e-12) / _MAX_WEIGHT
    return np.rint(matrix / scales).astype(np.int8), scales
