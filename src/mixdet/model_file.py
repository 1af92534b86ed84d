"""The model file: HDF5 after a text header that holds the format version and a checksum.

The header is an HDF5 user block, so any HDF5 tool opens the file. The codec tables here define the
stored keys, types and ranges for writing, reading and validation. Each table follows the field
order of its dataclass, so renaming a field does not change the file. See docs/models.md.
"""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mixdet.backbone.weights import DINOV2_SMALL, BackboneWeights
from mixdet.box_head.descriptors import (
    CELL_COUNT,
    CHANNEL_COUNT,
    DESCRIPTOR_LENGTH,
    PROJECTION_WIDTH,
)
from mixdet.box_head.model import BoxHead
from mixdet.box_head.network import get_layer_shapes
from mixdet.box_head.scoring import FEATURE_NAMES
from mixdet.errors import InputError
from mixdet.features.settings import BACKBONE_KEYS, FeatureSettings, decode_feature_settings
from mixdet.modeling.mixture import BoxRefiner, Mixture, Refinement
from mixdet.modeling.part_models import (
    ComponentGroups,
    KernelSVM,
    PartFilters,
    PartModel,
    PartRescorer,
    StructureKernel,
)
from mixdet.utils import hdf5
from mixdet.utils.files import write_atomically
from mixdet.utils.schema import (
    ANY_LENGTH,
    Codec,
    Indexed,
    JsonObject,
    Named,
    Numeric,
    Reference,
    Struct,
    Text,
    check_key,
    check_shape,
    decode_member,
    read_untrusted,
)

FORMAT = 5

_HEADER_BYTES = 512
_HEADER = re.compile(rb"mixdet model\nformat ([1-9]\d*)\nsha256 (\w+)\n")
_CLASS_ATTRIBUTES = ("label", "mirrored", "voting", "floor", "threshold")
_TRAINING_NUMBERS = "held_out/precision held_out/recall held_out/ap data/pictures data/objects"

# Sizes that the format fixes.
_HOG_CHANNELS = 32
_COLOUR_CHANNELS = 8
_PART_SHAPE = (6, 6, _HOG_CHANNELS)
_PART_LENGTH = 6 * 6 * _HOG_CHANNELS
_MAX_DISPLACEMENT_BYTE = 60
_DINOV2_SMALL_WIDTH = 384
# The input widths of each network of `edges/N`, without and with a backbone.
_REFINER_INPUTS = {"mover": (128, 416), "judge": (132, 420)}

_BOOL = Numeric(np.bool)
_FLOAT = Numeric(np.floating)
_NON_NEGATIVE = Numeric(np.floating, (), 0)
_VECTOR = Numeric(np.floating, (ANY_LENGTH,))
_MATRIX = Numeric(np.floating, (ANY_LENGTH, ANY_LENGTH))
_FILTER_SIDE = range(1, 129)
_PART_COUNT = range(1, 65)

