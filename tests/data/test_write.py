"""The layouts of pre-labels, and reading them beside other batches.

benchmarks/label_importers.py checks the same layouts with other tools' parsers.
"""

import shutil
import zipfile

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from mixdet.data.records import LabelledImage
from mixdet.data.write import WRITERS, ImageDirectory, create_dataset_directory

LAYOUTS = {
    "yolo": "classes.txt data.yaml images/train/a.jpg labels/train/a.txt ultralytics.yaml",
    "voc": "Annotations/a.xml ImageSets/Main/default.txt JPEGImages/a.jpg labelmap.txt",
    "coco": "annotations/instances_default.json images/default/a.jpg",
}
BOX = [10, 20, 50, 60]


def write_prelabels(output, format_name, sources, label="dog"):
    writer = WRITERS[format_name]
    with create_dataset_directory(output) as root:
        destination = ImageDirectory(root / writer.IMAGE_DIRECTORY)
        paths = [destination.add_image(source, source.stem) for source in sources]
        images = [LabelledImage(path, 100, 80, [label], np.array([BOX])) for path in paths]
        writer.write_labels(root, images, ["unused", label])
    return output


@pytest.mark.parametrize("format_name", LAYOUTS)
def test_write_labels_layout(builder, tmp_path, format_name):
    path = write_prelabels(tmp_path / "out.zip", format_name, [builder.write_image("a.jpg")])
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
    assert sorted(names) == LAYOUTS[format_name].split()
    assert set(tmp_path.iterdir()) == {builder.root, path}


def test_write_labels_yolo_has_val_only_for_ultralytics(builder, tmp_path):
    root = write_prelabels(tmp_path / "out", "yolo", [builder.write_image("a.jpg")])
    expected = {"train": "images/train", "names": {0: "unused", 1: "dog"}}
    assert yaml.safe_load((root / "data.yaml").read_text()) == expected
    expected["val"] = "images/train"
    assert yaml.safe_load((root / "ultralytics.yaml").read_text()) == expected


def test_write_labels_coco_loads_in_pycocotools(builder, tmp_path):
    root = write_prelabels(tmp_path / "out", "coco", [builder.write_image("a.jpg")])
    dataset = COCO(root / "annotations/instances_default.json")
    (annotation,) = dataset.anns.values()
    assert annotation["bbox"] == [10, 20, 40, 40]
    assert dataset.cats[annotation["category_id"]] == {"id": 2, "name": "dog"}
    assert dataset.imgs[annotation["image_id"]]["file_name"] == "a.jpg"
    assert {"info", "licenses"} <= set(dataset.dataset)  # Roboflow requires both.


def write_voc_batch(builder):
    builder.write_devkit(["a", "b", "c"], train=["a"], val=["b"], test=["c"])


def write_yolo_batch(builder):
    for stem, split in zip("abc", ("train", "val", "test"), strict=True):
        builder.write_image(f"images/{split}/{stem}.jpg")
        builder.write_text(f"labels/{split}/{stem}.txt", "0 0.3 0.5 0.4 0.5")
    config = "train: images/train\nval: images/val\ntest: images/test\nnames: [cat]"
    builder.write_text("data.yaml", config)


@pytest.mark.parametrize("write_batch", [write_voc_batch, write_yolo_batch])
@pytest.mark.parametrize("format_name", LAYOUTS)
@pytest.mark.parametrize("output", ["second", "second.zip"])
def test_read_dataset_prelabels_beside_splits(builder, write_batch, format_name, output):
    write_batch(builder)
    names = ("c.png", "new.jpg", "test1.jpg")  # The first has the stem of the test image.
    sources = [builder.write_image(f"../photos/{name}") for name in names]
    write_prelabels(builder.root / output, format_name, sources)
    dataset = builder.read_dataset()
    assert dataset.issues == []
    assert sorted((r.labels[0], r.path.stem, r.split) for r in dataset.pictures) == [
        *(("cat", "a", "train"), ("cat", "b", "val"), ("cat", "c", "test")),
        *(("dog", "c", "train"), ("dog", "new", "train"), ("dog", "test1", "train")),
    ]
    np.testing.assert_allclose([r.boxes[0] for r in dataset.pictures], [BOX] * 6)


@pytest.mark.parametrize("write_batch", [write_voc_batch, write_yolo_batch])
@pytest.mark.parametrize("format_name", LAYOUTS)
def test_read_dataset_prelabelled_copy_of_test_image(builder, write_batch, format_name):
    write_batch(builder)
    others = [builder.write_image(f"../photos/{index}.jpg") for index in range(7)]
    write_prelabels(builder.root / "second", format_name, [*builder.root.rglob("c.jpg"), *others])
    records = builder.read_dataset().pictures
    assert [(r.labels, r.split) for r in records if r.path.stem == "c"] == [(("cat",), "test")]
    assert len(records) == 10


def test_read_dataset_prelabel_zip_is_ignored_once_extracted(builder):
    sources = [builder.write_image("../photos/a.jpg")]
    shutil.unpack_archive(write_prelabels(builder.root / "x.zip", "voc", sources), builder.root)
    builder.write_text("Annotations/a.xml", builder.format_voc())
    assert [record.labels for record in builder.read_dataset().pictures] == [("cat",)]
