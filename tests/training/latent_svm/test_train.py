import copy
import math
from dataclasses import replace

import numpy as np
import pytest

from mixdet.data.synthetic import read_poses
from mixdet.detector import Detector
from mixdet.errors import InputError
from mixdet.evaluate.ap import precision_recall
from mixdet.evaluate.table import DetectionTable
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import ComputedPyramids
from mixdet.training.latent_svm.config import LatentSVMConfig
from mixdet.training.latent_svm.train import (
    choose_filter_shape,
    create_mixture,
    refit_with_validation,
    train_mixture,
    train_svm,
)
from mixdet.training.svm.solver import sum_group_hinges

FAST_CONFIG = LatentSVMConfig(c=0.01, negatives="free", fixed_rounds=1, rounds=2, round_images=30)


@pytest.fixture(scope="module")
def poses(scenes):
    poses_by_image = read_poses(scenes.directory, "boat")
    names = [pose for record in scenes.train for pose in poses_by_image[record.name]]
    return np.unique(names, return_inverse=True)[1]


@pytest.fixture(scope="module")
def svm(scenes, poses):
    return train_svm(
        scenes.train, "boat", poses, scenes.pyramids, FAST_CONFIG, np.random.default_rng(0)
    )


def train_boats(scenes, clusters, pyramids=None, **changes):
    config, rng = replace(FAST_CONFIG, **changes), np.random.default_rng(0)
    return train_mixture(scenes.train, "boat", clusters, pyramids or scenes.pyramids, config, rng)


def compute_ap(scenes, mixture, features=None):
    detector = Detector([mixture], features or FeatureSettings())
    detections = ((record.name, detector.detect(record.path, -math.inf)) for record in scenes.test)
    return precision_recall(
        scenes.test, DetectionTable.from_detections(detections), "boat"
    ).ap_all_points


def test_train_mixture_beats_single_component(scenes, poses, svm):
    mixture = compute_ap(scenes, create_mixture(svm))
    assert mixture > 0.85
    assert 1 - mixture < (1 - compute_ap(scenes, train_boats(scenes, 0 * poses))) / 1.5


def test_mine_to_convergence_caches_nearly_all_loss(scenes, svm):
    bank, loss = svm.create_templates().bank, 0.0
    for record in svm.miner.records:
        windows = bank.find_windows(scenes.pyramids(record, level_stride=2), -1.0)
        loss += FAST_CONFIG.c * sum_group_hinges(1 + windows.scores, windows.cells)
    negative = svm.examples.targets < 0
    cached = svm.examples[negative].compute_loss(svm.scores[negative])
    assert svm.converged
    assert abs(loss - cached) < 0.02 * svm.objective


def test_mine_to_convergence_drops_unrepairable_component(svm):
    modified, cache = copy.copy(svm), svm.examples
    objects, background = (
        np.flatnonzero((cache.components == 0) & (cache.targets == sign)) for sign in (1, -1)
    )
    features, costs = cache.features.copy(), cache.costs.copy()
    # Each becomes a copy of a negative, which outweighs it.
    features[objects], costs[objects] = (
        features[np.resize(background, len(objects))],
        FAST_CONFIG.c / 1000,
    )
    modified.examples = replace(cache, features=features, costs=costs, duals=0 * cache.duals)
    modified.fit_cache()
    modified.mine_to_convergence()
    assert modified.cluster_ids.tolist() == svm.cluster_ids[1:].tolist()
    assert modified.converged
    np.testing.assert_array_equal(modified.get_assignments() < 0, svm.get_assignments() <= 0)


def collapse_components(svm, components, excluded=()):
    """Return a copy in which the positives of `components` equal a negative of triple weight."""
    modified, cache = copy.copy(svm), svm.examples
    cache = cache[
        (cache.targets < 0) | ~np.isin((-1 - cache.slack_group_ids) % svm.object_count, excluded)
    ]
    features, costs = cache.features.copy(), cache.costs.copy()
    for component in components:
        positives, background = (
            np.flatnonzero((cache.components == component) & (cache.targets == sign))
            for sign in (1, -1)
        )
        costs[cache.slack_group_ids == cache.slack_group_ids[background[0]]] = 1
        features[positives], costs[positives] = features[background[0]], 1 / 3 / len(positives)
    modified.examples = replace(cache, features=features, costs=costs, duals=0 * cache.duals)
    modified.fit_cache(tolerance=1e-4)
    return modified


def test_increase_positive_weight_prevents_collapse(svm):
    modified = collapse_components(svm, range(len(svm.shapes)))
    collapsed = np.linalg.norm(modified.solution.weights)
    modified.increase_positive_weight()
    assert (svm.positive_weight_multiplier, modified.positive_weight_multiplier) == (1, 4)
    assert np.linalg.norm(modified.solution.weights) > 10 * collapsed