_SCALES = {
    "levels_per_octave": Numeric(np.int64, (), 1, 64),
    "scale": Numeric(np.floating, (), 1e-3, 16),
    "max_megapixels": Numeric(np.floating, (), 0.01, 1000),
}
_REFINERS = Indexed(Struct(BoxRefiner, {"mover": Indexed(_MATRIX), "judge": Indexed(_MATRIX)}))
_PARTS = Struct(
    PartFilters,
    {
        "filters": Numeric(np.float32, (_PART_COUNT, *_PART_SHAPE)),
        "anchors": Numeric(np.int64, (_PART_COUNT, 2), -256, 256),
        "costs": Numeric(np.floating, (_PART_COUNT, 2, 3)),
    },
)
_PART_MODEL = Struct(
    PartModel, {"parts": _PARTS, "weights": _VECTOR, "bias": _FLOAT, "box_weights": _MATRIX}
)
_STRUCTURE_KERNEL = Struct(
    StructureKernel,
    {
        "base": Text("linear|poly|rbf"),
        "degree": Numeric(np.int64, (), 1, 64),
        "delta": _NON_NEGATIVE,
        "spatial": _NON_NEGATIVE,
        "gamma": _NON_NEGATIVE,
        "part_weights": _VECTOR,
        "centre": Numeric(np.uint8, (ANY_LENGTH,), 0, 255),
        "spreads": Numeric(np.floating, (ANY_LENGTH,), 1e-6),
    },
)
_KERNEL_SVM = Struct(
    KernelSVM,
    {
        "kernel": _STRUCTURE_KERNEL,
        "support": Numeric(np.uint8, (ANY_LENGTH, ANY_LENGTH), 0, 255),
        "coefficients": _VECTOR,
        "bias": _FLOAT,
    },
)
_COMPONENT_GROUPS = Struct(
    ComponentGroups,
    {"leaders": Numeric(np.int64, (ANY_LENGTH,), 0), "turned": Numeric(np.bool, (ANY_LENGTH,))},
)
_PART_RESCORER = Struct(
    PartRescorer,
    {
        "pools": _COMPONENT_GROUPS,
        "part_models": Indexed(_PART_MODEL, sparse=True),
        "svms": Indexed(_KERNEL_SVM, sparse=True),
        "multiscale": _BOOL,
        "least": _FLOAT,
        "most": Numeric(np.int64, (), 0),
        "gain": _FLOAT,
        "neutral": _FLOAT,
        "threshold": _FLOAT,
        "training": JsonObject(),
    },
    optional=True,
)
_BOX_HEAD = Struct(
    BoxHead,
    {
        "backbone": Struct(BackboneWeights, BACKBONE_KEYS),
        "layers": Numeric(np.int64, (range(1, 65),), 1, 64),
        "token_count": Numeric(np.int64, (), 16, 4096),
        "zoom": Numeric(np.floating, (), 1, 1000),
        "image_side": Numeric(np.floating, (), 1, 1e6),
        "colour": _BOOL,
        "parameters": Named(Numeric(np.float32, None)),
        "rivals": Numeric(np.float32, (ANY_LENGTH, DESCRIPTOR_LENGTH + 1)),
        "refinement_count": Numeric(np.int64, (), 0, 4),
        "unlikely_count": Numeric(np.int64, (), 1, 1000),
        "flip_averaging": _BOOL,
    },
)


def _create_classes_codec(refiners: Sequence[BoxRefiner]) -> Indexed:
    """Return the codec of the group `classes`, whose entries refer to `refiners` by index."""
    refinement: dict[str, Codec] = {
        "edges": Reference(refiners),
        "maps": _MATRIX,
        "small": Numeric(np.floating, (), 1e-3),
        "least": _FLOAT,
        "share": Numeric(np.floating, (), 0, 2),
        "weights": Numeric(np.floating, (range(1, 3), 11)),
    }
    mixture: dict[str, Codec] = {
        "label": Text(),
        "filters": Indexed(Numeric(np.float32, (_FILTER_SIDE, _FILTER_SIDE, ANY_LENGTH))),
        "biases": _VECTOR,
        "mirrored": _BOOL,
        "floor": _FLOAT,
        "threshold": _FLOAT,
        "training": JsonObject(),
        "second_stage": _PART_RESCORER,
        "voting": _BOOL,
        "finish": Struct(Refinement, refinement, optional=True),
        "box_calibration": Numeric(np.floating, (range(1, 3), len(FEATURE_NAMES)), optional=True),
        "box_weights": Numeric(np.float32, (DESCRIPTOR_LENGTH + 3, 4), optional=True),
        "prototype": Numeric(np.float32, (ANY_LENGTH,), optional=True),
    }
    return Indexed(Struct(Mixture, mixture))


def write_model(
    path: Path,
    mixtures: Sequence[Mixture],
    features: FeatureSettings | BoxHead,
    dtype: type = np.float32,
) -> None:
    """Write `mixtures` and their `features` to `path`, with filters and layers as `dtype`."""
    refiners = list(
        dict.fromkeys(mixture.refinement.refiner for mixture in mixtures if mixture.refinement)
    )
    body = io.BytesIO()
    with h5py.File(body, "w") as file:
        file.attrs.update(hdf5.provenance, kind="model")
        if isinstance(features, BoxHead):
            parameters: dict[str, Any] = {
                name: array.astype(dtype) for name, array in features.parameters.items()
            }
            head = _BOX_HEAD.encode_value(replace(features, parameters=parameters))
            hdf5.write_group(file, {"box_head": head})
        else:
            features.write_to_hdf5(file)
        if refiners:
            hdf5.write_group(file, {"edges": _REFINERS.encode_value(refiners)})
        classes = file.create_group("classes")
        for index, stored in _create_classes_codec(refiners).encode_value(mixtures).items():
            stored["filters"] = {k: array.astype(dtype) for k, array in stored["filters"].items()}
            group = classes.create_group(index)
            group.attrs.update({name: stored.pop(name) for name in _CLASS_ATTRIBUTES})
            hdf5.write_group(group, stored)
    checksum = hashlib.sha256(body.getvalue()).hexdigest()
    header = f"mixdet model\nformat {FORMAT}\nsha256 {checksum}\n".encode()
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(header.ljust(_HEADER_BYTES, b"\0") + body.getvalue())


