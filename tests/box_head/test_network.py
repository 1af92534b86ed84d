"""The layers against references, and one definition under numpy, JAX and ONNX."""

import jax
import numpy as np
import onnxruntime
import pytest
from scipy.ndimage import correlate

from mixdet.box_head import graph  # noqa: F401 (it registers the ONNX operators)
from mixdet.box_head.descriptors import PROJECTION_WIDTH, describe_boxes
from mixdet.box_head.layers import (
    apply_convolution,
    apply_linear,
    fold_cells,
    get_grid_size,
    unfold_cells,
)
from mixdet.box_head.network import (
    MAX_EDGE_OFFSET,
    MIN_BOX_SIDE,
    STEP_COUNT,
    constrain_boxes,
    decode_boxes,
    get_layer_shapes,
    refine_boxes,
    run_dense_head,
)
from mixdet.box_head.sampling import build_mipmap
from mixdet.graph.tensor import Tensor, build_model, convert_tensor

BOXES = np.array([[0.5, 1, 3, 3.5], [0, 0, 6, 5], [4.2, 2.1, 4.6, 2.7]], np.float32)


@pytest.fixture(scope="module")
def parameters():
    rng, values = np.random.default_rng(0), {}
    for name, shape in (get_layer_shapes(8) | {"projection": (8, PROJECTION_WIDTH)}).items():
        values[f"{name}.weight"] = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
        values[f"{name}.bias"] = 0.1 * rng.standard_normal(shape[1], np.float32)
    return values


@pytest.fixture(scope="module")
def inputs(noise):
    tokens = np.random.default_rng(1).standard_normal((5, 6, 8), np.float32)
    return {"tokens": tokens, "image": noise(80, 96), "boxes": BOXES}


def run_head(parameters, tokens, image, boxes):
    mipmap = build_mipmap(image)
    dense = run_dense_head(parameters, tokens, mipmap)
    refined = refine_boxes(parameters, dense.edge_features, mipmap, boxes)
    projected = apply_linear(parameters, "projection", tokens)
    return {
        "objectness": dense.objectness,
        "proposals": constrain_boxes(decode_boxes(dense), get_grid_size(tokens)),
        "refined": refined.boxes,
        "iou": refined.iou_logits,
        "descriptors": describe_boxes(projected, mipmap, boxes, colour=True),
    }


def assert_outputs_match(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert array.dtype == np.float32
        np.testing.assert_allclose(actual[name], array, atol=1e-3, err_msg=name)


def test_head_is_equal_under_jax(parameters, inputs):
    assert_outputs_match(jax.jit(run_head)(parameters, **inputs), run_head(parameters, **inputs))


def test_head_is_equal_in_onnx(parameters, inputs):
    arguments = {
        name: Tensor(array.dtype, [None] * (array.ndim - 1) + [array.shape[-1]])
        for name, array in inputs.items()
    }
    outputs = run_head({name: convert_tensor(a) for name, a in parameters.items()}, **arguments)
    model = build_model(arguments, outputs)
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(list(outputs), inputs)
    assert_outputs_match(dict(zip(outputs, actual, strict=True)), run_head(parameters, **inputs))


@pytest.mark.parametrize("dilation", [1, 2])
def test_apply_convolution_matches_scipy(dilation):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(5, 7)), rng.normal(size=(3, 3))
    dilated = np.zeros((2 * dilation + 1,) * 2)
    dilated[::dilation, ::dilation] = kernel
    layer = {"a.weight": kernel.reshape(9, 1), "a.bias": np.ones(1)}
    actual = apply_convolution(layer, "a", image[..., None], dilation)[..., 0]
    np.testing.assert_allclose(actual, correlate(image, dilated, mode="constant") + 1)


def test_unfold_cells_inverts_fold_cells():
    array = np.arange(4 * 6 * 3).reshape(4, 6, 3)
    np.testing.assert_array_equal(fold_cells(array, 2)[1, 2], array[2:4, 4:6].ravel())
    np.testing.assert_array_equal(unfold_cells(fold_cells(array, 2), 2), array)


def test_refine_boxes_last_step_moves_every_edge_inwards(parameters, inputs):
    embedding = np.zeros_like(parameters["step_embedding.weight"])
    embedding[-1] = 1e4 * parameters["steps.weight"][:, 0]
    unmixed = {f"profile{i}.weight": 0 * parameters["profile1.weight"] for i in (1, 2)}
    refined = run_head(parameters | unmixed | {"step_embedding.weight": embedding}, **inputs)
    sizes, offset = BOXES[:, 2:] - BOXES[:, :2], MAX_EDGE_OFFSET * (1 - 1 / STEP_COUNT)
    expected = BOXES + offset * np.hstack([sizes, -sizes])
    np.testing.assert_allclose(refined["refined"], expected, atol=1e-4)


def test_constrain_boxes_outside_and_inverted():
    boxes = constrain_boxes(np.array([[-1, -1, 9, 9], [7, 3, 8, 2]], np.float32), np.array([6, 5]))
    expected = [[0, 0, 6, 5], [6 - MIN_BOX_SIDE, 3, 6, 3 + MIN_BOX_SIDE]]
    np.testing.assert_allclose(boxes, expected, atol=1e-6)
