import pytest

from mixdet.errors import InputError
from mixdet.evaluate.devkit import read_results, write_results
from mixdet.evaluate.table import DetectionTable


def test_write_results_one_based_round_trip(tmp_path):
    path = tmp_path / "comp3_det_test_cat.txt"
    boxes = [[0, 0, 10, 20], [1, 1, 2, 2], [0.5, 2, 3, 4]]
    table = DetectionTable.from_columns(
        ["007", "007", "my cat"], ["cat", "dog", "cat"], [1, 2, 1 / 3], boxes
    )
    write_results(path, table, "cat")
    assert path.read_text().splitlines()[0] == "007 1.0 1.0 1.0 10.0 20.0"

    loaded = read_results(path, "cat")
    assert loaded.images.tolist() == ["007", "my cat"]
    assert loaded.scores.tolist() == [1, 1 / 3]
    assert loaded.boxes.tolist() == [boxes[0], boxes[2]]


def test_write_results_empty_table(tmp_path):
    write_results(tmp_path / "cat.txt", DetectionTable.concatenate([]), "cat")
    assert read_results(tmp_path / "cat.txt", "cat").boxes.shape == (0, 4)


@pytest.mark.parametrize("line", ["a 1 2 3 4", "a nan 1 2 3 4", "a 0,5 1 2 3 4", "a"])
def test_read_results_names_invalid_line(tmp_path, line):
    path = tmp_path / "cat.txt"
    path.write_text(f"a 1 1 1 2 2\n\n{line}\n")
    with pytest.raises(InputError, match=r"cat\.txt, line 3"):
        read_results(path, "cat")
