"""The targets `detector` and `report`, and the backbone in the workflow."""

import csv
import io
import math
import re

import numpy as np
from threadpoolctl import threadpool_limits

import mixdet
from mixdet.data.records import load_index
from mixdet.evaluate.table import DetectionTable
from mixdet.experiments.stages.evaluation import load_detections
from mixdet.features.sources import StoredEncodedImages


def detect_test_split(detector, project) -> DetectionTable:
    return DetectionTable.from_detections(
        (record.name, detector.detect(record.path, -math.inf))
        for record in load_index(project.results / "index.h5", ["test"])
    )


def test_detector_target_matches_train(project):
    assert "weights" not in project.run_jobs(target="detector")
    actual = mixdet.Detector.load(project.results / "detector.h5")
    trained = mixdet.train(project.config["data"]["path"], classes=["bird"], features="hog")
    assert actual.mixtures[0].training["class_names"] == trained.mixtures[0].training["class_names"]
    table, expected = (detect_test_split(model, project) for model in (actual, trained))
    assert len(table.scores) > 3
    np.testing.assert_allclose(table.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(table.boxes, expected.boxes, atol=0.01)


def test_backbone_serves_grid_and_detector_with_one_download(project, tiny_backbone):
    project.config["features"] |= {"network": "dinov2"}
    output = project.run_workflow() + project.run_workflow(target="report")
    assert len(re.findall(r"log: \S+/weights\.log", output)) == 1

    tokens = StoredEncodedImages(project.results.glob("maps/*/*.h5"))
    records = load_index(project.results / "index.h5")
    assert {tokens(record).tokens.shape[2] for record in records} == {128}

    (row,) = csv.DictReader(io.StringIO(project.read_table()))
    model = project.directory / row["model"]
    mixture, detector = map(mixdet.Detector.load, (model, project.results / "detector.h5"))
    for loaded in (mixture, detector):
        assert loaded.inference.backbone[0] == tiny_backbone
    stored = load_detections(model.with_name("detections.h5"))
    with threadpool_limits(1):  # As in a job: more threads change the projection's rounding.
        expected = detect_test_split(mixture, project)
    assert len(stored.scores) > 3
    np.testing.assert_equal(vars(stored), vars(expected))
    assert "<h2>bird</h2>" in (project.results / "detector.html").read_text(encoding="utf-8")