def test_repair_collapsed_components_keeps_large_component(svm):
    modified = collapse_components(
        svm, [np.bincount(svm.get_assignments()[svm.get_assignments() >= 0]).argmax()]
    )
    assert modified.solution.norms.min() < modified.solution.norms.max() / 10
    modified.repair_collapsed_components()
    assert (modified.positive_weight_multiplier, modified.cluster_ids.tolist()) == (
        4,
        svm.cluster_ids.tolist(),
    )
    assert modified.solution.norms.min() > modified.solution.norms.max() / 3


def test_repair_collapsed_components_drops_small_component(svm):
    modified = collapse_components(
        svm, [0], excluded=np.flatnonzero(svm.get_assignments() == 0)[5:]
    )
    modified.repair_collapsed_components()
    assert (modified.positive_weight_multiplier, modified.cluster_ids.tolist()) == (
        1,
        svm.cluster_ids[1:].tolist(),
    )


def test_refit_with_validation_approximates_training_from_scratch(scenes, poses, svm):
    train, val, rng = scenes.train[:80], scenes.train[80:], np.random.default_rng(0)
    train_count = sum(len(record.get_positives("boat")) for record in train)
    refitted = train_svm(train, "boat", poses[:train_count], scenes.pyramids, FAST_CONFIG, rng)
    refit_with_validation(refitted, train, val, rng)
    assert refitted.converged
    assert set(refitted.miner.records) == set(svm.miner.records)
    assert len(refitted.get_assignments()) == len(poses)
    assert (refitted.get_assignments()[train_count:] >= 0).mean() > 0.9
    # The total cost of the objects is constant, which preserves the scale of the scores.
    assert refitted.config.c * len(poses) == pytest.approx(FAST_CONFIG.c * train_count)
    from_scratch = train_svm(scenes.train, "boat", poses, scenes.pyramids, refitted.config, rng)
    assert refitted.objective == pytest.approx(from_scratch.objective, rel=0.15)
    assert compute_ap(scenes, create_mixture(refitted)) > 0.85


def test_mine_hard_negatives_skips_cached_windows(svm):
    cache = svm.examples
    keys = set(
        zip(cache.slack_group_ids, cache.components, map(bytes, cache.features), strict=True)
    )
    assert len(keys) > 0.995 * len(cache)


@pytest.mark.parametrize(("views", "sharing"), [(1, 1), (3, 1), (3, 2)])
def test_set_positives_divides_object_cost(scenes, poses, views, sharing):
    config = replace(FAST_CONFIG, rounds=1, views=views, sharing=sharing, positive_weight=3)
    svm = train_svm(scenes.train, "boat", poses, scenes.pyramids, config, np.random.default_rng(0))
    positives = svm.examples[svm.examples.targets > 0]
    objects, matched = (-1 - positives.slack_group_ids) % len(poses), svm.get_assignments() >= 0
    assert np.bincount(objects).max() == views * sharing
    costs = np.bincount(objects, positives.costs, len(poses))
    np.testing.assert_allclose(costs, matched * 2 * 3 * FAST_CONFIG.c)
    assert sum(svm.cluster_sizes[-1]) == matched.sum()


def test_train_mixture_reassigns_only_latent_positives(scenes, poses):
    clusters = poses.copy()
    clusters[::8] = (clusters[::8] + 1) % 4
    fixed = np.array(train_boats(scenes, clusters, latent=False, c=0.003).training["members"])
    assert ((fixed == clusters) | (fixed < 0)).all()
    latent = np.array(train_boats(scenes, clusters, c=0.003).training["members"])
    assert (latent[::8] == poses[::8]).mean() > 0.3


def test_train_mixture_without_flips_has_lower_ap(scenes, poses, svm):
    unflipped = train_boats(scenes, poses, mirrored=False)
    assert not unflipped.mirrored
    assert 0.3 < compute_ap(scenes, unflipped) < compute_ap(scenes, create_mixture(svm))


def test_train_mixture_two_scales_has_five_times_the_weights(scenes, poses, svm):
    features = FeatureSettings().with_fine_hog()
    mixture = train_boats(scenes, poses, ComputedPyramids(features), rounds=1)
    assert [weights.size for weights in mixture.filters] == [
        5 * weights.size for weights in svm.get_filters()
    ]
    assert compute_ap(scenes, mixture, features) > 0.7


def test_train_mixture_without_negative_images(scenes, poses):
    positives_only = replace(
        scenes, train=[record for record in scenes.train if "boat" in record.labels]
    )
    assert compute_ap(scenes, train_boats(positives_only, poses, negatives="auto")) > 0.7


def test_train_mixture_without_positive_windows_raises(scenes, poses):
    with pytest.raises(InputError, match=r"IoU of 0\.9 with a box of 'boat'"):
        train_boats(scenes, poses, template_area=(36_000, 36_000), overlap=0.9)


@pytest.mark.parametrize(
    ("width", "height", "shape"),
    [(180, 100, (7, 12)), (20, 20, (7, 7)), (40, 90, (11, 5)), (900, 3, (2, 24))],
)
def test_choose_filter_shape_modal_aspect_and_clipped_area(width, height, shape):
    boxes = np.array([[0, 0, width, height]] * 9 + [[0, 0, 3 * height, 3 * width]])
    assert choose_filter_shape(boxes, (3000, 5000)) == shape
