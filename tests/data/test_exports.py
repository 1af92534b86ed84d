"""Labelling tools' exports, and directories that combine several of them."""

import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from mixdet.errors import InputError

BOX = [10, 20, 50, 60]
YOLO_BOX = "0.3 0.5 0.4 0.5"


def write_coco(builder, annotation, name="labels.json", image="a.jpg", **sections):
    document = {
        "images": [{"id": 1, "file_name": image, "width": 100, "height": 80}],
        "categories": [{"id": 9, "name": "ant"}, {"id": 2, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 2} | annotation],
    }
    builder.write_text(name, json.dumps(document | sections))


def write_yolo_batch(builder, batch, names=None, config=None):
    builder.write_image(f"{batch}/images/{batch}.jpg")
    builder.write_text(f"{batch}/labels/{batch}.txt", f"0 {YOLO_BOX}")
    if names:
        builder.write_text(f"{batch}/classes.txt", "\n".join(names))
    if config:
        builder.write_text(f"{batch}/data.yaml", f"train: images\nnames: {config}")


def read_labels(builder):
    dataset = builder.read_dataset()
    dataset.raise_if_broken()
    return {record.name: record.labels for record in dataset.pictures}


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [8, 25, 32, 50], "segmentation": []},
        {"bbox": [10, 20, 40, 40], "segmentation": [[10, 20, 50, 30, 20, 60]]},
    ],
)
def test_read_dataset_label_studio_coco_exif(builder, annotation):
    builder.write_image("a.jpg", orientation=6)
    write_coco(builder, annotation, info={"contributor": "Label Studio"})
    record = builder.read_single_record()
    assert (record.exif_applied, record.width, record.height) == (True, 80, 100)
    np.testing.assert_allclose(record.boxes, [[8, 25, 40, 75]])


def test_read_dataset_label_studio_coco_newest_annotation(builder):
    builder.write_image("a.jpg")
    images = [{"id": image_id, "file_name": "a.jpg"} for image_id in (1, 2)]
    info = {"contributor": "Label Studio"}
    write_coco(builder, {"bbox": [10, 20, 40, 40]}, info=info, images=images)
    assert read_labels(builder) == {"a": ("cat",)}


@pytest.mark.parametrize("box", [BOX, [0, 0, 100, 80], [30, 0, 60, 80], [90, 70, 100, 80]])
@pytest.mark.parametrize("compressed", [False, True])
def test_read_dataset_coco_rle_without_bbox(builder, box, compressed):
    mask = np.zeros((80, 100), np.uint8, order="F")
    mask[box[1] : box[3], box[0] : box[2]] = 1
    mask[box[1] + 2 : box[1] + 7, box[0] + 3] = 0
    transitions = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    counts = np.diff([0, *transitions, mask.size]).tolist()
    counts = coco_mask.encode(mask)["counts"].decode() if compressed else counts
    builder.write_image("a.jpg")
    write_coco(builder, {"segmentation": {"size": [80, 100], "counts": counts}})
    assert builder.read_single_record().boxes.tolist() == [box]


@pytest.mark.parametrize(("attributes", "crowd"), [({"occluded": False}, False), (None, True)])
def test_read_dataset_cvat_coco_mask_is_not_crowd(builder, attributes, crowd):
    builder.write_image("a.jpg")
    annotation = {"bbox": [10, 20, 40, 40], "segmentation": {"counts": []}, "iscrowd": 1}
    write_coco(builder, annotation | {"attributes": attributes})
    assert builder.read_single_record().crowd.tolist() == [crowd]


@pytest.mark.parametrize(
    ("group_id", "expected"), [(3, [BOX]), (0, [[10, 20, 20, 30], [40, 50, 50, 60]])]
)
def test_read_dataset_cvat_grouped_shapes(builder, group_id, expected):
    builder.write_image("a.jpg")
    common = f'label="cat" group_id="{group_id}"'
    builder.write_text(
        "annotations.xml",
        f'<annotations><image name="a.jpg"><polygon {common} points="10,20;20,20;20,30"/>'
        f'<mask {common} left="40" top="50" width="10" height="10"/></image></annotations>',
    )
    assert builder.read_single_record().boxes.tolist() == expected


