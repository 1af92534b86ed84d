import numpy as np
import pytest

from mixdet.errors import InputError

ROW = "0 0.3 0.5 0.4 0.5"


def write_annotations(builder, rows=ROW, config="train: train/images\nnames: [cat]"):
    builder.write_image("train/images/a.PNG")
    builder.write_text("train/labels/a.txt", rows, "utf-8-sig")
    builder.write_text("data.yaml", config)


@pytest.mark.parametrize(
    "rows", [ROW, f"\r\n {ROW} \r\n\r\n", f"{ROW} 0.9", "0.0\t0.1 0.25 0.5 0.3 0.2 0.75"]
)
def test_read_dataset_yolo_boxes_and_polygons(builder, rows):
    write_annotations(builder, rows)
    np.testing.assert_allclose(builder.read_single_record().boxes, [[10, 20, 50, 60]])


def test_read_dataset_yolo_kpt_shape(builder):
    write_annotations(builder, f"{ROW} 0.9 0.9 2 0.8 0.8 2", "names: [cat]\nkpt_shape: [2, 3]")
    np.testing.assert_allclose(builder.read_single_record().boxes, [[10, 20, 50, 60]])


@pytest.mark.parametrize(
    "paths",
    [
        "train: ../train/images",
        "train: D:\\old\\train\\images",
        "path: /content/old\ntrain: [train/images]\ntest:",
        "train: train.txt",
        "",
    ],
)
def test_read_dataset_yolo_stale_paths(builder, paths):
    write_annotations(builder, config=f"{paths}\nnames: [cat]")
    builder.write_text("train.txt", "./train/images/a.PNG\n")
    assert builder.read_single_record().labels == ("cat",)


@pytest.mark.parametrize("name", ["no", "007", "null", "1e3"])
def test_read_dataset_yolo_names_stay_strings(builder, name):
    write_annotations(builder, config=f"names:\n  0: {name}\n  5: other")
    assert builder.read_single_record().labels == (name,)


def test_read_dataset_yolo_empty_label_file(builder):
    write_annotations(builder, "")
    assert builder.read_single_record().boxes.shape == (0, 4)


def test_read_dataset_yolo_val_equals_train(builder):
    write_annotations(builder, config="train: train/images\nval: train/images\nnames: [cat]")
    assert builder.read_splits() == {"a": "train"}


def test_read_dataset_yolo_orphan_files(builder):
    write_annotations(builder, "3 0.5 0.5 0.1 0.1", "train: train\ntest: gone/test\nnames: [cat]")
    builder.write_image("train/images/unlabelled.jpg")
    builder.write_text("train/labels/orphan.txt", ROW)
    dataset = builder.read_dataset()
    actual = {issue.file.name: issue.fatal for issue in dataset.issues}
    assert actual == dict.fromkeys(["a.txt", "data.yaml", "orphan.txt", "unlabelled.jpg"], False)
    assert [record.name for record in dataset.pictures] == ["a"]


@pytest.mark.parametrize("row", ["0 30 40 40 40", "cat 0.3 0.5 0.4 0.5", "0 0,3 0,5 0,4 0,5", "0"])
def test_read_dataset_yolo_invalid_row(builder, row):
    write_annotations(builder, f"{ROW}\n{row}")
    issue = builder.read_single_issue()
    assert issue.fatal
    assert "a.txt: line 2" in str(issue)


def write_labelled_image(builder, image, labels):
    builder.write_image(image), builder.write_text(labels, ROW)


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("Images/a.jpg", "labels/a.txt"),
        ("images/Day1/A.jpg", "LABELS/day1/a.TXT"),
        ("images/a.jpg", "labels/a.jpg.txt"),
        ("JPEGImages/a.jpg", "labels/a.txt"),
        ("photos/a.jpg", "photos/labels/a.txt"),
    ],
)
def test_read_dataset_yolo_label_file_locations(builder, image, labels):
    write_labelled_image(builder, image, labels)
    builder.write_text("data.yaml", f"train: {image.split('/')[0].lower()}\nnames: [cat]")
    assert builder.read_single_record().labels == ("cat",)


