"""Traced graphs against numpy, with dynamic shapes."""

import numpy as np
import onnx
import onnxruntime
import pytest

from mixdet.graph.tensor import Tensor, build_model

FUNCTIONS = {
    "index": lambda xp, x: x[..., None, -1] + x[0, 1:, 0][:1],
    "strided slice": lambda xp, x: x[1::2, :-1, -2:],
    "dynamic slice": lambda xp, x: x[: x.shape[0] // 2],
    "reflected": lambda xp, x: np.float32([1, 2, 3]) - 0.5**x * 2,
    "reshape": lambda xp, x: xp.reshape(xp.permute_dims(x, (1, 0, 2)), (x.shape[1], -1)),
    "reductions": lambda xp, x: xp.mean(x, axis=(0, -1), keepdims=True) - xp.max(x) + xp.sum(x),
    "selection": lambda xp, x: xp.take(x, xp.nonzero(x[:, 0, 0] > 0)[0], axis=0),
    "stack": lambda xp, x: xp.stack([xp.flip(x, axis=1), xp.clip(x, 0, 1)], axis=-1),
    "range": lambda xp, x: xp.log2(xp.arange(x.shape[1], dtype=xp.float32) + 1),
}


def run_model(model, array):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": array})[0]


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_traced_function_matches_numpy(function):
    x = Tensor(np.float32, (None, None, 3))
    model = build_model({"x": x}, {"y": function(x.__array_namespace__(), x)})
    for shape in (2, 2, 3), (7, 4, 3):
        array = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(run_model(model, array), function(np, array), atol=1e-5)


def test_compact_model_halves_large_constants():
    x, matrix = Tensor(np.float32, (None, 400)), np.random.default_rng(0).random((400, 400))
    compact, full = (build_model({"x": x}, {"y": x @ matrix}, is_compact=c) for c in (True, False))
    assert compact.ByteSize() < 0.51 * full.ByteSize()
    identity = np.eye(400, dtype=np.float32)
    np.testing.assert_allclose(run_model(compact, identity), matrix, atol=5e-4)


def test_branch_on_tensor_is_an_error():
    with pytest.raises(TypeError, match="unknown"):
        bool(Tensor(np.float32, ()) > 0)
