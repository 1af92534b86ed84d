"""The NMS options of `Detector`, for every kind of model."""

import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from mixdet import Detector, InputError
from mixdet.features.backbone_channels import BackboneChannels
from mixdet.features.hog import compute_hog
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.mixture import Mixture
from mixdet.ops.boxes import compute_iou

MODEL_DIRECTORY = Path(__file__).parent / "files"


def compute_max_iou(detections):
    return np.triu(compute_iou(detections.boxes, detections.boxes), 1).max(initial=0)


@pytest.fixture(scope="module")
def image(noise):
    return noise(160, 200)


@pytest.fixture(scope="module")
def detector(image):
    """Class "a" has two objects in `image`, with an IoU of 0.6, and "b" has the first of them."""
    patches = (compute_hog(image)[4:10, left : left + 8] for left in (7, 9))
    centred = [patch - patch.mean(axis=(0, 1)) for patch in patches]
    first, second = (weights / np.vdot(weights, weights) for weights in centred)
    mixture = Mixture("a", (first, second), np.array([0, -0.05]), False, 0.1, 0.7)
    rival = replace(mixture, label="b", filters=(first,), biases=np.array([-0.1]))
    return Detector([mixture, rival], FeatureSettings())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a", "b"]),
        ({"iou": 0.7}, ["a", "a", "b"]),
        ({"iou": np.float32(0.7), "agnostic_nms": np.True_}, ["a", "a"]),
        ({"agnostic_nms": True}, ["a"]),
        ({"agnostic_nms": True, "classes": ["b"]}, ["b"]),
        ({"agnostic_nms": True, "threshold": {"a": 2}}, ["b"]),
        ({"iou": 0.7, "max_detections": 2}, ["a", "a"]),
    ],
)
def test_detect_nms_options(detector, image, options, expected):
    assert detector.detect(image, **options).labels == expected
    assert next(detector.detect_many([image], cores=1, **options)).labels == expected


def test_detect_high_iou_keeps_overlapping_objects_across_tiles(detector, image):
    tiled = Detector(detector.mixtures[:1], FeatureSettings(max_megapixels=0.16))
    large = np.pad(image, ((0, 320), (0, 440), (0, 0)))
    min_size = tiled.min_sizes["a"]
    assert len(tiled.detect(large, min_size=min_size)) == 1
    assert compute_max_iou(tiled.detect(large, min_size=min_size, iou=0.7)) == pytest.approx(0.6)


@pytest.mark.parametrize("name", ["format1", "format1-parts", "format2-fine", "format3-colour"])
@pytest.mark.parametrize("magnification", [1, 2])
def test_detect_iou_bounds_overlap(image, name, magnification):
    stored = Detector.load(MODEL_DIRECTORY / f"{name}.h5")
    detector = Detector([replace(stored.mixtures[0], min_score=-9)], stored.features)
    min_size = max(detector.min_sizes.values()) / magnification
    low, high = (
        detector.detect(image[:64, :80], -math.inf, iou=iou, min_size=min_size, max_detections=500)
        for iou in (0.1, 0.8)
    )
    assert len(low) > 1
    assert compute_max_iou(low) <= 0.1
    assert 0.7 < compute_max_iou(high) <= 0.8


def test_detect_nms_options_with_refinement(tiny_backbone):
    stored = Detector.load(MODEL_DIRECTORY / "format4-finish.h5")
    backbone = stored.features.channels.find_extractor(BackboneChannels)
    features = stored.features.with_extractor(replace(backbone, sha256=tiny_backbone.sha256))
    mixture = stored.mixtures[0]
    detector = Detector([mixture, replace(mixture, label="copy")], features)
    image = np.full((128, 128, 3), 90, np.uint8)
    arrow = np.array([[0, 3], [5, 3], [5, 0], [10, 5], [5, 10], [5, 7], [0, 7]])
    cv2.fillPoly(image, [[-6, 6] * arrow + [90, 20]], (240, 220, 200))
    assert compute_max_iou(detector.detect(image, -math.inf)["copy"]) <= 0.5
    assert 0.5 < compute_max_iou(detector.detect(image, -math.inf, iou=0.99)["copy"]) <= 0.99

    detector.agnostic_nms = True
    assert detector.detect(image).labels == ["left"]
    assert compute_max_iou(detector.detect(image, -math.inf, agnostic_nms=True)) <= 0.5
    assert compute_max_iou(detector.detect(image, -math.inf, iou=0)) == 0
    assert 0 < detector.detect(image, -math.inf)["copy"].scores.max() <= 0.001


def test_agnostic_nms_default_survives_only_and_save(detector, image, tmp_path):
    mixtures = [replace(m, training={"agnostic_nms": True}) for m in detector.mixtures]
    Detector(mixtures, detector.features).only(["a", "b"]).save(tmp_path / "model.h5")
    loaded = Detector.load(tmp_path / "model.h5")
    assert loaded.only("b").agnostic_nms
    assert loaded.detect(image).labels == ["a"]
    assert loaded.detect(image, agnostic_nms=False).labels == ["a", "b"]

    loaded.agnostic_nms = False
    loaded.only("b").save(tmp_path / "model.h5")
    assert not Detector.load(tmp_path / "model.h5").agnostic_nms


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("iou", value) for value in (-0.1, 50, math.nan, "0.5", True)),
        *(("agnostic_nms", value) for value in ("false", 0.5)),
        *(("max_detections", value) for value in (0, 2.5, "3", True)),
    ],
)
def test_check_options_rejects_invalid_nms_option(detector, name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, got {value!r}"):
        detector.check_options(**{name: value})
