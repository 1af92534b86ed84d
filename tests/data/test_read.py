import json
import shutil

import numpy as np
import pytest

from mixdet.data.read import read_dataset
from mixdet.data.records import load_index, save_index
from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.evaluate.coco_file import write_coco
from mixdet.evaluate.csv_file import write_csv
from mixdet.evaluate.table import ImageResult


@pytest.fixture
def broken_builder(builder):
    for name in ("good", "cut", "garbled", "lost"):
        builder.write_voc(name)
    truncated = builder.root / "cut.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-500])
    builder.write_text("garbled.xml", "<annotation><obj")
    (builder.root / "lost.jpg").unlink()
    return builder


def test_raise_if_broken_lists_all_errors(broken_builder):
    with pytest.raises(InputError, match=r"(?s)--skip-broken.*cut\.jpg.*garbled\.xml.*lost\.xml"):
        broken_builder.read_dataset().raise_if_broken()


def test_read_dataset_skip_broken(broken_builder):
    dataset = broken_builder.read_dataset(skip_broken=True)
    assert [record.name for record in dataset.pictures] == ["good"]
    assert [issue.fatal for issue in dataset.issues] == [False] * 3


def test_read_dataset_without_images(broken_builder):
    assert list(broken_builder.read_splits(need_images=False)) == ["cut", "good", "lost"]


@pytest.mark.parametrize(
    ("relative_path", "message"), [("", "no annotations found"), ("x", "no such file")]
)
def test_read_dataset_no_annotations(builder, relative_path, message):
    builder.write_image("a.jpg")
    with pytest.raises(InputError, match=message):
        builder.read_dataset(relative_path)


@pytest.mark.parametrize(
    ("invalid_box", "message"),
    [
        (("cat", 5, 5, 5, 5), "under 2 pixels"),
        (("cat", 200, 5, 300, 40), "outside the image"),
        (("cat", "1,5", 5, 30, 40), "not a number"),
        (("cat", 1, 5, "inf", 40), "not a number"),
        ((" ", 1, 5, 30, 40), "no class name"),
        (("c\tat", 1, 5, 30, 40), "control character"),
        (("cat", 11, 21, 50, 60), "repeats"),
    ],
)
def test_read_dataset_invalid_box(builder, invalid_box, message):
    builder.write_voc("a", [("cat", 11, 21, 50, 60), invalid_box])
    issue = builder.read_single_issue()
    assert (issue.fatal, issue.skipped_box) == (False, True)
    assert issue.message.startswith("object 2")
    assert message in issue.message
    assert builder.read_dataset().pictures[0].boxes.tolist() == [[10, 20, 50, 60]]


def test_read_dataset_clips_boxes(builder):
    builder.write_voc("a", [("cat", 0, 0, 50, 60), ("cat", 51, 21, 150, 60)])
    assert builder.read_dataset().pictures[0].boxes.tolist() == [[0, 0, 50, 60], [50, 20, 100, 60]]
    assert builder.read_single_issue().message.startswith("object 2")


@pytest.mark.parametrize(("declared", "exif_applied"), [((100, 80), False), ((80, 100), True)])
def test_read_dataset_exif_from_declared_size(builder, declared, exif_applied):
    builder.write_voc("a", size=declared)
    builder.write_image("a.jpg", orientation=6)
    record = builder.read_single_record()
    assert (record.exif_applied, (record.width, record.height)) == (exif_applied, declared)


def test_read_dataset_ambiguous_exif(builder):
    builder.write_voc("a")
    builder.write_image("a.jpg", orientation=3)
    assert "EXIF" in builder.read_single_issue().message


@pytest.mark.parametrize(("declared", "fatal"), [((0, 0), False), ((200, 160), True)])
def test_read_dataset_declared_size_mismatch(builder, declared, fatal):
    builder.write_voc("a", size=declared)
    assert builder.read_single_issue().fatal == fatal
    assert [record.width for record in builder.read_dataset().pictures] == ([] if fatal else [100])


def test_read_dataset_copy_of_test_image(builder):
    builder.write_voc("train/a"), builder.write_voc("train/copy"), builder.write_voc("test/b")
    shutil.copy(builder.root / "test/b.jpg", builder.root / "train/copy.jpg")
    assert (
        builder.read_splits()
        == builder.read_splits(need_images=False)
        == {"a": "train", "b": "test"}
    )
    assert builder.read_single_issue().file.name == "copy.jpg"


def test_read_dataset_unannotated_image(builder):
    builder.write_voc("empty", [])
    builder.write_image("unlabelled.jpg")
    assert list(builder.read_splits()) == ["empty"]
    assert builder.read_single_issue().file.name == "unlabelled.jpg"


def test_read_dataset_redundant_format(builder):
    builder.write_voc("a")
    builder.write_text("export.json", '{"images": [], "categories": []}')
    assert "read as VOC XML" in builder.read_single_issue().message


def test_read_dataset_stray_preferred_format(builder):
    builder.write_voc("a"), builder.write_image("b.jpg"), builder.write_image("c.jpg")
    builder.write_text("boxes.csv", "".join(f"{name}.jpg,1,1,30,30,dog\n" for name in "abc"))
    assert (
        "is VOC XML, but adds no image to those read as CSV" in builder.read_single_issue().message
    )


