"""Tiles, mosaics and scale selection, from the annotations alone."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.modeling.mixture import MIN_WINDOW_FILL
from mixdet.training.class_training import create_svm_config
from mixdet.training.config import TrainingConfig
from mixdet.training.scanner_plan import MAX_SCALE, ScannerPlan
from mixdet.training.task import find_trainable_classes


@pytest.fixture
def plan(make_record):
    splits = ["train"] * 9 + ["val"] * 6
    records = [
        make_record(str(i), [(10, 10, 70, 70)], ignore_regions=[(80, 80, 100, 100)], split=split)
        for i, split in enumerate(splits)
    ]
    return ScannerPlan(records, ["cat"], TrainingConfig("hog", mosaics=1))


@pytest.mark.parametrize("split", ["train", "val"])
def test_mosaics_use_images_of_one_split(plan, split):
    mosaics = [sample for sample in plan.get_samples(split) if sample in plan.mosaics]
    sources = {crop.record.placements[0].record for mosaic in mosaics for crop in mosaic.placements}
    assert sources == {record for record in plan.records if record.split == split}


def test_samples_keep_ignore_regions(plan):
    for sample in [*plan.tiles, *plan.mosaics]:
        assert len(sample.ignore_regions) == len(sample.placements)
        assert sample.ignore_regions[:, 2:] == pytest.approx(
            np.array([p.target_box[2:] for p in sample.placements])
        )


def test_mosaics_depend_on_seed(plan):
    same_seed, other_seed = (
        replace(plan, config=replace(plan.config, seed=seed)) for seed in (0, 1)
    )
    np.testing.assert_array_equal(same_seed.mosaics[0].boxes, plan.mosaics[0].boxes)
    assert (other_seed.mosaics[0].boxes != plan.mosaics[0].boxes).any()


@given(
    st.tuples(st.integers(1000, 9000), st.integers(1000, 6000)),
    st.integers(0, 999),
)
def test_tiles_contain_each_positive_once_and_untruncated(make_record, size, seed):
    rng = np.random.default_rng(seed)
    sides = np.exp(rng.uniform(np.log(25), np.log(900), (20, 1))) * rng.uniform(0.8, 1, (20, 2))
    corners = rng.uniform(0, size - sides)
    record = make_record("a", np.hstack([corners, corners + sides]), split="train")
    record = replace(record, width=size[0], height=size[1])
    plan, counts = ScannerPlan([record], ["cat"], TrainingConfig("hog")), Counter()
    for tile in plan.tiles:
        indices, (crop,) = tile.source_indices[~tile.difficult], tile.placements
        counts.update(indices.tolist())
        assert (record.boxes[indices, :2] >= crop.source_box[:2]).all()
        assert (record.boxes[indices, 2:] <= crop.source_box[2:]).all()
    assert counts == Counter(range(20))


def test_create_svm_config_large_hog_dataset(make_record):
    records = [make_record(str(i), [(10, 10, 26, 26)], split="train") for i in range(2000)]
    config = TrainingConfig("hog", mosaics=0)
    large, small = (ScannerPlan(subset, ["cat"], config) for subset in (records, records[1:]))
    large_config, default_config = (create_svm_config(plan, "cat", 100) for plan in (large, small))
    assert large_config.rounds > default_config.rounds
    assert large_config.level_cells > default_config.level_cells
    assert large_config.c / large_config.sharing == pytest.approx(
        default_config.c / default_config.sharing
    )
    assert large.window_sizes["cat"] == pytest.approx(1.5 * small.window_sizes["cat"])


@pytest.fixture
def make_training_record(make_record):
    def create_record(*sizes, split="train", label="cat", side=1000):
        boxes = [(0, 0, width, height) for width, height in sizes]
        record = make_record("a", boxes, labels=[label] * len(boxes), split=split)
        return replace(record, width=side, height=side)

    return create_record


def get_scale(records, labels=("cat",)):
    return ScannerPlan(records, labels, TrainingConfig("hog")).features.scale


def test_features_scale_decreases_with_object_size(make_training_record):
    tiny, small, huge = (
        get_scale([make_training_record(*[(side, side)] * 5)]) for side in (5, 40, 566)
    )
    assert MAX_SCALE == tiny > small > 1 > huge


@pytest.mark.parametrize("side", [30, 50, 90, 140, 566])
def test_window_sizes_reach_half_size_objects(make_training_record, side):
    plan = ScannerPlan([make_training_record(*[(side, side)] * 5)], ["cat"], TrainingConfig("hog"))
    min_size = MIN_WINDOW_FILL * plan.window_sizes["cat"] / plan.features.scale
    assert min_size == pytest.approx(side / 2, rel=0.1)


def test_features_scale_follows_smallest_class_and_ignores_outlier(make_training_record):
    cats, mice = (
        make_training_record((3, 3), *[(90, 90)] * 4),
        make_training_record(*[(24, 24)] * 5, label="mouse"),
    )
    assert get_scale([cats, mice]) == get_scale([make_training_record(*[(90, 90)] * 5)])
    assert (
        get_scale([cats, mice], ["cat", "mouse"])
        == get_scale([mice], ["mouse"])
        > get_scale([cats])
    )


def test_find_trainable_classes_small_objects_in_large_images(make_training_record):
    assert find_trainable_classes([make_training_record(*[(30, 30)] * 5, side=8000)]) == (
        ["cat"],
        {},
    )


@pytest.mark.parametrize(("size", "reason"), [((8, 8), "too small"), ((400, 10), "too thin")])
def test_find_trainable_classes_skips_unusable_sizes_and_ignores_test(
    make_training_record, size, reason
):
    records = [
        make_training_record(*[size] * 5),
        make_training_record(*[(60, 60)] * 9, split="test"),
        make_training_record(*[(30, 30)] * 5, label="dog"),
    ]
    labels, skipped = find_trainable_classes(records)
    assert labels == ["dog"]
    assert reason in skipped["cat"]


@pytest.fixture
def create_plan(make_record):
    def create_plan_with_negatives(negative_count, side=500, use_negatives=None):
        records = [make_record(f"positive {i}", [(10, 10, 40, 40)]) for i in range(60)]
        records += [make_record(f"negative {i}") for i in range(negative_count)]
        records = [replace(record, split="train", width=side, height=side) for record in records]
        return ScannerPlan(records, ["cat"], TrainingConfig("hog"), use_negatives=use_negatives)

    return create_plan_with_negatives


@pytest.mark.parametrize(
    ("count", "use_negatives", "expected"),
    [(4, None, 0), (5, None, 5), (1000, None, 0), (1, True, 1), (1000, True, 1000), (9, False, 0)],
)
def test_negative_records_by_count(create_plan, count, use_negatives, expected):
    assert len(create_plan(count, use_negatives=use_negatives).negative_records) == expected


def test_plan_negatives_keep_scale_mosaics_and_mining_budget(create_plan):
    before, after = create_plan(0), create_plan(40)
    assert (after.features.scale, after.window_sizes) == (
        before.features.scale,
        before.window_sizes,
    )
    np.testing.assert_equal([m.boxes for m in after.mosaics], [m.boxes for m in before.mosaics])
    assert create_svm_config(after, "cat", 60) == create_svm_config(before, "cat", 60)


def test_get_sample_scale_of_negatives_matches_small_objects(create_plan):
    plan = create_plan(40)
    expected = plan.get_sample_scale(plan.tiles[0])
    assert [*map(plan.get_sample_scale, plan.negative_tiles)] == pytest.approx([expected] * 40)


def test_exhaustive_tiles_are_limited_by_budget(create_plan):
    assert len(create_plan(40).exhaustive_tiles) == 40
    assert 40 < len(create_plan(900, side=900).exhaustive_tiles) < 900


def test_negative_tiles_include_tiles_of_large_images(create_plan):
    plan = create_plan(5, side=4000)
    assert len(plan.negative_tiles) == 5 + 60
    assert not any(tile.labels for tile in plan.negative_tiles)