@pytest.mark.parametrize(
    ("image", "other_file", "is_empty"),
    [
        ("train/images/b.jpg", "notes.md", True),
        ("train/backgrounds/b.jpg", "notes.md", True),
        ("train/images/b.jpg", "elsewhere/b.txt", False),
        ("train/images/b.jpg", "train/labels/b (1).txt", False),
        ("train/not yet/b.jpg", "notes.md", False),
    ],
)
def test_read_dataset_yolo_missing_label_file(builder, image, other_file, is_empty):
    write_annotations(builder, config="train: train\nnames: [cat]")
    write_labelled_image(builder, image, other_file)
    assert list(builder.read_splits()) == ["a", "b"][: 1 + is_empty]


def test_read_dataset_yolo_image_in_other_format(builder):
    write_annotations(builder)
    builder.write_image("train/images/b.jpg"), builder.write_text("more.csv", "b.jpg,1,1,20,20,cat")
    assert [(p.name, p.labels) for p in builder.read_dataset().pictures] == [
        ("a", ("cat",)),
        ("b", ("cat",)),
    ]


@pytest.mark.parametrize("stated", ["../other/images", "{root}/other/images", "test.txt"])
def test_read_dataset_yolo_existing_path_takes_precedence(builder, stated):
    for parent in ("mine", "other"):
        write_labelled_image(builder, f"{parent}/images/a.jpg", f"{parent}/labels/a.txt")
    builder.write_text("mine/test.txt", str(builder.root / "other/images/a.jpg"))
    test = stated.format(root=builder.root)
    builder.write_text("mine/data.yaml", f"train: images\ntest: {test}\nnames: [cat]")
    assert builder.read_splits("mine") == {
        "mine/images/a.jpg": "train",
        "other/images/a.jpg": "test",
    }


def test_read_dataset_yolo_missing_path_collision(builder):
    write_labelled_image(builder, "images/a.jpg", "labels/a.txt")
    builder.write_text("data.yaml", "train: images\ntest: ../holdout/images\nnames: [cat]")
    assert builder.read_splits() == {"a": "train"}
    assert "not found" in builder.read_single_issue().message


@pytest.mark.parametrize(
    ("files", "label"),
    [
        ({"classes.txt": "cat\r\n"}, "cat"),
        ({"labels/classes.txt": "cat", "classes.txt": "dog"}, "cat"),
        ({"data/obj.names": "cat\n\n"}, "cat"),
        ({"data.yaml": "train: images\nnc: 1"}, "0"),
        ({"data.yaml": "train: images\nnc: 1", "classes.txt": "cat"}, "cat"),
        ({}, "0"),
    ],
)
def test_read_dataset_yolo_names_file_precedence(builder, files, label):
    write_labelled_image(builder, "images/a.jpg", "labels/a.txt")
    for name, text in files.items():
        builder.write_text(name, text)
    assert builder.read_single_record().labels == (label,)


@pytest.mark.parametrize("config", ["names: [cat", "test: images", ""])
def test_read_dataset_yolo_invalid_config(builder, config):
    write_annotations(builder, config=config)
    issue = builder.read_single_issue()
    assert (issue.file.name, issue.fatal) == ("data.yaml", True)


def test_read_dataset_yolo_scored_rows(builder):
    builder.write_image("a.jpg"), builder.write_text("labels/a.txt", f"{ROW} 0.87\r\n")
    with pytest.raises(InputError, match="rows with scores"):
        builder.read_dataset()


def test_read_dataset_yolo_darknet_lists(builder):
    for name in "ab":
        write_labelled_image(builder, f"obj/{name}.jpg", f"obj/{name}.txt")
    builder.write_image("obj/c.jpg")
    (
        builder.write_text("train.txt", "data/obj/a.jpg"),
        builder.write_text("test.txt", "data/obj/b.jpg"),
    )
    assert builder.read_splits() == {"a": "train", "b": "test"}