def read_model(path: Path, *, is_detector: bool = False) -> tuple[list[Mixture], Any]:
    """Return the mixtures in `path`, and their `FeatureSettings` or their `BoxHead`.

    An invalid file raises an InputError that names the key. With `is_detector`, labels must be
    unique and there must be at least one. A training checkpoint has either no mixture or two of
    the same class.
    """
    with path.open("rb") as file:
        if not (header := _HEADER.match(file.read(_HEADER_BYTES))):
            raise InputError(f"{path}: not a mixdet model file")
        if (version := int(header[1])) > FORMAT:
            raise InputError(
                f"{path}: has model format {version}, but this version of mixdet reads formats 1 "
                f"to {FORMAT}; upgrade mixdet"
            )
        body = file.read()
    if hashlib.sha256(body).hexdigest().encode() != header[2]:
        raise InputError(f"{path}: damaged or incomplete (its checksum does not match)")
    try:
        mixtures, features = _decode_model(read_untrusted(body), version)
        if is_detector:
            check_key(mixtures, "/classes", "is empty")
            _check_unique("/classes", [mixture.label for mixture in mixtures])
    except InputError as error:
        raise InputError(f"{path}: invalid model file: {error}") from error
    return mixtures, features


def _decode_model(stored: dict[str, Any], version: int) -> tuple[list[Mixture], Any]:
    features: FeatureSettings | BoxHead
    if "box_head" in stored:
        features, channel_count, token_width = _decode_box_head(stored), CHANNEL_COUNT, 0
    else:
        features, token_width = _decode_scanner_settings(stored, version)
        channel_count = features.channels.channel_count
    refiners = _REFINERS.decode_value(stored.get("edges", {}), "/edges")
    for index, refiner in stored.get("edges", {}).items():
        for name, input_widths in _REFINER_INPUTS.items():
            _check_layers(f"/edges/{index}/{name}", refiner[name], input_widths[token_width > 0])
    mixtures = list(decode_member(_create_classes_codec(refiners), stored, "", "classes"))
    for index, mixture in enumerate(mixtures):
        key = f"/classes/{index}"
        _check_class(key, stored["classes"][str(index)], channel_count, token_width)
        if isinstance(features, BoxHead):
            _check_box_class(key, stored["classes"][str(index)], mixture.training, features)
        else:
            check_key(mixture.box_calibration is None, f"{key}/box_calibration", "needs /box_head")
        _check_training(f"{key}/training", mixture.training)
        # Python scalars, so that float32 scores are not promoted to float64.
        mixture = replace(
            mixture, min_score=float(mixture.min_score), threshold=float(mixture.threshold)
        )
        mirrored, voting = bool(mixture.mirrored), bool(mixture.voting)
        mixtures[index] = replace(mixture, mirrored=mirrored, voting=voting)
    return mixtures, features


def _decode_scanner_settings(stored: dict[str, Any], version: int) -> tuple[FeatureSettings, int]:
    """Return a scanned model's settings, and the length of its tokens: 0 without a backbone."""
    settings = decode_member(JsonObject(), stored, "", "features")
    for name, codec in _SCALES.items():
        decode_member(codec, settings, "/features", name)
    if version < 4:
        _upgrade_legacy_format(stored, settings)
    features = decode_feature_settings(settings, stored.get("groups"))
    has_backbone = "learnt" in settings["channels"]
    return features, _get_token_width(stored["groups"]["learnt"]) if has_backbone else 0


