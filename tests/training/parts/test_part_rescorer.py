"""Both stages together, trained on the synthetic scenes."""

import math
from dataclasses import asdict, replace

import numpy as np
import pytest

from mixdet import Detector
from mixdet.data.records import collect_positives
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.hog import HOG
from mixdet.features.sources import read_record_image
from mixdet.modeling.part_placement import predict_box_offsets
from mixdet.modeling.part_rescoring import rescore_proposals
from mixdet.modeling.proposals import Proposals, generate_proposals
from mixdet.modeling.structure_kernel import StructureKernelConfig
from mixdet.modeling.templates import TemplateBank
from mixdet.ops import boxes as geometry
from mixdet.training.clustering.spectral import cluster_by_aspect_ratio
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.train import train_mixture
from mixdet.training.parts.kernel_svm import KernelSVMConfig, add_kernel_svms, initialise_kernels
from mixdet.training.parts.linear_svm import PartConfig, fit_box_weights, train_part_models
from mixdet.training.parts.samples import BACKGROUND, select_samples


@pytest.fixture(scope="module")
def mixture_and_proposals(scenes):
    """A mixture with too few components for the poses, and its proposals in the train scenes."""
    clusters = cluster_by_aspect_ratio(collect_positives(scenes.train, "bird"), 2)
    settings = LatentSVMConfig(c=0.01, fixed_rounds=1, rounds=1, negatives="free")
    rng = np.random.default_rng(0)
    mixture = train_mixture(scenes.train, "bird", clusters, scenes.pyramids, settings, rng)
    templates = TemplateBank.from_mixture(mixture, HOG)
    return mixture, [
        generate_proposals(
            mixture,
            pyramid,
            templates.bank.find_windows(pyramid, mixture.min_score),
            templates.anchor_offsets,
        )
        for pyramid in map(scenes.pyramids, scenes.train)
    ]


@pytest.fixture(scope="module")
def detectors(scenes, mixture_and_proposals):
    (mixture, proposals), rng = mixture_and_proposals, np.random.default_rng(0)
    linear, samples = train_part_models(
        scenes.train, proposals, mixture, HOG, PartConfig(count=4), rng
    )
    kernels = initialise_kernels(samples, 4, StructureKernelConfig())
    rbf = add_kernel_svms(linear, samples, kernels, KernelSVMConfig(), rng)
    assert rbf.svms
    return {
        name: Detector([replace(mixture, part_rescorer=rescorer)], scenes.pyramids.settings)
        for name, rescorer in {"root": None, "linear": linear, "rbf": rbf}.items()
    }


@pytest.fixture(scope="module")
def image(scenes):
    return read_record_image(next(item for item in scenes.test if len(item.get_positives("bird"))))


def test_train_part_models_raises_ap(scenes, detectors):
    aps = {}
    for name, detector in detectors.items():
        detections = ((item.name, detector.detect(item.path, -math.inf)) for item in scenes.test)
        table = DetectionTable.from_detections(detections)
        aps[name] = precision_recall(scenes.test, table, "bird").ap_all_points
    assert min(aps["linear"], aps["rbf"]) > aps["root"], aps


def test_detect_without_parts_equals_root_model(detectors, image):
    root_detections = detectors["rbf"].detect(image, -math.inf, parts=False)
    np.testing.assert_equal(vars(root_detections), vars(detectors["root"].detect(image, -math.inf)))


def test_detect_part_boxes_overlap_detection(detectors, image):
    detections = detectors["rbf"].detect(image, -math.inf)
    assert detections.parts[0].shape == (4, 4)
    inside = geometry.compute_intersections(detections.parts[0], detections.boxes[:1]).ravel()
    assert (inside > 0.3 * geometry.compute_areas(detections.parts[0])).all()


def test_detect_threshold_only_truncates(detectors, image):
    ranked = detectors["rbf"].detect(image, -math.inf)
    thresholded = detectors["rbf"].detect(image, ranked.scores[1:3].mean())
    np.testing.assert_array_equal(thresholded.boxes, ranked.boxes[:2])


def test_detect_large_image_limits_rescoring_and_keeps_objects(detectors, image):
    (mixture,) = detectors["linear"].mixtures
    best = detectors["root"].detect(image, -math.inf).boxes[:1]
    detections = detectors["linear"].detect(np.tile(image, (6, 6, 1)), -math.inf)
    assert (
        sum(len(parts) > 0 for parts in detections.parts)
        <= mixture.part_rescorer.max_proposals
        < 36
    )
    copies = best + np.tile(np.argwhere(np.ones((6, 6))) * image.shape[1::-1], 2)
    assert (geometry.compute_iou(copies, detections.boxes).max(axis=1) > 0.5).all()