def test_read_dataset_label_studio_taxonomy(builder):
    builder.write_image("a.jpg")
    shape = {"points": [[10, 25], [50, 75]]}
    results = [
        {"id": "r", "type": "polygon", "value": shape},
        {"id": "r", "type": "taxonomy", "value": shape | {"taxonomy": [["insect", "moth"]]}},
    ]
    task = {"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}
    builder.write_text("export.json", json.dumps([task]))
    assert builder.read_single_record().labels == ("insect/moth",)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("0.7 0.5 0.2 0.25 0.65 0.5 0.7 0.4 0.75 0.5", [60, 30, 80, 50]),
        ("0.7 0.5 0.2 0.25 0.65 0.5 0.75 0.5", [60, 30, 80, 50]),
        ("0.7 0.5 0.2 0.25 0.65 0.5 2 0 0 0", [60, 30, 80, 50]),
        ("0.7 0.5 0.2 0.25 0.65 0.5 2", [60, 30, 80, 50]),
        ("0.4 0.4 0.5 0.4 0.5 0.5 0.4 0.5", [40, 32, 50, 40]),
        ("0.4 0.4 0.5 0.4 0.5 0.5 0.45 0.45 0.4 0.5", [40, 32, 50, 40]),
    ],
)
def test_read_dataset_yolo_pose_or_polygon(builder, values, expected):
    write_yolo_batch(builder, "a", config=["cat"])
    builder.write_text("a/labels/a.txt", f"0 {values}")
    np.testing.assert_allclose(builder.read_single_record().boxes, [expected])


@pytest.mark.parametrize(
    "stems", [[f"{{}}_jpg.rf.{digit * 32}" for digit in "abc"], ["{}", "{}_flip", "{}_aug_2"]]
)
def test_read_dataset_augmented_copies_share_split(builder, stems):
    for source in "abcdefgh":
        for stem in stems:
            builder.write_voc("train/" + stem.format(source))
    pairs = {(name[0], split) for name, split in builder.read_splits().items()}
    assert sorted(split for _, split in pairs) == ["train"] * 6 + ["val"] * 2


def test_read_dataset_open_images_flags(builder):
    builder.write_image("a.jpg")
    builder.write_text(
        "boxes.csv",
        "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax,IsTruncated,IsGroupOf\n"
        "a,cat,1,0.1,0.5,0.25,0.75,1,-1\na,cat,1,0,1,0,1,0,1",
    )
    record = builder.read_single_record()
    assert record.get_positives("cat").tolist() == [BOX]
    assert (record.crowd.tolist(), record.truncated.tolist()) == ([False, True], [True, False])


def test_read_dataset_csv_box_size_columns(builder):
    builder.write_image("a.jpg")
    builder.write_text("a.csv", "image,xmin,ymin,xmax,ymax,width,height\na.jpg,10,20,50,60,40,40")
    assert builder.read_single_record().boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    "shape",
    [
        "<robndbox><cx>30</cx><cy>40</cy><w>40</w><h>20</h><angle>1.5707963</angle></robndbox>",
        "<polygon><pt><x>20</x><y>20</y></pt><pt><x>40</x><y>60</y></pt></polygon>",
    ],
)
def test_read_dataset_voc_other_shapes(builder, shape):
    builder.write_image("a.jpg")
    builder.write_text(
        "a.xml", f"<annotation><object><name>cat</name>{shape}</object></annotation>"
    )
    np.testing.assert_allclose(builder.read_single_record().boxes, [[20, 20, 40, 60]], atol=1e-3)


def test_read_dataset_archive(builder):
    builder.write_text("data.tar", "")
    with pytest.raises(InputError, match="must be extracted"):
        builder.read_dataset("data.tar")
    builder.write_voc("a")
    assert "must be extracted" in builder.read_single_issue().message