def _decode_box_head(stored: dict[str, Any]) -> BoxHead:
    head, key = decode_member(_BOX_HEAD, stored, "", "box_head"), "/box_head/parameters"
    token_width = len(decode_member(_MATRIX, head.parameters, key, "input.weight"))
    if head.weights.sha256 == DINOV2_SMALL.sha256:
        token_width = len(head.layers) * _DINOV2_SMALL_WIDTH
        decode_member(Numeric(np.int64, None, 1, 12), stored["box_head"], "/box_head", "layers")
    shapes = get_layer_shapes(token_width) | {"projection": (token_width, PROJECTION_WIDTH)}
    for name, shape in shapes.items():
        decode_member(Numeric(np.float32, shape), head.parameters, key, f"{name}.weight")
        decode_member(Numeric(np.float32, shape[1:]), head.parameters, key, f"{name}.bias")
    return replace(head, token_count=int(head.token_count), colour=bool(head.colour))


def _check_box_class(
    key: str, stored: dict[str, Any], training: dict[str, Any], head: BoxHead
) -> None:
    for index, weights in stored["filters"].items():
        check_shape(f"{key}/filters/{index}", weights, (CELL_COUNT, CELL_COUNT, CHANNEL_COUNT))
    check_key("box_weights" in stored, f"{key}/box_weights", "is missing")
    decode_member(Numeric(np.float32, (head.embedding_width + 1,)), stored, key, "prototype")
    check_key("finish" not in stored, f"{key}/finish", "cannot be used with /box_head")
    shape = 1 + ("second_stage" in stored), len(FEATURE_NAMES)
    decode_member(Numeric(np.floating, shape), stored, key, "box_calibration")
    decode_member(Numeric(np.floating, (), 0.1, 1e4), training, f"{key}/training", "min_tokens")


def _upgrade_legacy_format(stored: dict[str, Any], settings: dict[str, Any]) -> None:
    """Add the keys that formats 1 to 3 lack. Channels beyond HOG and colour are fine HOG."""
    has_colour, has_fine_hog = bool(settings.get("colour")), False
    try:
        for entry in stored["classes"].values():
            entry.setdefault("voting", False)
            indices = np.arange(len(entry["filters"]))
            groups = {"leaders": indices, "turned": np.zeros(len(indices), bool)}
            entry.get("second_stage", {}).setdefault("pools", groups)
            channel_count = entry["filters"]["0"].shape[2]
            has_fine_hog |= channel_count > _HOG_CHANNELS + has_colour * _COLOUR_CHANNELS
    except KeyError, AttributeError, TypeError, IndexError:
        pass  # Decoding reports the malformed key by name.
    settings["channels"] = ["hog", *["quarters"] * has_fine_hog, *["colour"] * has_colour]
    sharp = settings.get("sharp_quarters", False)
    stored["groups"] = {"hog": {}, "quarters": {"sharp": sharp}, "colour": {}}


def _get_token_width(backbone: dict[str, Any]) -> int:
    """Return the length of the backbone's tokens, after checking its arrays against it."""
    layer_count, token_width = len(backbone["layers"]), len(backbone["projection"]) - 1
    if backbone["sha256"] == DINOV2_SMALL.sha256:
        token_width = layer_count * _DINOV2_SMALL_WIDTH
        layers = Numeric(np.int64, (layer_count,), 1, 12)
        decode_member(layers, backbone, "/groups/learnt", "layers")
    is_valid = token_width > 0 and token_width % (64 * layer_count) == 0
    message = f"must have 1 + a multiple of {64 * layer_count} rows, got {token_width + 1}"
    check_key(is_valid, "/groups/learnt/projection", message)
    for name in ("projection", "sizer"):
        check_shape(f"/groups/learnt/{name}", backbone[name], (token_width + 1, ANY_LENGTH))
    return token_width


def _check_layers(key: str, layers: dict[str, np.ndarray], input_width: int) -> None:
    """Check that a perceptron's `layers` chain from `input_width` inputs to one output."""
    check_key(layers, key, "is empty")
    hidden_widths = [layers[str(index)].shape[1] for index in range(len(layers) - 1)]
    for index, (inputs, outputs) in enumerate(pairwise([input_width, *hidden_widths, 1])):
        check_shape(f"{key}/{index}", layers[str(index)], (inputs + 1, outputs))


