import tracemalloc

import numpy as np
import pytest

from mixdet.errors import InputError
from mixdet.training.negatives import is_background, select_negative_records

BOX = [10, 10, 50, 50]


@pytest.mark.parametrize(
    ("source", "free_count", "positive_count", "expected"),
    [
        ("free", 3, 9, 3),
        ("all", 400, 9, 409),
        ("auto", 400, 9, 400),
        ("auto", 3, 9, 12),
        ("auto", 400, 500, 900),
    ],
)
def test_select_negative_records_by_source(
    make_record, source, free_count, positive_count, expected
):
    records = [make_record("free")] * free_count + [
        make_record("cat", [BOX], difficult=[True])
    ] * positive_count
    assert (
        len(select_negative_records(records, "cat", source, np.random.default_rng(0))) == expected
    )


def test_select_negative_records_raises_without_free_images(make_record):
    with pytest.raises(InputError, match="set `negatives`"):
        select_negative_records([make_record("a", [BOX])], "cat", "free", np.random.default_rng(0))


def test_is_background_excludes_objects_and_crowds_of_class(make_record):
    crowd, dog = [0, 60, 100, 100], [60, 10, 100, 50]
    record = make_record(
        "a", [BOX, crowd, dog], labels=["cat", "cat", "dog"], difficult=[False, True, False]
    )
    windows = np.array([[12.0, 12, 52, 52], [5, 70, 20, 85], dog, [10, 10, 25, 25]])
    assert is_background(windows, record, "cat").tolist() == [False, False, True, True]


@pytest.mark.parametrize("label", ["cat", "dog"])
def test_is_background_excludes_ignore_regions(make_record, label):
    record = make_record("a", [[80, 80, 99, 99]], ignore_regions=[BOX])
    windows = np.array([BOX, [20, 20, 25, 25], [40, 40, 70, 70], [50, 10, 90, 50]], float)
    assert is_background(windows, record, label).tolist() == [False, False, False, True]


def test_is_background_memory_is_subquadratic(make_record):
    def make_grid(step, side):
        corners = np.mgrid[0:2000:step, 0:2000:step].reshape(2, -1).T.astype(float)
        return np.hstack([corners, corners + side])

    windows, record = make_grid(10, 10), make_record("a", make_grid(50, 10).tolist())
    tracemalloc.start()
    background = is_background(windows, record, "cat")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (~background).sum() == len(record.boxes)
    assert peak < len(windows) * len(record.boxes) / 8


def test_select_negative_records_skips_fully_ignored_images(make_record):
    records = [
        make_record("lost", ignore_regions=[[0, 0, 100, 100]]),
        make_record("a", ignore_regions=[BOX]),
    ]
    assert select_negative_records(records, "cat", "all", np.random.default_rng(0)) == records[1:]