@pytest.mark.parametrize("parent_config", ["", "train: .\nnames: [other]"])
def test_read_dataset_yolo_batches_use_own_names(builder, parent_config):
    write_yolo_batch(builder, "a", names=["short", "open"])
    write_yolo_batch(builder, "b", names=["open", "short"], config=["open", "short"])
    write_yolo_batch(builder, "c", config=["spur"])
    if parent_config:
        builder.write_text("data.yaml", parent_config)
    assert read_labels(builder) == {"a": ("short",), "b": ("open",), "c": ("spur",)}


def test_read_dataset_yolo_unlisted_image_is_reported(builder):
    write_yolo_batch(builder, "a")
    write_yolo_batch(builder, "b")
    builder.write_text("data.yaml", "train: a/images\nnames: [cat]")
    assert read_labels(builder) == {"a": ("cat",)}
    assert "is in no split" in builder.read_single_issue().message


def test_read_dataset_batches_in_several_formats(builder):
    builder.write_voc("voc/a", [("dog", 11, 21, 50, 60)])
    builder.write_image("coco/b.jpg")
    write_coco(builder, {"bbox": [10, 20, 40, 40]}, "coco/labels.json", "b.jpg")
    write_yolo_batch(builder, "c", names=["fox"])
    assert read_labels(builder) == {"a": ("dog",), "b": ("cat",), "c": ("fox",)}
    assert builder.read_dataset().issues == []


def test_read_dataset_second_export_of_same_images(builder):
    builder.write_voc("voc/a")
    shutil.copy(builder.root / "voc/a.jpg", builder.create_path("coco/a.jpg"))
    write_coco(builder, {"bbox": [10, 20, 40, 40]}, "coco/labels.json")
    assert read_labels(builder) == {"a": ("cat",)}
    assert any("adds no image" in issue.message for issue in builder.read_dataset().issues)


@pytest.mark.parametrize(
    ("names", "config", "expected"),
    [
        (["short", "", "open"], None, ["short", "1", "open"]),
        (None, "{2: ant, 0: short, 1: open}", ["short", "open", "ant"]),
        (None, None, list(map(str, range(11)))),
    ],
)
def test_class_names_yolo_index_equals_id(builder, names, config, expected):
    write_yolo_batch(builder, "a", names, config)
    builder.write_text("a/labels/a.txt", f"{len(expected) - 1} {YOLO_BOX}")
    assert builder.read_dataset().class_names == expected


def test_class_names_declared_then_sorted(builder):
    builder.write_voc("voc/b", [(label, 11, 21, 50, 60) for label in ("fox", "bee")])
    assert builder.read_dataset().class_names == ["bee", "fox"]
    builder.write_image("a.jpg")
    write_coco(builder, {"bbox": [10, 20, 40, 40]})
    assert builder.read_dataset().class_names == ["cat", "ant", "bee", "fox"]


def test_class_names_voc_label_map(builder):
    builder.write_devkit("a")
    builder.write_text(
        "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:::\ncat:::"
    )
    assert builder.read_dataset().class_names == ["dog", "cat"]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["flasks", "test_tubes"], []),
        (["crash_test", "street", "train_station"], []),
        (["helmet_train", "helmet_test", "extra"], ["helmet_test"]),
        (["train_day", "test_night"], ["test_night"]),
        (["photos", "test_images"], ["test_images"]),
    ],
)
def test_read_dataset_split_word_in_directory_name(builder, directories, expected):
    for name in directories:
        builder.write_voc(f"{name}/{name}")
    assert [name for name, split in builder.read_splits().items() if split == "test"] == expected


@pytest.mark.parametrize(("stem", "expected"), [("test_tubes", "train"), ("helmet_test", "test")])
def test_read_dataset_split_word_in_file_name(builder, stem, expected):
    builder.write_image("a.jpg")
    write_coco(builder, {"bbox": [10, 20, 40, 40]}, f"{stem}.json")
    assert builder.read_splits() == {"a": expected}


def test_class_names_omits_invalid_names(builder):
    builder.write_image("a.jpg")
    categories = [{"id": i, "name": name} for i, name in enumerate(["a\nb", " ", "cat"])]
    write_coco(builder, {"bbox": [10, 20, 40, 40]}, categories=categories)
    assert builder.read_dataset().class_names == ["cat"]