def _check_class(key: str, stored: dict[str, Any], channel_count: int, token_width: int) -> None:
    filters = stored["filters"]
    check_key(filters, f"{key}/filters", "is empty")
    check_shape(f"{key}/biases", stored["biases"], (len(filters),))
    for index, weights in filters.items():
        check_shape(f"{key}/filters/{index}", weights, (*weights.shape[:2], channel_count))
    if rescorer := stored.get("second_stage"):
        _check_part_rescorer(f"{key}/second_stage", rescorer, filters)
    if refinement := stored.get("finish"):
        head_shape = (token_width + 1, 14) if token_width else (0, ANY_LENGTH)
        check_shape(f"{key}/finish/maps", refinement["maps"], head_shape)
        if rescorer:
            check_shape(f"{key}/finish/weights", refinement["weights"], (2, 11))


def _check_part_rescorer(key: str, stored: dict[str, Any], filters: dict[str, np.ndarray]) -> None:
    """Check the sizes and indices that compiled kernels use without bounds checks."""
    groups, component_count = stored["pools"], len(filters)
    representatives = Numeric(np.int64, (component_count,), 0, component_count - 1)
    decode_member(representatives, groups, f"{key}/pools", "leaders")
    check_shape(f"{key}/pools/turned", groups["turned"], (component_count,))
    for index in stored["svms"]:
        check_key(index in stored["part_models"], f"{key}/part_models/{index}", "is missing")
    for index, model in stored["part_models"].items():
        model_key, svm_key = f"{key}/part_models/{index}", f"{key}/svms/{index}"
        check_key(index in filters, model_key, f"must have an index below {component_count}")
        part_count, (rows, columns, _) = len(model["parts"]["filters"]), filters[index].shape
        root_length = (rows + 2) * (columns + 2) * _HOG_CHANNELS
        length = part_count * (_PART_LENGTH + 6) + root_length
        check_shape(f"{model_key}/parts/anchors", model["parts"]["anchors"], (part_count, 2))
        check_shape(f"{model_key}/parts/costs", model["parts"]["costs"], (part_count, 2, 3))
        check_shape(f"{model_key}/weights", model["weights"], (length,))
        check_shape(f"{model_key}/box_weights", model["box_weights"], (root_length + 1, 4))
        if svm := stored["svms"].get(index):
            kernel, support = svm["kernel"], svm["support"]
            check_shape(f"{svm_key}/support", support, (ANY_LENGTH, length))
            check_shape(f"{svm_key}/coefficients", svm["coefficients"], (len(support),))
            check_shape(f"{svm_key}/kernel/part_weights", kernel["part_weights"], (part_count,))
            check_shape(f"{svm_key}/kernel/centre", kernel["centre"], (length,))
            check_shape(f"{svm_key}/kernel/spreads", kernel["spreads"], (part_count + 1,))
            # The part displacements of support vectors index a lookup table.
            encoded = support[:, part_count * _PART_LENGTH : -root_length]
            largest = encoded.reshape(len(support), part_count, 2, 3)[:, :, 1].max(initial=0)
            message = f"must have displacements of at most {_MAX_DISPLACEMENT_BYTE}, got {largest}"
            check_key(largest <= _MAX_DISPLACEMENT_BYTE, f"{svm_key}/support", message)


def _check_training(key: str, training: dict[str, Any]) -> None:
    """Check the entries of the `training` JSON that commands read."""
    types = {
        "class_names": list,
        "image_digests": str,
        "held_out": dict,
        "data": dict,
        "agnostic_nms": bool,
    }
    for name, json_type in types.items():
        is_valid = isinstance(training.get(name, json_type()), json_type)
        check_key(is_valid, f"{key}/{name}", f"must be a {json_type.__name__}")
    names_key, class_names = f"{key}/class_names", training.get("class_names", [])
    _check_unique(names_key, [Text().decode_value(name, names_key) for name in class_names])
    for path in _TRAINING_NUMBERS.split():
        section, name = path.split("/")
        value = training.get(section, {}).get(name)
        is_valid = isinstance(value, (int if section == "data" else int | float) | None)
        check_key(is_valid, f"{key}/{path}", f"must be a number or null, got {value!r:.80}")


def _check_unique(key: str, labels: Sequence[str]) -> None:
    duplicates = [label for label, count in Counter(labels).items() if count > 1]
    check_key(not duplicates, key, f"has duplicate labels {duplicates}")
