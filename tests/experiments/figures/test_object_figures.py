import numpy as np
import pytest
from PIL import Image

from mixdet.experiments.figures.clustering import (
    ClassComponents,
    ClassProjection,
    choose_bases,
    find_neighbours,
    plot_components,
    plot_neighbours,
    plot_projections,
)
from mixdet.experiments.figures.objects import ClassObjects, rank_clusters
from mixdet.features.hog import HOG
from mixdet.modeling.mixture import Mixture

AFFINITIES = np.array(
    [[1, 0.2, 0.3, 0.0], [0.2, 1, 0.7, 0.1], [0.3, 0.7, 1, 0.2], [0.0, 0.1, 0.2, 1]]
)
CLUSTERS = rank_clusters(AFFINITIES, np.array([1, 1, 1, 0]))


@pytest.fixture
def objects(tmp_path, make_record):
    """One difficult object and four positives, in an image whose brightness equals x."""
    Image.fromarray(np.tile(np.arange(100, dtype=np.uint8), (100, 1))).save(tmp_path / "a.png")
    boxes = [[left, 0, left + 20, 30] for left in range(0, 100, 20)]
    difficult = [True, False, False, False, False]
    return ClassObjects(
        [make_record("a", boxes, difficult=difficult, path=tmp_path / "a.png")], "cat"
    )


def test_class_objects_skips_difficult_objects(objects):
    assert objects.crop_object(1).shape == (30, 20, 3)
    assert objects.crop_object(1).min() == objects.describe_object(1)["xmin"] == 40


def test_rank_clusters_puts_singleton_last():
    assert [cluster.members.tolist() for cluster in CLUSTERS] == [[2, 1, 0], [3]]
    assert CLUSTERS[0].mean_similarity == pytest.approx(0.4)


def test_find_neighbours_excludes_query(objects):
    rows = plot_neighbours([find_neighbours(objects, {"mmi": AFFINITIES})]).rows
    assert [row["object"] for row in rows] == [2, 1, 0, 3]


@pytest.mark.parametrize(("count", "expected"), [(1, [0]), (2, [0, 1]), (4, [2, 1, 0, 3])])
def test_choose_bases_orders_by_response(count, expected):
    assert choose_bases(AFFINITIES[:count, :count]) == expected


def test_plot_projections_separates_coincident_crops(objects):
    result = plot_projections([ClassProjection(objects, np.tile([1.0, 0], (4, 1)), CLUSTERS)])
    spans = sorted(image.get_extent()[:2] for image in result.figure.axes[0].images)
    assert len(spans) == 4
    assert (np.diff(np.ravel(spans)) > 0).all()


def test_plot_components_with_dropped_component(objects):
    mixture = Mixture("cat", (np.ones((2, 2, 32)),), np.zeros(1), True, -1, 0, {"clusters": [1]})
    axes = plot_components([ClassComponents(objects, CLUSTERS, mixture, HOG)]).figure.axes
    assert [len(filter_axes.images) for filter_axes in axes[5::6]] == [1, 0, 0, 0]
