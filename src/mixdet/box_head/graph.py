"""The box head's inference as ONNX graphs of standard operators.

Detection runs each stage as a graph of its own, so that tokens can be cached, and models can share
the backbone. Export traces the same stages into one graph.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mixdet.box_head import primitives
from mixdet.box_head.descriptors import DESCRIPTOR_LENGTH, describe_boxes, embed_boxes
from mixdet.box_head.layers import apply_linear, get_grid_size
from mixdet.box_head.model import BoxHead, Classifier
from mixdet.box_head.proposals import BoxProposals, propose_boxes
from mixdet.box_head.sampling import PIXELS_PER_TOKEN, build_mipmap
from mixdet.box_head.scoring import score_proposals, suppress_candidates
from mixdet.box_head.tiling import compute_grid_size
from mixdet.graph import array_api as xp
from mixdet.graph.tensor import END, Tensor, apply_op, build_model
from mixdet.modeling.mixture import Mixture

type Values = Mapping[str, Tensor]


def trace_preprocessing(head: BoxHead, image: Tensor) -> dict[str, Tensor]:
    """Return the (height, width, 3) uint8 `image` as the `pixels` of its token grid."""
    image_size = get_grid_size(image)
    size = xp.astype(
        compute_grid_size(image_size, xp.asarray(head.token_count, xp.float32)), xp.int64
    )
    shape = xp.concat([[1], xp.flip(size, 0) * PIXELS_PER_TOKEN, [3]])
    resized = apply_op(
        "Resize",
        image[None],
        None,
        None,
        shape,
        mode="linear",
        antialias=1,
        shape=(1, None, None, 3),
    )
    return {"pixels": resized[0], "image_size": image_size}


def trace_description(head: BoxHead, values: Values) -> dict[str, Tensor]:
    """Return the proposals of `pixels` and `tokens`, with no NMS stricter than `iou`, and the
    `descriptors` and `embeddings` of those boxes followed by any `extra_boxes`."""
    parameters = {name: xp.asarray(array, xp.float32) for name, array in head.parameters.items()}
    tokens, mipmap = xp.astype(values["tokens"], xp.float32), build_mipmap(values["pixels"])
    proposals = propose_boxes(parameters, tokens, mipmap, head.proposal_config, values["iou"])
    boxes = proposals.boxes
    boxes = xp.concat([boxes, values["extra_boxes"]]) if "extra_boxes" in values else boxes
    projected = apply_linear(parameters, "projection", tokens)
    return {
        "descriptors": describe_boxes(projected, mipmap, boxes, colour=head.colour),
        "embeddings": embed_boxes(tokens[..., -head.embedding_width :], boxes),
        "grid_size": get_grid_size(tokens),
        **{f"proposed_{name}": column for name, column in proposals._asdict().items()},
    }


def trace_scoring(head: BoxHead, mixtures: Sequence[Mixture], values: Values) -> dict[str, Tensor]:
    """Return the candidates among the proposals, and the detections without parts that each class's
    NMS at `iou` keeps, in the image's pixels."""
    proposals = BoxProposals(*(values[f"proposed_{name}"] for name in BoxProposals._fields))
    classifier = Classifier(*map(xp.asarray, Classifier.from_mixtures(mixtures, head.rivals)))
    candidates = score_proposals(classifier, proposals, values["descriptors"], values["embeddings"])
    weights = xp.asarray([m.get_calibration_weights(parts=False) for m in mixtures], xp.float32)
    kept = suppress_candidates(candidates, weights, values["grid_size"], values["iou"])
    return {
        "boxes": kept.scale_boxes(values["grid_size"], values["image_size"]),
        "scores": kept.confidences,
        "class_indices": kept.class_indices,
        **{f"candidate_{name}": column for name, column in candidates._asdict().items()},
    }


def serialise_preprocessing(head: BoxHead) -> bytes:
    image = Tensor(np.uint8, (None, None, 3))
    return build_model({"image": image}, trace_preprocessing(head, image)).SerializeToString()


def serialise_description(head: BoxHead) -> bytes:
    inputs = {
        "pixels": Tensor(np.uint8, (None, None, 3)),
        "tokens": Tensor(np.float16, (None, None, len(head.parameters["input.weight"]))),
        "iou": Tensor(np.float32, ()),
        "extra_boxes": Tensor(np.float32, (None, 4)),
    }
    return build_model(inputs, trace_description(head, inputs)).SerializeToString()


def serialise_scoring(head: BoxHead, mixtures: Sequence[Mixture]) -> bytes:
    shapes = {
        "proposed_boxes": (None, 4),
        "proposed_objectness": (None,),
        "proposed_iou_logits": (None,),
        "descriptors": (None, DESCRIPTOR_LENGTH),
        "embeddings": (None, head.embedding_width),
        "grid_size": (2,),
        "image_size": (2,),
        "iou": (),
    }
    inputs = {name: Tensor(np.float32, shape) for name, shape in shapes.items()}
    return build_model(inputs, trace_scoring(head, mixtures, inputs)).SerializeToString()


@primitives.select_by_nms.register
def _select_by_nms(boxes: Tensor, scores: Tensor, iou: Tensor) -> Tensor:
    return apply_op("NonMaxSuppression", boxes[None], scores[None, None], [END], iou[None])[:, 2]


@primitives.compute_log_sigmoid.register
def _compute_log_sigmoid(x: Tensor) -> Tensor:
    return -apply_op("Softplus", -x)


@primitives.compute_softmax.register
def _compute_softmax(logits: Tensor) -> Tensor:
    return apply_op("Softmax", logits)


@primitives.apply_relu.register
def _apply_relu(x: Tensor) -> Tensor:
    return apply_op("Relu", x)


@primitives.convolve.register
def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor, kernel_shape: tuple[int, int], dilation: int
) -> Tensor:
    kernel = xp.permute_dims(xp.reshape(weight, (*kernel_shape, -1, weight.shape[1])), (3, 2, 0, 1))
    planes = xp.permute_dims(x if x.ndim == 4 else x[None], (0, 3, 1, 2))
    pads = [dilation * (side // 2) for side in kernel_shape] * 2
    planes = apply_op("Conv", planes, kernel, bias, dilations=[dilation] * 2, pads=pads)
    result = xp.permute_dims(planes, (0, 2, 3, 1))
    return result if x.ndim == 4 else apply_op("Squeeze", result, [0])
