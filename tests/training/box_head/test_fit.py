"""A box head on synthetic arrows, with the tiny random backbone and a small token grid."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from mixdet import Detector, InputError
from mixdet.ops.boxes import compute_iou
from mixdet.training.config import TrainingConfig
from mixdet.training.executor import ProgressExecutor
from mixdet.training.fit import fit_detector
from mixdet.training.report import collect_class_results, render_training_report
from mixdet.training.task import create_task

CONFIG = TrainingConfig(token_limits=(72, 72), dataset_tokens=72 * 33 * 4, epoch_limits=(8, 8))


def test_fit_detector_end_to_end(arrows, tiny_backbone, tmp_path):
    """One test, since compiling and training are slow and workers do not share fixtures."""
    plan = create_task(arrows.data, CONFIG).plan
    detector, val_detections = fit_detector(plan, tmp_path / "a", ProgressExecutor(1))
    check_detections(arrows, detector)
    check_options(arrows, detector, tmp_path)
    page = render_training_report(*collect_class_results(detector, plan), val_detections)
    assert "<h2>left</h2>" in page
    assert [mixture.training["flip"] for mixture in detector.mixtures] == [False, False]
    assert all(mixture.converged and len(mixture.filters) > 1 for mixture in detector.mixtures)

    def interrupt_training(step, fraction):
        if step == "Training the box head" and fraction > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_detector(plan, tmp_path / "b", ProgressExecutor(3, interrupt_training))
    progress = []
    executor = ProgressExecutor(2, lambda *event: progress.append(event))
    fit_detector(plan, tmp_path / "b", executor).detector.save(tmp_path / "resumed.h5")
    detector.save(tmp_path / "model.h5")
    assert (tmp_path / "resumed.h5").read_bytes() == (tmp_path / "model.h5").read_bytes()
    assert min(fraction for step, fraction in progress if step == "Training the box head") > 0.5

    with_parts = replace(plan, config=replace(CONFIG, parts=2, kernel="rbf"))
    fit_detector(with_parts, tmp_path / "a", ProgressExecutor(1)).detector.save(tmp_path / "p.h5")
    detector, (image, *_) = Detector.load(tmp_path / "p.h5"), create_scene(arrows)
    check_detections(arrows, detector)
    assert all(mixture.part_rescorer.svms for mixture in detector.mixtures)
    assert [len(boxes) for boxes in detector.detect(image).parts] == [2, 2]
    assert [len(boxes) for boxes in detector.detect(image, parts=False).parts] == [0, 0]
    with pytest.raises(InputError, match="without --parts"):
        detector.export(tmp_path / "model.onnx")

    script = (
        "import sys, numpy, mixdet\n"
        "mixdet.Detector.load(sys.argv[1]).detect(numpy.zeros((9, 9), 'uint8'))\n"
        "assert not {'jax', 'optax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "p.h5"], check=True)


def create_scene(arrows, seed=1, column_count=2, row_count=1):
    return arrows.create_scene(np.random.default_rng(seed), 1, column_count, row_count)


def check_detections(arrows, detector):
    ious, count = [], 0
    for seed in range(1, 11):
        image, *truth = create_scene(arrows, seed)
        detections = detector.detect(image)
        ious += arrows.compute_class_iou(detections, *truth).max(axis=0, initial=0).tolist()
        count += len(detections)
    assert np.mean(ious) > 0.8
    assert count <= len(ious) + 1


def check_options(arrows, detector, directory):
    image, _, _ = create_scene(arrows)
    everything = detector.detect(image, -math.inf, agnostic_nms=False)
    detector.only("left").save(directory / "left.h5")
    subset = Detector.load(directory / "left.h5").detect(image, -math.inf)
    np.testing.assert_allclose(subset.scores, everything["left"].scores, atol=1e-5)

    enlarged = detector.detect(image.repeat(9, axis=0).repeat(9, axis=1))
    np.testing.assert_allclose(enlarged.boxes / 9, detector.detect(image).boxes, atol=1)
    for shape in [(1, 1), (3, 900), (900, 3)]:
        boxes = detector.detect(np.zeros(shape, np.uint8), -math.inf).boxes
        assert ((boxes >= 0) & (boxes <= [*shape[::-1]] * 2)).all()

    large, _, boxes = create_scene(arrows, 1, 8, 6)
    tiled = detector.detect(large, min_size=detector.min_sizes["left"])
    assert (compute_iou(boxes, tiled.boxes).max(axis=1) > 0.5).mean() > 0.9
    assert len(tiled) < 1.3 * len(boxes)
    with pytest.raises(InputError, match="min_size must be at least"):
        detector.detect(large, min_size=1)
