"""mixdet export, on the stored box head of synthetic arrows and the tiny random backbone."""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

from mixdet import Detector, InputError
from mixdet.cli.main import main

FILES = Path(__file__).parents[1] / "files"
MODEL = FILES / "format5-box-head.h5"
OUTPUTS = ["boxes", "scores", "class_ids"]


@pytest.fixture
def scene():
    image = np.full((128, 256, 3), 90, np.uint8)
    arrow = np.array([[0, 3], [5, 3], [5, 0], [10, 5], [5, 10], [5, 7], [0, 7]])
    cv2.fillPoly(image, [8 * arrow + [20, 30], [-7, 7] * arrow + [220, 20]], (240, 220, 200))
    return image


def run_export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)


def assert_outputs_match(outputs, detections, tolerance=1e-4):
    boxes, scores, class_ids = outputs
    np.testing.assert_allclose(boxes, detections.boxes, atol=100 * tolerance)
    np.testing.assert_allclose(scores, detections.scores, atol=tolerance)
    assert class_ids.tolist() == detections.class_ids.tolist()


def test_export_equals_package_at_any_size(tiny_backbone, scene, noise, tmp_path):
    run_export(MODEL, "-o", path := tmp_path / "model.onnx")
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session, detector = onnxruntime.InferenceSession(path), Detector.load(MODEL)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == detector.class_names
    assert json.loads(metadata["thresholds"]) == detector.thresholds
    assert len(detector.detect(scene)) == 2
    enlarged, turned = scene.repeat(5, axis=0).repeat(5, axis=1), np.rot90(scene).copy()
    for image in scene, enlarged, turned, noise(1, 1), noise(3, 900), 0 * scene:
        assert_outputs_match(session.run(OUTPUTS, {"image": image}), detector.detect(image))


@pytest.mark.parametrize("agnostic_nms", [False, True])
def test_export_applies_threshold_and_nms(tiny_backbone, scene, tmp_path, agnostic_nms):
    stored = Detector.load(MODEL)
    detector = Detector([replace(m, min_score=-9.0) for m in stored.mixtures], stored.features)
    everything = detector.detect(scene, 0, agnostic_nms=False)
    threshold, detector.agnostic_nms = everything.scores[-2:].mean(), agnostic_nms
    detector.export(path := tmp_path / "model.onnx", threshold)
    expected = detector.detect(scene, threshold)
    assert (len(expected) < len(everything) - 1) == agnostic_nms
    assert_outputs_match(
        onnxruntime.InferenceSession(path).run(OUTPUTS, {"image": scene}), expected
    )


def test_export_with_flip_averaging(tiny_backbone, scene, tmp_path):
    stored = Detector.load(MODEL)
    detector = Detector(stored.mixtures, replace(stored.features, flip_averaging=True))
    detector.export(path := tmp_path / "model.onnx", 0.1)
    stored.export(single := tmp_path / "single.onnx")
    assert path.stat().st_size < 1.3 * single.stat().st_size
    session = onnxruntime.InferenceSession(path)
    for image in scene, 0 * scene:
        assert_outputs_match(session.run(OUTPUTS, {"image": image}), detector.detect(image, 0.1))
    assert len(detector.detect(scene, 0.1)) > 1


def test_export_of_subset_keeps_class_ids(tiny_backbone, scene, tmp_path):
    detector = Detector.load(MODEL).only("right")
    detector.export(path := tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(path).run(OUTPUTS, {"image": scene})
    assert outputs[2].tolist() == [1]
    assert_outputs_match(outputs, detector.detect(scene))


def test_export_float32_runs_in_reference_runtime(tiny_backbone, scene, tmp_path):
    run_export(MODEL, "-o", path := tmp_path / "model.onnx", "--precision", "float32")
    assert not any("Quantize" in node.op_type for node in onnx.load(path).graph.node)
    outputs = ReferenceEvaluator(str(path)).run(OUTPUTS, {"image": scene})
    assert_outputs_match(outputs, Detector.load(MODEL).detect(scene), 0.02)


def test_export_replaces_only_its_own_output(tiny_backbone, tmp_path):
    for _ in range(2):
        assert run_export(MODEL, "-o", tmp_path / "model.onnx", "--conf", "0.5").exit_code == 0
    (other := tmp_path / "model.h5").write_bytes(MODEL.read_bytes())
    assert run_export(other, "-o", other).exit_code == 1
    assert other.read_bytes() == MODEL.read_bytes()


def test_export_rejects_what_is_not_one_graph(tmp_path):
    path, detector = tmp_path / "model.onnx", Detector.load(MODEL)
    assert "scans a feature pyramid" in run_export("voc2007-hog", "-o", path).stderr
    assert "from 0 to 1" in run_export(MODEL, "-o", path, "--threshold", 50).stderr
    with pytest.raises(InputError, match=r"tiles\. Train on crops of 1/2\.5"):
        Detector(detector.mixtures, replace(detector.features, zoom=2.5)).export(path)
    with pytest.raises(InputError, match="precision must be int8 or float32, got 'half'"):
        detector.export(path, precision="half")
    assert not path.exists()


def test_detect_does_not_depend_on_threads_or_pickling(tiny_backbone, scene):
    detector = Detector.load(MODEL)
    expected = detector.detect(scene, -math.inf, cores=1)
    for other in detector, pickle.loads(pickle.dumps(detector)):
        actual = other.detect(scene, -math.inf, cores=3)
        assert_outputs_match((actual.boxes, actual.scores, actual.class_ids), expected)
    with pytest.raises(InputError, match="cores must be an integer of at least 1, got 0"):
        detector.detect(scene, cores=0)
