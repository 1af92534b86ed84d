from itertools import product

import cv2
import numpy as np
import pytest

from mixdet.features.hog import HOG
from mixdet.features.patches import PATCH_MARGIN, SCALE_STEPS, ZOOMS, Patch, PatchExtractor
from mixdet.modeling.part_models import PartFilters
from mixdet.modeling.part_placement import (
    MAX_DISPLACEMENT,
    PART_SIDE,
    compute_part_boxes,
    extract_object_vector,
    get_deformation_costs,
    get_displacements,
    split_object_vectors,
)
from mixdet.ops import boxes as geometry
from mixdet.training.parts.linear_svm import choose_anchors


def place_by_brute_force(fine, weights, anchor, costs):
    """Return the best score, displacement and cells of one part."""
    last = np.array(fine.shape[1:3]) - PART_SIDE
    options = []
    for scale, y, x in product(range(len(fine)), range(last[0] + 1), range(last[1] + 1)):
        anchor_cell = np.floor(last / 2 + (anchor + PATCH_MARGIN - last / 2) * ZOOMS[scale] + 0.5)
        displacement = np.array([x - anchor_cell[1], y - anchor_cell[0], SCALE_STEPS[scale]])
        if np.abs(displacement).max() <= MAX_DISPLACEMENT:
            cells = fine[scale, y : y + PART_SIDE, x : x + PART_SIDE]
            score = (
                np.vdot(weights, cells / 255) - costs[0] @ displacement**2 - costs[1] @ displacement
            )
            options.append((score, displacement, cells))
    return max(options, key=lambda option: option[0])


@pytest.mark.parametrize("seed", range(5))
def test_extract_object_vector_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    patch = Patch(np.zeros((7, 9, 32), np.uint8), rng.integers(0, 100, (3, 18, 22, 32), np.uint8))
    filters = rng.normal(size=(4, PART_SIDE, PART_SIDE, 32)).astype(np.float32)
    parts = PartFilters(filters, np.array([[0, 0], [4, 8], [2, 3], [0, 7]]), rng.random((4, 2, 3)))
    row = extract_object_vector(patch, parts)
    _, displacements, cells = zip(
        *(
            place_by_brute_force(patch.fine, *part)
            for part in zip(*vars(parts).values(), strict=True)
        ),
        strict=True,
    )
    np.testing.assert_array_equal(get_displacements(row, 4), displacements)
    np.testing.assert_array_equal(split_object_vectors(row, 4).parts, cells)


def test_get_deformation_costs_matches_score_difference():
    rng = np.random.default_rng(0)
    patch = Patch(np.zeros((7, 9, 32), np.uint8), rng.integers(0, 100, (3, 18, 22, 32), np.uint8))
    filters = rng.normal(size=(1, PART_SIDE, PART_SIDE, 32)).astype(np.float32)
    unconstrained, rigid = (
        extract_object_vector(
            patch, PartFilters(filters, np.array([[2, 3]]), np.array([[[cost] * 3, [0.0] * 3]]))
        )
        for cost in (0.0, 1e3)
    )
    weights = np.zeros(len(unconstrained))
    split_object_vectors(weights, 1).deformations[:] = rng.normal(size=(2, 3))
    (displacement,), (costs,) = (
        get_displacements(unconstrained, 1),
        get_deformation_costs(weights, 1),
    )
    assert displacement.any()
    assert (rigid / 255 - unconstrained / 255) @ weights == pytest.approx(
        costs[0] @ displacement**2 + costs[1] @ displacement
    )


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(("step", "side"), [(-1, 84), (0, 96), (1, 110)])
def test_compute_part_boxes_recovers_shift_and_scale(noise, step, side, mirrored):
    texture, shape = noise(20, 20), (6, 8)

    def draw_scene(left, top, side):
        image = np.full((400, 500, 3), 128, np.uint8)
        image[top : top + side, left : left + side] = cv2.resize(texture, (side, side))
        return image, np.array([left, top, left + side, top + side], float)

    window, anchors = np.array([122.0, 100, 378, 292]), np.array([[2, 3]])
    reference, _ = draw_scene(170, 132, 96)
    cells = PatchExtractor(reference, multiscale=False)(window, shape, False).fine[0, 6:12, 7:13]
    parts = PartFilters(
        (cells - cells.mean()).astype(np.float32)[None], anchors, np.zeros((1, 2, 3))
    )
    # Two cells to the right, on the grid of the scale at which the texture has its first size.
    image, expected = draw_scene(250 - side // 2, 196 - 4 * side // 6, side)
    if mirrored:
        image, expected = image[:, ::-1].copy(), geometry.flip_boxes(expected, 500)

    displacements = get_displacements(
        extract_object_vector(
            PatchExtractor(image, multiscale=True)(window, shape, mirrored), parts
        ),
        1,
    )
    assert displacements.tolist() == [[2, 0, step]]
    boxes = compute_part_boxes(
        window[None], np.array([mirrored]), shape, anchors, displacements[None]
    )
    np.testing.assert_allclose(boxes[0, 0], expected, atol=1.5)


def test_choose_anchors_greedy_by_energy():
    root_filter = np.zeros((6, 10, 32), np.float32)
    root_filter[3:, 7:, 0], root_filter[:3, :3, 0], root_filter[:3, 4:7, 0] = 2, 1, -5
    assert choose_anchors(root_filter, HOG, 2).tolist() == [[6, 14], [0, 0]]


def test_choose_anchors_centres_part_on_thin_filter():
    assert choose_anchors(np.ones((2, 16, 32), np.float32), HOG, 3)[:, 0].tolist() == [-1] * 3
