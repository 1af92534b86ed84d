import numpy as np
import pytest

from mixdet.features.hog import HOG
from mixdet.modeling.mixture import Mixture
from mixdet.modeling.part_models import ComponentGroups
from mixdet.modeling.proposals import Proposals
from mixdet.training.parts.linear_svm import group_components

A, B, C = np.random.default_rng(0).normal(size=(3, 6, 8, 32)).astype(np.float32)


def group_filters(*filters, mirrored=True, min_correlation=0.4):
    mixture = Mixture("cat", filters, np.zeros(len(filters)), mirrored, -1.0, 0.0)
    groups = group_components(mixture, min_correlation)
    return groups.representatives.tolist(), groups.flipped.tolist()


def test_group_components_medoid_represents_chain():
    assert group_filters(A, C, A + B, B) == ([2, 1, 2, 2], [False] * 4)


def test_group_components_marks_flipped_filter():
    assert group_filters(A + B, HOG.flip_features(A), B) == ([0, 0, 0], [False, True, False])


def test_group_components_without_mirroring():
    assert group_filters(A, HOG.flip_features(A), mirrored=False) == ([0, 1], [False, False])


@pytest.mark.parametrize("other", [A.repeat(2, axis=1), np.zeros_like(A), B + 5])
def test_group_components_separates_dissimilar_filters(other):
    assert group_filters(A + 5, other)[0] == [0, 1]


def test_group_components_correlation_one_disables_grouping():
    assert group_filters(A, A + 0.1 * B, min_correlation=1)[0] == [0, 1]


def test_proposals_take_component_and_flip_of_representative():
    boxes, mirrored = np.zeros((3, 4)), np.array([True, True, False])
    proposals = Proposals(boxes, np.array([0, 1, 1]), mirrored, np.zeros(3), boxes)
    grouped = proposals.map_to_representatives(
        ComponentGroups(np.array([0, 0]), np.array([False, True]))
    )
    assert (grouped.components.tolist(), grouped.mirrored.tolist()) == (
        [0] * 3,
        [True, False, True],
    )