def test_load_index_special_characters(builder, tmp_path):
    labels = ("a/b", "../x", "$(id)", "<b>", "=1+1", "traffic light", "Car", "car")
    builder.write_voc("$(id) é", [(label, 11, 21, 50, 60) for label in labels])
    save_index(tmp_path / "index.h5", builder.read_dataset().pictures)
    (record,) = load_index(tmp_path / "index.h5")
    assert (record.name, record.labels) == ("$(id) é", labels)
    assert "'Car' and 'car' have similar names" in builder.read_single_issue().message


@pytest.mark.parametrize(
    ("name", "images", "boxes", "issues"),
    [
        ("bccd", 363, 4871, 3),
        ("chess-coco", 286, 2866, 15),
        ("chess-yolo", 14, 110, 0),
        ("faces-imglab", 9, 43, 0),
    ],
)
def test_read_dataset_real_data(shared, name, images, boxes, issues):
    """Of bccd's 364 images, 1 is a near-duplicate of a test image. Of chess-coco's 289, 3 are."""
    dataset = read_dataset(shared / "data" / name)
    assert len(dataset.pictures) == images
    assert sum(len(record.boxes) for record in dataset.pictures) == boxes
    assert [issue.fatal for issue in dataset.issues] == [False] * issues
    assert {record.split for record in dataset.pictures} == {"train", "val", "test"}


@pytest.mark.parametrize("corners", [(50, 60, 11, 21), (50, 21, 11, 60), (11, 60, 50, 21)])
def test_read_dataset_swapped_corners(builder, corners):
    builder.write_voc("a", [("cat", *corners)])
    assert builder.read_single_record().boxes.tolist() == [[10, 20, 50, 60]]


@pytest.mark.parametrize(
    ("skipped", "region"),
    [
        (("", 11, 21, 50, 60), [8, 18, 52, 62]),
        (("cat", 30, 30, 30, 30), [27, 27, 32, 32]),
        (("cat", "?", 21, 50, 60), [0, 0, 100, 80]),
        (("cat", 0.1, 0.2, 0.5, 0.6), [0, 0, 100, 80]),
        (("cat", 1100, 21, 1500, 60), [0, 0, 100, 80]),
    ],
)
def test_load_index_ignore_regions(builder, tmp_path, skipped, region):
    builder.write_voc("a"), builder.write_voc("b", [skipped]), builder.write_voc("c")
    save_index(tmp_path / "index.h5", builder.read_dataset().pictures)
    assert [p.ignore_regions.tolist() for p in load_index(tmp_path / "index.h5")] == [
        [],
        [region],
        [],
    ]


def test_read_dataset_directory_per_class(builder):
    for name in "ab":
        builder.write_image(f"images/{name}.jpg")
        for label in ("cat", "dog"):
            builder.write_text(
                f"labels/{label}/{name}.xml", builder.format_voc([(label, 11, 21, 50, 60)])
            )
    assert builder.read_dataset().issues == []
    builder.write_text("labels/dog/b.xml", "<annotation><obj")
    actual = [
        (p.labels, p.is_fully_ignored) for p in builder.read_dataset(skip_broken=True).pictures
    ]
    assert actual == [(("cat", "dog"), False), (("cat",), True)]


def test_read_dataset_same_stem_conflict(builder):
    builder.write_voc("day1/a")
    builder.write_text("day2/a.xml", builder.format_voc([("cat", 60, 1, 90, 30)]))
    issue = builder.read_single_issue()
    assert issue.fatal
    assert "other boxes" in issue.message


def write_detections(builder, name):
    """Write a detection file as `mixdet detect` or, depending on `name`, another tool does."""
    actual = Detections(np.array([[1.0, 1, 30, 30]]), np.array([0.5]), ("dog",))
    results = [ImageResult("a.jpg", 100, 80, actual)]
    with builder.create_path(name).open("w") as file:
        if name == "found.csv":
            write_csv(file, results)
        elif name == "other.csv":
            file.write("filename,class,xmin,ymin,xmax,ymax,confidence\na.jpg,dog,1,1,30,30,0.4")
        elif name == "bare.json":
            file.write('[{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "score": 0.3}]')
        else:
            write_coco(file, [] if name == "none.json" else results, ["dog"])
    if name == "saved anew.json":
        builder.write_text(
            name, json.dumps(json.loads(builder.create_path(name).read_text()), indent=1)
        )


@pytest.mark.parametrize(
    "name", ["found.csv", "other.csv", "bare.json", "found.json", "none.json", "saved anew.json"]
)
def test_read_dataset_rejects_detections(builder, name):
    builder.write_image("a.jpg")
    write_detections(builder, name)
    for relative_path in ("", name):
        with pytest.raises(InputError, match="holds detections"):
            builder.read_dataset(relative_path)
    builder.write_text("labels.csv", "a.jpg,10,20,50,60,cat")
    assert [record.labels for record in builder.read_dataset().pictures] == [("cat",)]


def test_read_dataset_ignores_visualizations(builder):
    builder.write_image("a.jpg"), builder.write_image("a.boxes.jpg")
    (
        builder.write_text("a.txt", "0 0.3 0.5 0.4 0.5"),
        builder.write_text("data.yaml", "train: .\nnames: [cat]"),
    )
    assert builder.read_single_record().name == "a"


def test_read_dataset_unknown_format(builder):
    builder.write_image("a.jpg"), builder.write_text("a.tfrecord", "")
    builder.write_text("via.json", '{"_via_settings": {}}')
    with pytest.raises(InputError, match=r"1 \.tfrecord.*via\.json.*_via_settings.*as COCO JSON"):
        builder.read_dataset()
