"""CSV and COCO JSON detections."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.evaluate.cells import escape_csv_field, from_cell
from mixdet.evaluate.coco_file import read_coco, write_coco
from mixdet.evaluate.csv_file import read_csv, write_csv
from mixdet.evaluate.table import ImageResult

UNSAFE_NAMES = [
    "=1+1",
    "+x",
    "-x",
    "@x",
    "\t=1",
    "007",
    "1e5",
    "1.10",
    "1-2",
    "3/4",
    "MAR1",
    "true",
]
SAFE_NAMES = ["a/b", "../x", "$(id)", "<b>", "Car", "car", "7", "traffic light", "'tis", "007.jpg"]
NAMES = [*UNSAFE_NAMES, *SAFE_NAMES, "'=1", " x ", 'a,"b";c', "a\r\nb", "é猫", "NA"]
HEADER = "image,label,score,xmin,ymin,xmax,ymax"


def write_detections(path, names):
    """Write one detection per image, labelled with the image's name."""
    box, score = np.array([[0.5, 2, 30.25, 40]], np.float32), np.array([-0.1], np.float32)
    results = [ImageResult(name, 64, 48, Detections(box, score, [name])) for name in names]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".json":
            write_coco(file, results, names)
        else:
            write_csv(file, results)
    return path


@pytest.mark.parametrize("names", [NAMES, []])
@pytest.mark.parametrize(("name", "read"), [("d.csv", read_csv), ("d.json", read_coco)])
def test_write_and_read_round_trip(tmp_path, name, read, names):
    table = read(write_detections(tmp_path / name, names))
    assert table.images.tolist() == table.labels.tolist() == names
    assert table.scores.tolist() == [-0.1] * len(names)
    assert table.boxes.tolist() == [[0.5, 2, 30.25, 40]] * len(names)


def test_write_csv_escapes_only_unsafe_names(tmp_path):
    with write_detections(tmp_path / "d.csv", UNSAFE_NAMES + SAFE_NAMES).open(newline="") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert labels == [f"'{name}" for name in UNSAFE_NAMES] + SAFE_NAMES


@given(st.text() | st.text("'= 07e-a\t"))
def test_from_cell_inverts_escaping(name):
    assert from_cell(escape_csv_field(name)) == name
    assert not escape_csv_field(name).startswith(tuple("=+-@\t\r"))


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{HEADER}\r\na,é,-0.5,1,2,3.5,4\r\n",
        f"{HEADER}\ra,é,-5E-01,1,2,3.5,4",
        f"sep=;\n{HEADER.replace(',', ';')}\na;é;-0,5;1;2;3,5;4\n;;;;;;\n",
        f"{HEADER}\na,é,-0.5,1,2,3.5,4\n".replace(",", "\t"),
        f'Results,,\n\n{HEADER.upper()},\n\n a , "é", -0.5,1,2,3.5,4,\n',
        "note,label,image,xmin,ymin,xmax,ymax,score\nsure,é,a,1,2,3.5,4,-0.5\n",
    ],
)
def test_read_csv_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "d.csv").write_bytes(text.encode())
    table = read_csv(tmp_path / "d.csv")
    assert [*table.images, *table.labels, *table.scores] == ["a", "é", -0.5]
    assert table.boxes.tolist() == [[1, 2, 3.5, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (f"{HEADER},score\n", "no header row"),
        (f"{HEADER}\na,é,1,1,2,3,4\n", "not UTF-8"),
        (f"{HEADER}\n\na,b,nan,1,2,3,4\n", "line 3: score must .* got 'nan'"),
        (f'{HEADER}\na,b,1,1,2,"1,234",4\n', "line 2: xmax must .* got '1,234'"),
        (f"{HEADER}\na,b,0,5,1,2,3,4\n", "line 2: expected 7 .* got 8"),
        (f"{HEADER}\na,b,1,1,2\n", "line 2: expected 7 .* got 5"),
        (f"{HEADER}\n,b,1,1,2,3,4\n", "line 2: the image or the label is empty"),
        (f"{HEADER}\na,b,1,10,20,3,4\n", "line 2: .* not sizes"),
        (f'{HEADER}\n"a,b,1,1,2,3,4\n', "line 2: .*unexpected end"),
    ],
)
def test_read_csv_invalid_input(tmp_path, text, message):
    (tmp_path / "d.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=rf"d\.csv.*{message}"):
        read_csv(tmp_path / "d.csv")


def test_write_coco_uses_xywh_boxes(tmp_path):
    document = json.loads(write_detections(tmp_path / "d.json", ["a"]).read_text())
    assert document["annotations"][0]["bbox"] == [0.5, 2, 29.75, 38]
    assert document["images"] == [{"id": 1, "file_name": "a", "width": 64, "height": 48}]


def test_read_coco_results_list_uses_dataset_ids(tmp_path):
    path = tmp_path / "d.json"
    path.write_text('[{"image_id": 5, "category_id": 9, "bbox": [1, 2, 3, 4], "score": 1}]')
    table = read_coco(path, [(5, "a")], [(9, "cat")])
    assert [*table.images, *table.labels, *table.boxes[0]] == ["a", "cat", 1, 2, 4, 6]
    with pytest.raises(InputError, match="has only ids"):
        read_coco(path)
    with pytest.raises(InputError, match="id 5 is used by two images"):
        read_coco(path, [(5, "a"), (5, "b")], [(9, "cat")])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]", "", "not valid JSON"),
        ('"score"', '"confidence"', "annotations.0.score: Field required"),
        ("-0.1", "NaN", "annotations.0.score: .*finite"),
        ("29.75", "-1", "annotations.0.bbox.2"),
        ('"image_id": 1', '"image_id": 8', "no image has id 8"),
        ('"category_id": 1', '"category_id": 8', "no category has id 8"),
    ],
)
def test_read_coco_invalid_input(tmp_path, old, new, message):
    path = write_detections(tmp_path / "d.json", ["a"])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"d\.json.*{message}"):
        read_coco(path)
