from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.data.paths import parse_split_name
from mixdet.data.splits import assign_splits, create_validation_split, folds


@pytest.fixture(scope="module")
def create_train_records(make_record):
    def create_records(contents):
        return [
            make_record(str(i), [[0, 0, 9, 9]] * len(labels), labels=labels, split="train")
            for i, labels in enumerate(contents)
        ]

    return create_records


def get_val_names(records, seed):
    return {
        record.name for record in create_validation_split(records, seed) if record.split == "val"
    }


@given(labels=st.lists(st.sampled_from("abcd"), min_size=1, max_size=40), seed=st.integers(0, 99))
def test_create_validation_split_stratifies(create_train_records, labels, seed):
    records = create_validation_split(
        create_train_records([[label, "common"] for label in labels]), seed
    )
    for label in set(labels):
        splits_by_group = {record.split for record in records if label in record.labels}
        assert splits_by_group == ({"train", "val"} if labels.count(label) > 1 else {"train"})


def test_create_validation_split_seed(create_train_records):
    records = create_train_records([["a"]] * 40 + [[]] * 20)
    assert len(get_val_names(records, 0)) == 15
    assert get_val_names(records, 0) == get_val_names(records, 0) != get_val_names(records, 1)


@given(seed=st.integers(0, 99))
def test_assign_splits_identical_files(create_train_records, seed):
    records = [
        replace(p, digest=str(i % 8)) for i, p in enumerate(create_train_records([["a"]] * 16))
    ]
    assigned, _ = assign_splits(records, seed, Path())
    assert len({(record.digest, record.split) for record in assigned}) == 8
    assert sum(record.split == "val" for record in assigned) == 4


@given(seed=st.integers(0, 99))
def test_create_validation_split_keeps_train_image(create_train_records, seed):
    records = create_validation_split(
        create_train_records([["a", "z"], ["b", "z"], ["a"], ["b"]]), seed
    )
    assert {x for p in records if p.split == "train" for x in p.labels} == {"a", "b", "z"}


@given(seed=st.integers(0, 99))
def test_folds_stratified_and_grouped(create_train_records, seed):
    records = create_train_records([["rare"]] * 3 + [["a"]] * 12 + [[]] * 6)
    records[3:5] = [replace(record, digest="same") for record in records[3:5]]
    actual_folds = folds(records, 3, seed)
    for label, expected in (("rare", 1), ("a", 4)):
        assert [sum(label in record.labels for record in fold) for fold in actual_folds] == [
            expected
        ] * 3
    assert [len(fold) for fold in actual_folds] == [7] * 3
    assert sorted(sum(p.digest == "same" for p in fold) for fold in actual_folds) == [0, 0, 2]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("TESTING", "test"),
        ("testset", "test"),
        ("instances_val2017", "val"),
        ("testImages", "test"),
        ("train_val", "trainval"),
        ("latest", None),
        ("train_test_split", None),
    ],
)
def test_parse_split_name_variants(name, split):
    assert parse_split_name(name) == split
