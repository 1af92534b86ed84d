"""The token grid, the tiles and the augmented views of a box head's training."""

from dataclasses import replace

import numpy as np
import pytest

from mixdet.box_head.network import CELLS_PER_TOKEN
from mixdet.errors import InputError
from mixdet.training.box_head.fit import load_pretrained_parameters
from mixdet.training.box_head.plan import BoxHeadPlan
from mixdet.training.box_head.targets import compute_targets
from mixdet.training.config import PRESETS, TrainingConfig

CORNER_COLOURS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.uint8)


@pytest.fixture
def create_plan(make_record):
    def create_plan_of_boxes(boxes, size=(400, 300), count=8, **settings):
        records = [
            make_record(str(i), boxes, split="val" if i % 4 == 3 else "train") for i in range(count)
        ]
        records = [replace(record, width=size[0], height=size[1]) for record in records]
        return BoxHeadPlan(records, ["cat"], TrainingConfig(**{"flip": "horizontal"} | settings))

    return create_plan_of_boxes


def draw_object(record):
    """Return an image whose one object has a different colour in each quadrant."""
    image = np.zeros((record.height, record.width, 3), np.uint8)
    left, top, right, bottom = record.boxes[0].astype(int)
    quadrants = CORNER_COLOURS.repeat((bottom - top) // 2, 0).repeat((right - left) // 2, 1)
    image[top:bottom, left:right] = quadrants
    return image


@pytest.mark.parametrize(
    ("flip", "rotate", "orientation_count", "handedness_count"),
    [
        ("none", False, 1, 1),
        ("horizontal", False, 2, 2),
        ("both", False, 4, 2),
        ("none", True, 4, 1),
        ("horizontal", True, 8, 2),
    ],
)
def test_mosaics_boxes_follow_pixels_in_every_orientation(
    create_plan, flip, rotate, orientation_count, handedness_count
):
    plan, orientations = create_plan([(60, 40, 180, 120)], flip=flip, rotate=rotate), set()
    for view in plan.mosaics:
        image = view.compose_image(draw_object)
        assert image.shape[:2] == (view.height, view.width) == (16 * 18, 16 * 24)
        for left, top, right, bottom in view.boxes[~view.difficult]:
            xs, ys = (np.linspace(a, b, 11)[[1, 9]] for a, b in ((left, right), (top, bottom)))
            corners = image[ys.astype(int)[[0, 0, 1, 1]], xs.astype(int)[[0, 1, 1, 0]]]
            colours = [CORNER_COLOURS.reshape(4, 3).tolist().index(c) for c in corners.tolist()]
            assert sorted(colours) == [0, 1, 2, 3]
            orientations.add(tuple(colours))
    assert len(orientations) == orientation_count
    assert len({order[order.index(0) - 1] for order in orientations}) == handedness_count


def test_mosaics_keep_splits_apart(create_plan):
    views = create_plan([(60, 40, 180, 120)]).mosaics
    assert {view.split for view in views} == {"train", "val"}
    assert all(crop.record.split == view.split for view in views for crop in view.placements)


def test_mosaics_ignore_oriented_objects_when_mirrored(create_plan, make_record):
    plan = create_plan([(60, 40, 180, 120), (200, 40, 300, 120)])
    records = [replace(record, labels=("cat", "arrow")) for record in plan.records]
    plan = replace(plan, records=records, labels=["arrow", "cat"])
    vars(plan)["oriented_classes"] = {"arrow"}
    mirrored = [view for view in plan.mosaics if view.orientation.is_mirrored]
    assert sum(len(view.get_positives("cat")) for view in mirrored) > 10
    for view in mirrored:
        assert not len(view.get_positives("arrow"))
        np.testing.assert_array_equal(view.ignore_regions, view.get_boxes("arrow"))


@pytest.mark.parametrize(
    ("side", "count", "expected"), [(99, 8, 432), (16, 8, 768), (16, 900, 432)]
)
def test_token_count_follows_object_size_and_budget(create_plan, side, count, expected):
    plan = create_plan([(0, 0, side, side)], count=count)
    assert (plan.token_count, plan.zoom, len(plan.tiles)) == (expected, 1, count)


def test_tiles_enlarge_tiny_objects(create_plan):
    plan = create_plan([(900, 700, 920, 720), (3000, 2000, 3020, 2020)], (4000, 3000), count=1)
    sides = np.concatenate([tile.token_boxes[~tile.difficult] for tile in plan.tiles])
    assert plan.zoom > 4
    assert plan.tiles[0].difficult.all()
    assert len(sides) >= 2
    assert len(plan.tiles) < 12
    np.testing.assert_allclose(sides[:, 2:] - sides[:, :2], 0.8, rtol=0.2)


def test_compute_targets_concentric_difficult_and_empty(create_plan):
    plan = create_plan([(100, 50, 300, 250), (180, 130, 220, 170), (0, 0, 50, 50)])
    view, rng = plan.tiles[0].mark_difficult(np.array([0, 0, 1], bool)), np.random.default_rng(0)
    targets, shape = (
        compute_targets(plan, view, 8, rng),
        np.multiply(plan.grid_shape, CELLS_PER_TOKEN),
    )
    ids, weights = targets.object_ids.reshape(shape), targets.cell_weights.reshape(shape)
    assert (ids[18, 24], ids[18, 18]) == (1, 0)
    assert (weights[2, 2], weights[-1, -1]) == (0, 1)
    assert set(targets.object_ids[targets.refined_cells]) == {0, 1}
    empty = compute_targets(plan, view.mark_difficult(np.ones(3, bool)), 8, rng)
    assert not empty.priors.any()


@pytest.mark.parametrize("settings", [{"rotate": True}, {"flip": "both"}])
def test_config_hog_rejects_other_orientations(settings):
    with pytest.raises(InputError, match="needs features 'dinov2'"):
        TrainingConfig("hog", **settings)


def test_presets_rise_in_cost_and_have_pretrained_networks(create_plan):
    plan = create_plan([[0, 0, 10, 10]], count=100)
    plans = [replace(plan, config=plan.config.apply_preset(name)) for name in PRESETS]
    assert [(item.token_count, item.zoom) for item in plans] == [(192, 1), (768, 1), (1296, 1)]
    widths = [len(load_pretrained_parameters(item)["input.weight"]) for item in plans]
    assert widths == [2 * 384, 4 * 384, 4 * 384]


def test_apply_preset_rejects_unknown_name_and_hog():
    with pytest.raises(InputError, match="one of fast, balanced, accurate, got 'slow'"):
        TrainingConfig().apply_preset("slow")
    with pytest.raises(InputError, match="preset 'fast' needs features 'dinov2', got 'hog'"):
        TrainingConfig("hog").apply_preset("fast")
