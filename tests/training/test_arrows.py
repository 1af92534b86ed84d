"""The behaviour of newly trained models, on synthetic arrows."""

import math
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import mixdet
from mixdet import Detector, InputError
from mixdet.cli.main import main
from mixdet.data.read import read_dataset
from mixdet.evaluate.records import find_training_images
from mixdet.features.tiling import create_all_tiles
from mixdet.training.config import TrainingConfig


@pytest.fixture(scope="module")
def detector(arrows):
    return Detector.load(arrows.model)


@pytest.fixture
def create_scene(arrows):
    return lambda zoom=1, column_count=4, row_count=3: arrows.create_scene(
        np.random.default_rng(1), zoom, column_count, row_count
    )


@pytest.fixture
def compute_recall(arrows):
    return lambda detections, *ground_truth: (
        (arrows.compute_class_iou(detections, *ground_truth) > 0.5).any(axis=0).mean()
    )


def test_train_distinguishes_mirror_classes(detector, create_scene, compute_recall):
    image, *ground_truth = create_scene()
    detections = detector.detect(image)
    assert [mixture.mirrored for mixture in detector.mixtures] == [False, False]
    assert compute_recall(detections, *ground_truth) == 1
    assert len(detections) <= 12 + 1
    assert all(mixture.training["agnostic_nms"] for mixture in detector.mixtures)


@pytest.mark.parametrize("rank", [3, 12, -2])
def test_detect_threshold_truncates_ranked_confidences(detector, create_scene, rank):
    image, _, _ = create_scene()
    ranked = detector.detect(image, -math.inf, agnostic_nms=False)
    assert 0 < ranked.scores[-1] < 0.5 < ranked.scores[0] <= 1
    assert (np.diff(ranked.scores) <= 0).all()
    thresholded = detector.detect(
        image, ranked.scores[rank - 1 : rank + 1].mean(), agnostic_nms=False
    )
    np.testing.assert_allclose(thresholded.boxes, ranked.boxes[:rank], atol=0.01)
    np.testing.assert_allclose(thresholded.scores, ranked.scores[:rank], atol=1e-4)


def test_detect_box_refinement_improves_iou(arrows, detector, create_scene):
    image, *ground_truth = create_scene()
    unrefined_mixtures = [
        replace(mixture, refinement=replace(mixture.refinement, step_fraction=0))
        for mixture in detector.mixtures
    ]
    refined_iou, unrefined_iou = (
        arrows.compute_class_iou(candidate.detect(image), *ground_truth).max(axis=0).mean()
        for candidate in (detector, Detector(unrefined_mixtures, detector.features))
    )
    assert refined_iou > unrefined_iou + 0.02


def test_detect_half_size_objects(detector, create_scene, compute_recall):
    image, *ground_truth = create_scene(zoom=0.5)
    assert compute_recall(detector.detect(image), *ground_truth) > 0.8


def test_detect_min_size_finds_smaller_objects(
    arrows, detector, create_scene, compute_recall, tmp_path
):
    image, *ground_truth = create_scene(zoom=0.25, column_count=3, row_count=2)
    detections = detector.detect(image, min_size=16)
    assert (
        compute_recall(detector.detect(image), *ground_truth)
        < 0.4
        < 0.8
        < compute_recall(detections, *ground_truth)
    )

    Image.fromarray(image).save(tmp_path / "a.png")
    arguments = ["detect", str(arrows.model), str(tmp_path / "a.png"), "--min-size=16"]
    assert len(CliRunner().invoke(main, arguments).stdout.splitlines()) == 1 + len(detections)


@pytest.mark.parametrize("size", [0, 1, math.nan, math.inf])
def test_detect_rejects_invalid_min_size(detector, create_scene, size):
    with pytest.raises(InputError, match=r"min_size must be at least \d+ pixels"):
        detector.detect(create_scene()[0], min_size=size)


def test_detect_tiled_image_reports_each_object_once(arrows, detector, create_scene):
    image, *ground_truth = create_scene(column_count=7, row_count=5)
    tiled = Detector(detector.mixtures, replace(detector.features, max_megapixels=0.2))
    assert len(create_all_tiles(*image.shape[1::-1], tiled.features)) > 6
    whole, merged = (
        arrows.compute_class_iou(candidate.detect(image), *ground_truth) > 0.5
        for candidate in (detector, tiled)
    )
    assert whole.sum(axis=0).tolist() == merged.sum(axis=0).tolist() == [1] * 35
    assert len(merged) <= len(whole) + 2


