import json

import pytest


def create_document(*annotations, file_name="a.jpg", category=7):
    clean = {"id": 1, "image_id": 4, "category_id": category, "bbox": [10, 20.5, 40, 30]}
    return {
        "images": [{"id": 4, "file_name": file_name, "width": 100, "height": 80}],
        "categories": [{"id": 0, "name": "unused"}, {"id": category, "name": " café "}],
        "annotations": [clean | changes for changes in annotations],
    }


def write_annotations(builder, content, name="labels.json", encoding="utf-8"):
    builder.write_text(name, json.dumps(content, ensure_ascii=False), encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("changes", [{}, {"image_id": "4", "category_id": 7.0, "iscrowd": "0"}])
def test_read_dataset_coco_xywh_to_corners(builder, encoding, changes):
    builder.write_image("images/a.jpg")
    write_annotations(
        builder, create_document(changes, file_name="D:\\old\\a.jpg"), encoding=encoding
    )
    record = builder.read_single_record()
    assert (record.labels, record.boxes.tolist()) == (("café",), [[10, 20.5, 50, 50.5]])
    assert not record.difficult.any()


@pytest.mark.parametrize("flag", [{"iscrowd": 1}, {"ignore": True}, {"attributes": {"ignore": 1}}])
def test_read_dataset_coco_difficult_flags(builder, flag):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document(flag))
    assert builder.read_single_record().difficult.tolist() == [True]


def test_read_dataset_coco_official_layout(builder):
    for category, split in enumerate(["train", "test", "val"], 1):
        builder.write_image(f"{split}2017/a.jpg")
        write_annotations(
            builder,
            create_document({}, category=category),
            f"annotations/instances_{split}2017.json",
        )
    dataset = builder.read_dataset()
    assert dataset.issues == []
    assert [p.name for p in dataset.pictures] == [f"{p.split}2017/a.jpg" for p in dataset.pictures]
    assert dataset.category_ids["café"] == 2
    assert dataset.image_ids["test2017/a.jpg"] == 4
    assert builder.read_splits("annotations/instances_val2017.json") == {"a": "val"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": 9}, "unknown image_id 9"),
        ({"category_id": [9]}, "unknown category_id [9]"),
        ({"bbox": [1, 2, 3]}, "missing or not a number"),
    ],
)
def test_read_dataset_coco_invalid_annotation(builder, changes, message):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document(changes))
    issue = builder.read_single_issue()
    assert message in issue.message
    assert issue.skipped_box
    assert builder.read_splits() == {"a": "train"}


@pytest.mark.parametrize(
    ("section", "value", "message"),
    [
        ("images", [{"id": 1}], "has no 'file_name'"),
        ("annotations", [3], "must be a list of objects"),
        ("categories", [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}], "have the id 1"),
    ],
)
def test_read_dataset_coco_malformed_file(builder, section, value, message):
    write_annotations(builder, create_document() | {section: value})
    issue = builder.read_single_issue()
    assert issue.fatal
    assert message in issue.message


def test_read_dataset_coco_image_in_two_splits(builder):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document({}), "train.json")
    write_annotations(builder, create_document({}, {"bbox": [0, 0, 9, 9]}), "test.json")
    (record,) = builder.read_dataset().pictures
    assert (record.split, len(record.boxes)) == ("test", 2)
    assert "also listed" in builder.read_single_issue().message


@pytest.mark.parametrize(
    "changes",
    [
        {"bbox": [10, 20, 50, 50], "bbox_mode": 0},
        {"bbox": [10, 20, 50, 50], "bbox_mode": "BoxMode.XYXY_ABS"},
        {"bbox": [10, 20, 50, 50], "area": 1200},
        {"bbox": [10, 20, 50, 50], "segmentation": [[10, 20, 50, 30, 20, 50]]},
        {"bbox": [10, 20, 40, 30], "area": 300, "bbox_mode": 1},
        {"bbox": [10, 20, 40, 30], "area": 1200, "score": 1.0},
        {"bbox": [50, 50, -40, -30]},
        {"bbox": [], "segmentation": [[10, 20, 50, 30, 20, 50]]},
        {"bbox": [15, 15, 30, 40], "attributes": {"rotation": 270.0}},
    ],
)
def test_read_dataset_coco_box_modes(builder, changes):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document(changes))
    assert builder.read_single_record().boxes.tolist() == [[10, 20, 50, 50]]


def test_read_dataset_coco_unknown_box_mode(builder):
    write_annotations(builder, create_document({"bbox_mode": 4}))
    assert "bbox_mode must be xywh or xyxy in pixels, got 4" in builder.read_single_issue().message


def test_read_dataset_coco_crowd_flag(builder):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document({"iscrowd": 1}, {"ignore": 1, "bbox": [0, 0, 9, 9]}))
    assert builder.read_single_record().crowd.tolist() == [True, False]


@pytest.mark.parametrize("second", ["a.jpg", "video2/a.jpg"])
def test_read_dataset_coco_one_file_with_two_ids(builder, second):
    builder.write_image("a.jpg")
    content = create_document({}, {"image_id": 5, "bbox": [60, 0, 9, 9]})
    content["images"].append({"id": 5, "file_name": second})
    write_annotations(builder, content)
    assert "id 4 and id 5 both name" in builder.read_single_issue().message
    assert builder.read_splits(skip_broken=True) == {}


def test_read_dataset_coco_conflicting_files(builder):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document({}), "labels.json")
    write_annotations(builder, create_document({"bbox": [11, 21, 40, 30]}), "old.json")
    assert builder.read_single_issue().fatal


def test_read_dataset_coco_orphan_annotations(builder):
    builder.write_image("a.jpg")
    write_annotations(builder, create_document({"image_id": "a"}))
    assert builder.read_dataset().pictures[0].is_fully_ignored
    write_annotations(builder, create_document() | {"annotations": None})
    assert builder.read_splits() == {}