def test_rescore_bounds_gain_of_skipped_proposals(mixture_and_proposals, detectors, image):
    (mixture,), (_, proposals) = detectors["linear"].mixtures, mixture_and_proposals
    strong = Proposals.concatenate_rows(proposals)[:8]
    # High-scoring windows, as voting produces, that the second stage scores as background.
    strong = replace(strong, scores=np.linspace(9, 8, 8))
    scores = rescore_proposals(mixture, np.zeros_like(image), strong, 4).combine_scores(gain=1)
    assert scores[4] < scores[:4].mean() + 1


def test_detect_classes_with_and_without_parts(detectors, image):
    (root_mixture,), (rescored,) = detectors["root"].mixtures, detectors["rbf"].mixtures
    both = Detector([replace(root_mixture, label="other"), rescored], detectors["rbf"].features)
    detections = both.detect(image, -math.inf)
    assert (np.diff(detections.scores) <= 0).all()
    for label, name in {"other": "root", "bird": "rbf"}.items():
        class_scores = detections.scores[np.array(detections.labels) == label]
        np.testing.assert_allclose(
            class_scores, detectors[name].detect(image, -math.inf).scores, atol=1e-6
        )


def test_save_round_trips_both_stages(detectors, image, tmp_path):
    detectors["rbf"].save(tmp_path / "model.h5")
    loaded = Detector.load(tmp_path / "model.h5")
    rescorers = (item.mixtures[0].part_rescorer for item in (loaded, detectors["rbf"]))
    np.testing.assert_equal(*map(asdict, rescorers))
    np.testing.assert_equal(vars(loaded.detect(image)), vars(detectors["rbf"].detect(image)))


def test_train_part_models_without_samples_keeps_ranking(
    scenes, mixture_and_proposals, detectors, image
):
    mixture, proposals = mixture_and_proposals
    empty = [item[:0] for item in proposals]
    rescorer, _ = train_part_models(
        scenes.train, empty, mixture, HOG, PartConfig(), np.random.default_rng(0)
    )
    detector = Detector([replace(mixture, part_rescorer=rescorer)], scenes.pyramids.settings)
    detections, root_detections = (
        item.detect(image, -math.inf) for item in (detector, detectors["root"])
    )
    np.testing.assert_array_equal(detections.boxes[:3], root_detections.boxes[:3])


def test_select_samples_skips_difficult_and_partial_overlaps(make_record):
    record = make_record("a", [[0, 0, 40, 40], [50, 50, 90, 90]], difficult=[True, False])
    windows = np.array([[0, 0, 40, 40], [50, 52, 90, 90], [50, 72, 90, 90], [0, 60, 30, 90.0]])
    proposals = Proposals(windows, np.zeros(4, int), np.zeros(4, bool), -np.arange(4.0), windows)
    samples = select_samples([record], [proposals], "cat", {"a"}, max_proposals=9)
    assert (samples.proposals.scores.tolist(), samples.object_ids.tolist()) == (
        [-1, -3],
        [0, BACKGROUND],
    )
    assert samples.box_offsets[0].tolist() == [0, -2, 0, 0]
    assert select_samples(
        [record], [proposals], "cat", set(), max_proposals=9
    ).object_ids.tolist() == [0]


def test_select_samples_nested_boxes_are_negatives(make_record):
    record = make_record("a", [[20, 20, 60, 60]])
    windows = np.array([[20, 20, 40, 40], [0, 0, 90, 90], [20, 20, 38, 60], [50, 50, 90, 90.0]])
    proposals = Proposals(windows, np.zeros(4, int), np.zeros(4, bool), -np.arange(4.0), windows)
    samples = select_samples([record], [proposals], "cat", set(), max_proposals=9)
    assert samples.proposals.scores.tolist() == [0, -1]
    assert samples.object_ids.tolist() == [BACKGROUND] * 2


def test_predict_box_offsets_follows_flip_and_scale():
    def create_proposal(side, mirrored):
        window = np.array([[0, 0, side, side]])
        return Proposals(window, np.zeros(1), np.array([mirrored]), np.zeros(1), window)

    root = np.ones((1, 64), np.uint8)
    weights = fit_box_weights(root, create_proposal(100, False), np.array([[10.0, 4, 0, 0]]))
    corrections = predict_box_offsets(root, create_proposal(50, True), weights)
    np.testing.assert_allclose(corrections, [[0, 2, -5, 0]], atol=1e-5)