def test_train_is_independent_of_cores_and_snakemake_profile(arrows, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("dry-run: true\nexecutor: nonesuch\n")
    monkeypatch.setenv("SNAKEMAKE_PROFILE", str(tmp_path))
    model = tmp_path / "model.h5"
    arguments = ["train", str(arrows.data), "-o", str(model), "--features=hog", "--cores=3"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    assert model.read_bytes() == arrows.model.read_bytes()


def test_train_negatives_halve_false_positives(
    arrows, detector, create_scene, compute_recall, tmp_path, capsys
):
    def create_striped_arrows(seed, **grid):
        image, _, boxes = arrows.create_scene(np.random.default_rng(seed), **grid)
        for left, top, right, bottom in boxes.astype(int):
            image[(top + bottom) // 2 - 2 : (top + bottom) // 2 + 3, left + 6 : right - 6] = 0
        return image

    for seed in range(8):
        Image.fromarray(create_striped_arrows(seed)).save(tmp_path / f"{seed}.png")
    shutil.copy(arrows.data / "images/train/0.png", tmp_path / "labelled.png")
    with_negatives = mixdet.train(arrows.data, classes=["left"], features="hog", negatives=tmp_path)
    assert with_negatives.mixtures[0].training["data"]["pictures"] == 24 + 9 + 8
    assert "False positives per object-free val image: " in capsys.readouterr().out
    models = detector.only("left"), with_negatives
    distractors = create_striped_arrows(9, column_count=4, row_count=3)
    before, after = (len(model.detect(distractors)) for model in models)
    assert after < before / 2
    image, *ground_truth = create_scene()
    before, after = (compute_recall(model.detect(image), *ground_truth) for model in models)
    assert after == before > 0


def test_train_uses_backbone_by_default_and_stores_weights_id(
    arrows, create_scene, compute_recall, tiny_backbone, tmp_path, monkeypatch
):
    small = partial(TrainingConfig, token_limits=(72, 72), dataset_tokens=0, epoch_limits=(25, 25))
    monkeypatch.setattr("mixdet.training.pipeline.TrainingConfig", small)
    trained = mixdet.train(arrows.data, tmp_path / "model.h5", quiet=True)
    loaded, (image, *ground_truth) = Detector.load(tmp_path / "model.h5"), create_scene(1, 2, 1)
    assert loaded.features.weights == tiny_backbone
    detections = loaded.detect(image)
    assert compute_recall(detections, *ground_truth) > 0.9
    np.testing.assert_equal(vars(detections), vars(trained.detect(image)))


def test_train_interrupted_in_test_scoring_fails_and_keeps_model(
    small_dataset, detector, monkeypatch
):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    boats = Detector([replace(detector.mixtures[0], label="boat")], detector.features)
    monkeypatch.setattr("mixdet.training.pipeline.fit_detector", lambda *_: (boats, None))
    monkeypatch.setattr("mixdet.training.pipeline.collect_class_results", lambda *_: ([], {}))
    monkeypatch.setattr("mixdet.training.pipeline._print_results", lambda *_: None)
    monkeypatch.setattr("mixdet.training.pipeline.score_detector", raise_interrupt)
    monkeypatch.setattr("mixdet.training.pipeline.render_training_report", lambda *_: "")
    result = CliRunner().invoke(
        main, ["train", str(small_dataset), "-o", "model.h5", "--features=hog"]
    )
    assert result.exit_code == 130
    assert "on 3 test images" in result.stderr
    assert Detector.load("model.h5").labels == ["boat"]


def test_train_small_mirror_classes_keep_labels_and_class_order(arrows, tmp_path):
    small = replace(arrows, directory=tmp_path)
    small.write_dataset(9, 3, class_names=("right", "unused", "left"))
    mixdet.train(small.data, small.model, features="hog", cores=1, quiet=True)
    detector = Detector.load(small.model)
    assert detector.labels == ["right", "left"]
    for mixture in detector.mixtures:
        assert mixture.training["class_names"] == ["right", "unused", "left"]
        assert not mixture.mirrored
    image, labels, boxes = arrows.create_scene(np.random.default_rng(1), 1, 4, 3)
    detections = detector.detect(image)
    assert (arrows.compute_class_iou(detections, labels, boxes) > 0.5).any(axis=0).all()
    opposite = [{"left": "right", "right": "left"}[label] for label in labels]
    assert not (arrows.compute_class_iou(detections, opposite, boxes) > 0.5).any()

    records = read_dataset(small.data).pictures
    unseen = replace(records[0], digest="0" * len(records[0].digest))
    assert find_training_images(detector.mixtures, [unseen, *records]) == set(records)
