"""A score on training images never passes as a held-out score."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from mixdet import Detector
from mixdet.cli.main import main
from mixdet.data.read import read_dataset
from mixdet.data.records import collect_positives
from mixdet.data.synthetic import write_scenes
from mixdet.evaluate.records import encode_image_digests
from mixdet.evaluate.summary import score_detector
from mixdet.features.settings import FeatureSettings
from mixdet.modeling.mixture import Mixture

STORED = {"threshold": 0.4, "ap": 0.643, "precision": 0.7, "recall": 0.5}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A dataset with 6 train and 4 val images, and no test split."""
    directory = tmp_path_factory.mktemp("leakage")
    write_scenes(directory, seed=0, train=6, val=4, test=0)
    return directory


@pytest.fixture(scope="module")
def records(data):
    return read_dataset(data).pictures


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(**metadata):
    training = {"held_out": STORED, "converged": True} | metadata
    filters = (np.zeros((6, 6, 32), np.float32),)
    mixture = Mixture("bird", filters, np.array([-2.0]), False, -1.0, 0.0, training)
    detector = Detector([mixture], FeatureSettings(levels_per_octave=1))
    detector.save("model.h5")
    return detector


def run_evaluate(data, *options):
    arguments = ["evaluate", str(data), "model.h5", "--cores", "1", *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("options", [[], ["--split", "val"]])
def test_evaluate_reports_stored_metrics_for_training_data(data, records, options, has_digests):
    size = {"pictures": len(records), "objects": len(collect_positives(records, "bird"))}
    save_model(
        data=size, **({"image_digests": encode_image_digests(records)} if has_digests else {})
    )
    summary = json.loads(run_evaluate(data, *options, "--json").stdout)
    assert (summary["mean_ap_all_points"], summary["recall"]) == (0.643, {"bird": 0.5})
    assert (summary["held_out"], summary["images"], summary["ap_coco"]) == (True, 0, None)
    stdout = run_evaluate(data, *options, "-o", "report.html").stdout
    for text in (stdout, Path("report.html").read_text(encoding="utf-8")):
        assert "0.643" in text
        assert "before refitting" in text


def test_evaluate_excludes_training_images(data, records):
    unseen = next(record for record in records if len(record.get_positives("bird")))
    save_model(image_digests=encode_image_digests(set(records) - {unseen}))
    result = run_evaluate(data, "--json")
    summary = json.loads(result.stdout)
    assert (summary["images"], summary["excluded_training_images"]) == (1, len(records) - 1)
    assert (summary["held_out"], summary["ap_all_points"]["bird"]) == (True, 0)
    assert "--threshold" not in result.stderr


@pytest.mark.parametrize("split", ["train", "all"])
def test_evaluate_marks_requested_training_images(data, records, split):
    save_model(image_digests=encode_image_digests(records))
    result = run_evaluate(data, "--split", split, "--json", "-o", "report.html")
    summary = json.loads(result.stdout)
    assert (summary["held_out"], summary["training_images"]) == (False, summary["images"])
    assert "NOT HELD OUT" in result.stderr
    assert "NOT HELD OUT" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("split", "exit_code"), [("train", 0), ("all", 1)])
def test_evaluate_min_map50_accepts_training_images_only_in_train(data, records, split, exit_code):
    save_model(image_digests=encode_image_digests(records))
    result = run_evaluate(data, "--split", split, "--min-map50", "0")
    assert result.exit_code == exit_code
    assert ("needs held-out images" in result.stderr) == bool(exit_code)


@pytest.mark.parametrize("option", ["--threshold", "--iou", "--min-map50"])
def test_evaluate_cannot_apply_options_to_stored_metrics(data, records, option):
    save_model(image_digests=encode_image_digests(records))
    result = run_evaluate(data, option, "0.2")
    assert result.exit_code == 1
    assert "mAP50 from training is 0.643" in result.stderr


def test_evaluate_cannot_apply_nms_options_to_stored_metrics(data, records):
    save_model(image_digests=encode_image_digests(records))
    assert "To score it, add a test split" in run_evaluate(data, "--agnostic-nms").stderr


def test_evaluate_with_unknown_training_images(data):
    save_model(data={"pictures": 5011, "objects": 306})
    result = run_evaluate(data, "--split", "val", "--json")
    assert json.loads(result.stdout)["held_out"] is None
    assert "not test images" in result.stderr


def test_score_detector_counts_training_images_under_other_names(records, caplog):
    detector = save_model(image_digests=encode_image_digests(records[:2]))
    copies = [replace(record, name=f"copy {record.name}", split="test") for record in records]
    summary = score_detector(detector, copies, cores=1)
    assert (summary.held_out, summary.training_images) == (False, 2)
    assert "not held out" in caplog.text
