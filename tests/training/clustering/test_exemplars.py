import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

from mixdet.data.records import collect_positives
from mixdet.data.synthetic import read_poses
from mixdet.features.background import estimate_background, sample_levels
from mixdet.features.hog import HOG
from mixdet.modeling.windows import find_best_windows
from mixdet.ops import boxes
from mixdet.training.clustering.exemplars import (
    Exemplars,
    extract_exemplars,
    fit_lda_filters,
    train_exemplar_svms,
)
from mixdet.training.clustering.measures import compute_affinities
from mixdet.training.clustering.responses import (
    INACTIVE_SIGMOID,
    LATENT_IOU_THRESHOLD,
    compute_max_scores,
    compute_responses,
    fit_sigmoid,
)
from mixdet.training.clustering.spectral import (
    cluster_by_aspect_ratio,
    cluster_spectrally,
    compute_laplacian_spectrum,
)


@pytest.fixture(scope="module")
def negatives(scenes):
    return [record for record in scenes.train if "bird" not in record.labels]


@pytest.fixture(scope="module")
def raw_exemplars(scenes):
    object_indices = np.arange(len(collect_positives(scenes.train, "bird")))
    return extract_exemplars(scenes.train, "bird", object_indices, scenes.pyramids)


@pytest.fixture(scope="module")
def lda_exemplars(scenes, raw_exemplars):
    return fit_lda_filters(
        raw_exemplars,
        estimate_background(sample_levels(scenes.train, scenes.pyramids), HOG.appearance_mask),
    )


@pytest.fixture(scope="module")
def svm_exemplars(scenes, lda_exemplars, negatives):
    return train_exemplar_svms(lda_exemplars, negatives, "bird", scenes.pyramids)


def test_fit_lda_filters_detects_source_box(scenes, lda_exemplars):
    record = next(record for record in scenes.train if len(record.get_positives("bird")))
    pyramid, templates = scenes.pyramids(record), lda_exemplars.build_templates(HOG)
    windows = templates.bank.find_windows(pyramid, 0.0)
    matches = windows[windows.filters == 0].keep_top_per_filter(1)
    assert matches.scores[0] == pytest.approx(1, abs=1e-3)
    assert (
        boxes.compute_iou(templates.compute_boxes(pyramid, matches), record.get_positives("bird"))[
            0, 0
        ]
        > 0.999
    )


def test_train_exemplar_svms_margins(scenes, svm_exemplars, negatives):
    products = [
        np.vdot(cells / 255, weights)
        for cells, weights in zip(svm_exemplars.cells, svm_exemplars.filters, strict=True)
    ]
    np.testing.assert_allclose(products + svm_exemplars.biases, 1, atol=0.05)
    bank = svm_exemplars.build_templates(HOG).bank
    coarse_pyramids = [
        scenes.pyramids(record).select_levels(slice(10, None)) for record in negatives
    ]
    negative_scores = np.concatenate(
        [bank.find_windows(pyramid, -1.0).scores for pyramid in coarse_pyramids]
    )
    assert np.quantile(negative_scores, 0.99) < -0.7


def test_compute_max_scores_matches_full_pyramid(scenes, lda_exemplars):
    templates, expected = lda_exemplars.build_templates(HOG), []
    for record in scenes.train[:20]:
        pyramid = scenes.pyramids(record)
        scores = templates.bank.compute_scores(pyramid)
        for box in record.get_positives("bird"):
            best, _ = find_best_windows(
                pyramid, scores, templates.anchor_offsets, box, LATENT_IOU_THRESHOLD
            )
            expected.append(best.reshape(-1, 2).max(axis=1))
    actual = compute_max_scores(lda_exemplars, scenes.train[:20], "bird", scenes.pyramids)
    np.testing.assert_allclose(actual.T, expected, atol=2e-3)


def test_compute_max_scores_raw_exemplars_give_linear_kernel(scenes, raw_exemplars):
    products = compute_max_scores(raw_exemplars, scenes.train, "bird", scenes.pyramids)
    squares = np.array([np.square(cells / 255).sum() for cells in raw_exemplars.cells])
    # Another window on the same object may have the greater product, but seldom by much.
    assert (np.diag(products) > 0.999 * squares).all()
    assert np.median(np.diag(products) / squares) == pytest.approx(1, abs=0.01)


def test_compute_responses_symmetric_exemplar_counts_object_once(scenes, lda_exemplars, negatives):
    record = next(record for record in scenes.train if len(record.get_positives("bird")) == 1)
    symmetric = Exemplars(
        np.zeros(1, int),
        lda_exemplars.cells[:1],
        lda_exemplars.anchor_offsets[:1],
        [HOG.interleave_flips(lda_exemplars.filters[:1], 2)[1] + lda_exemplars.filters[0]],
        lda_exemplars.biases[:1] + 10,
    )
    assert compute_max_scores(symmetric, [record], "bird", scenes.pyramids)[0, 0] > 1
    assert compute_responses(symmetric, [record], "bird", scenes.pyramids, negatives[:1]) < 1e-3


@pytest.mark.parametrize("method", ["svm_exemplars", "lda_exemplars"])
def test_cluster_spectrally_recovers_poses_unlike_aspect_ratio(scenes, negatives, method, request):
    poses_by_image = read_poses(scenes.directory, "bird")
    poses = [pose for record in scenes.train for pose in poses_by_image[record.name]]
    responses = compute_responses(
        request.getfixturevalue(method), scenes.train, "bird", scenes.pyramids, negatives
    )
    _, vectors = compute_laplacian_spectrum(compute_affinities(responses, "mmi"))
    clusters = cluster_spectrally(vectors, 4, np.random.default_rng(0))
    by_aspect = cluster_by_aspect_ratio(collect_positives(scenes.train, "bird"), 4)
    assert adjusted_rand_score(poses, clusters) > 0.7
    assert adjusted_rand_score(poses, by_aspect) < 0.4


def test_exemplars_save_load_round_trip(svm_exemplars, tmp_path):
    svm_exemplars.save(tmp_path / "filters.h5")
    np.testing.assert_equal(vars(Exemplars.load(tmp_path / "filters.h5")), vars(svm_exemplars))


def test_fit_sigmoid_recovers_parameters():
    rng = np.random.default_rng(0)
    scores = rng.uniform(-1, 1, 20_000)
    is_positive = rng.random(len(scores)) < expit(6 * (scores + 0.2))
    slope, midpoint = fit_sigmoid(scores[is_positive], scores[~is_positive][::4], 4)
    assert slope == pytest.approx(6, rel=0.1)
    assert midpoint == pytest.approx(-0.2, abs=0.02)


def test_fit_sigmoid_single_detection_is_inactive():
    assert fit_sigmoid(np.array([1.0, -1.2, -np.inf]), np.array([-0.9]), 1) == INACTIVE_SIGMOID
