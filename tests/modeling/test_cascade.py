import numpy as np
import pytest

from mixdet.features.pyramid import build_pyramid
from mixdet.features.settings import FeatureSettings
from mixdet.features.sources import read_record_image
from mixdet.modeling.cascade import CascadeFilterBank, create_filter_bank
from mixdet.modeling.filter_bank import FilterBank


def make_filters(pyramid, count=11):
    """Return mean-centred windows of `pyramid`, which resemble trained filters, and biases."""
    level, rng = pyramid.get_level(2), np.random.default_rng(0)
    corners = rng.integers(1, np.array(level.shape[:2]) - 8, (count, 2))
    windows = [level[y : y + 5, x : x + 7] - pyramid.cells.mean(axis=0) for y, x in corners]
    return [window / np.linalg.norm(window) for window in windows], rng.normal(size=count)


def index_scores(windows):
    scores = dict(
        zip(zip(windows.cells, windows.filters, strict=True), windows.scores, strict=True)
    )
    assert len(scores) == len(windows.cells)
    return scores


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("level_stride", [1, 2])
@pytest.mark.parametrize("fraction", [0.001, 0.01, 0.5])
def test_find_windows_has_high_recall_and_exact_scores(scenes, colour, level_stride, fraction):
    image = read_record_image(scenes.train[0])
    pyramid = build_pyramid(
        image, FeatureSettings.from_config(colour=colour, scale=1.5).with_fine_hog()
    )
    filters, biases = make_filters(pyramid)
    pyramid, bank = pyramid.select_levels(slice(0, None, level_stride)), FilterBank(filters, biases)
    all_windows = bank.find_windows(pyramid, -np.inf)
    thresholds = np.array(
        [np.quantile(all_windows.scores[all_windows.filters == i], 1 - fraction) for i in range(11)]
    )
    thresholds[3] = np.inf
    actual = index_scores(
        CascadeFilterBank(filters, biases).find_windows(pyramid, thresholds + 1e-3)
    )
    reference, expected = (
        index_scores(bank.find_windows(pyramid, thresholds)),
        bank.find_windows(pyramid, thresholds + 1e-3),
    )
    assert len(actual) > 0.95 * len(expected.cells) > 10
    assert list(actual.values()) == pytest.approx(
        [reference[window] for window in actual], abs=5e-4
    )


def test_find_windows_scores_few_windows_at_high_threshold(scenes):
    pyramid = build_pyramid(read_record_image(scenes.train[0]), FeatureSettings().with_fine_hog())
    cascade, scored_counts = create_filter_bank(*make_filters(pyramid), pyramid.channels), []
    score_windows = cascade.score_windows
    cascade.score_windows = lambda *args: scored_counts.append(len(args[1])) or score_windows(*args)
    assert len(cascade.find_windows(pyramid, 100.0).cells) == 0
    assert 0 < sum(scored_counts) < 11 * len(pyramid.cells) / 100


@pytest.mark.parametrize("side", [40, 400])
def test_find_windows_returns_all_ties(side):
    pyramid = build_pyramid(np.zeros((side, side, 3), np.uint8), FeatureSettings().with_fine_hog())
    windows = CascadeFilterBank([np.zeros((3, 3, 160))], np.ones(1)).find_windows(pyramid, 0.0)
    assert sorted(windows.cells) == list(range(1, len(pyramid.cells)))
