"""Check that other tools' parsers read the boxes that `mixdet label` writes.

    python benchmarks/label_importers.py > docs/results/label-importers.csv

docs/labelling.md says how to install the tools. No model runs, and no tool can open a connection.
Every tool is tried on every format. The exit status is 1 if a documented pair fails.
"""

import csv
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, patch
from urllib.parse import unquote

import numpy as np
from PIL import Image

from mixdet.data.paths import COCO_SUBSET_FILE
from mixdet.data.records import LabelledImage
from mixdet.data.write import WRITERS, ImageDirectory, create_dataset_directory

WIDTH, HEIGHT = 200, 120
CLASS_NAMES = ["no", "unused", "open circuit", "é & 007"]
EXPECTED = {
    "a": [("no", [10, 20, 50, 70]), ("é & 007", [60.25, 5.5, 150.75, 100])],
    "day 2_b.v1": [("open circuit", [0, 0, WIDTH, HEIGHT])],
    "empty": [],
}
# The parsers import these packages, but do not use them.
STUBBED_PACKAGES = ("torch", "torchvision", "pillow_avif", "tensorboardX", "nibabel", "networkx")


class StubImporter:
    """Imports each module of `STUBBED_PACKAGES` as a mock."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if name.split(".")[0] in STUBBED_PACKAGES else None

    def create_module(self, spec):
        base_classes = {name: type(name, (), {}) for name in ("Dataset", "Module", "Tensor")}
        return MagicMock(__version__="2.9.0", __path__=[], **base_classes)

    def exec_module(self, module):
        pass


def reject_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise OSError(f"{event} is disabled in this check")


def write_dataset(directory, format_name):
    """Write `EXPECTED` to a ZIP file in `directory`, and return the path of its extracted copy."""
    writer, root = WRITERS[format_name], directory / format_name
    with create_dataset_directory(root.with_suffix(".zip")) as staging:
        destination, images = ImageDirectory(staging / writer.IMAGE_DIRECTORY), []
        for (stem, objects), suffix in zip(EXPECTED.items(), ("jpg", "png", "jpg"), strict=True):
            Image.new("RGB", (WIDTH, HEIGHT)).save(source := directory / f"source.{suffix}")
            labels, boxes = [o[0] for o in objects], np.reshape([o[1] for o in objects], (-1, 4))
            path = destination.add_image(source, stem)
            images.append(LabelledImage(path, WIDTH, HEIGHT, labels, boxes))
        writer.write_labels(staging, images, CLASS_NAMES)
    shutil.unpack_archive(root.with_suffix(".zip"), root)
    return root


def convert_xywh(x, y, width, height):
    return [x, y, x + width, y + height]


def convert_yolo_row(names, class_id, x, y, width, height):
    box = convert_xywh(x - width / 2, y - height / 2, width, height)
    return names[int(class_id)], np.multiply(box, [WIDTH, HEIGHT] * 2)


def read_with_cvat(root, format_name):
    """Detect and import the dataset with CVAT's fork of Datumaro, as CVAT's importers do."""
    import datumaro

    environment = datumaro.Environment()
    yolo_name = "yolo_ultralytics_detection"
    if yolo_name not in environment.importers:
        yolo_name = "yolov8_detection"
    name = {"yolo": yolo_name, "voc": "voc", "coco": "coco_instances"}[format_name]
    detector = environment.importers.get(name.removesuffix("_instances"))
    detection_environment = datumaro.Environment()
    detection_environment.importers.items.clear()
    detection_environment.importers.register(name, detector)
    if not detection_environment.detect_dataset(str(root), depth=4):
        raise ValueError("the layout is not detected")
    dataset = datumaro.Dataset.import_from(str(root), name, env=environment)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        boxes = [a for a in item.annotations if a.type == datumaro.AnnotationType.bbox]
        yield item.media.path, [(labels[box.label].name, box.points) for box in boxes]


def read_with_ultralytics(root, format_name):
    # On import it asks for torchvision's version, and filters PyTorch's warnings.
    with (
        patch("importlib.metadata.version", return_value="0.24.0"),
        patch("warnings.filterwarnings"),
    ):
        from ultralytics.data import utils

    with patch.object(utils, "check_font"):  # It downloads a font.
        data = utils.check_det_dataset(str(root / "ultralytics.yaml"), autodownload=False)
    assert Path(data["val"]).is_dir()
    images = sorted(map(str, Path(data["train"]).iterdir()))
    for image, label_file in zip(images, utils.img2label_paths(images), strict=True):
        arguments = image, label_file, "", False, data["nc"], 0, 0, False
        _, rows, *_, missing, _, _, corrupt, message = utils.verify_image_label(arguments)
        assert (missing, corrupt, message) == (0, 0, ""), message
        yield image, [convert_yolo_row(data["names"], *row) for row in rows]


def read_with_label_studio(root, format_name):
    from label_studio_sdk.converter.imports import coco, yolo

    output = str(root.parent / f"{format_name}-tasks.json")
    url = str(root / WRITERS[format_name].IMAGE_DIRECTORY)
    if format_name == "coco":
        file = root / COCO_SUBSET_FILE
        coco.convert_coco_to_ls(str(file), output, image_root_url=url)
    else:
        yolo.convert_yolo_to_ls(str(root), output, image_root_url=url)
    for task in json.loads(Path(output).read_text()):
        objects = []
        for value in (result["value"] for result in task["annotations"][0]["result"]):
            box = convert_xywh(*(value[key] / 100 for key in ("x", "y", "width", "height")))
            objects.append((value["rectanglelabels"][0], np.multiply(box, [WIDTH, HEIGHT] * 2)))
        yield unquote(task["data"]["image"]), objects


def read_with_roboflow(root, format_name):
    """Decode what the uploader would send for each image. Roboflow parses that on its server."""
    from roboflow.util.folderparser import parsefolder

    for image in parsefolder(str(root))["images"]:
        annotation, objects = image.get("annotationfile", {}), []
        if "rawText" in annotation:
            document = json.loads(annotation["rawText"])
            names = {category["id"]: category["name"] for category in document["categories"]}
            items = [item for item in document["annotations"] if "bbox" in item]
            objects = [(names[i["category_id"]], convert_xywh(*i["bbox"])) for i in items]
        elif annotation:
            rows = Path(f"{root}{annotation['file']}").read_text().splitlines()
            objects = [
                convert_yolo_row(annotation["labelmap"], *map(float, row.split())) for row in rows
            ]
        yield f"{root}{image['file']}", objects


def read_with_supervision(root, format_name):
    from supervision import DetectionDataset

    load, *paths = {
        "yolo": (DetectionDataset.from_yolo, "labels/train", "data.yaml"),
        "voc": (DetectionDataset.from_pascal_voc, "Annotations"),
        "coco": (DetectionDataset.from_coco, COCO_SUBSET_FILE),
    }[format_name]
    dataset = load(*(str(root / path) for path in (WRITERS[format_name].IMAGE_DIRECTORY, *paths)))
    for path, _, detections in dataset:
        names = [dataset.classes[class_id] for class_id in detections.class_id]
        yield path, list(zip(names, detections.xyxy, strict=True))


def read_with_labelimg(root, format_name):
    from libs.pascal_voc_io import PascalVocReader
    from libs.yolo_io import YoloReader

    qt_image = MagicMock(width=lambda: WIDTH, height=lambda: HEIGHT)
    for image in (root / WRITERS[format_name].IMAGE_DIRECTORY).iterdir():
        if format_name == "voc":
            reader = PascalVocReader(str(root / f"Annotations/{image.stem}.xml"))
        else:
            reader = YoloReader(str(root / f"labels/train/{image.stem}.txt"), qt_image)
        yield image, [(name, [*points[0], *points[2]]) for name, points, *_ in reader.get_shapes()]


def read_with_pycocotools(root, format_name):
    from pycocotools.coco import COCO

    dataset = COCO(root / COCO_SUBSET_FILE)
    for image_id, image in dataset.imgs.items():
        objects = [
            (dataset.cats[item["category_id"]]["name"], convert_xywh(*item["bbox"]))
            for item in dataset.imgToAnns[image_id]
        ]
        yield root / WRITERS["coco"].IMAGE_DIRECTORY / image["file_name"], objects


# Each tool's package, its reader, the formats that are documented to load, and those that do not.
TOOLS = {
    "CVAT": ("datumaro", read_with_cvat, ["yolo", "voc", "coco"], []),
    "Ultralytics": ("ultralytics", read_with_ultralytics, ["yolo"], []),
    "Label Studio": ("label-studio-sdk", read_with_label_studio, ["coco"], ["yolo"]),
    "Roboflow": ("roboflow", read_with_roboflow, ["yolo", "coco"], ["voc"]),
    "supervision": ("supervision", read_with_supervision, ["yolo", "voc", "coco"], []),
    "labelImg": ("labelImg", read_with_labelimg, ["voc"], ["yolo"]),
    "pycocotools": ("pycocotools", read_with_pycocotools, ["coco"], []),
}


def compute_max_error(images):
    """Return the largest corner error in pixels. Raises if an image or a label differs."""
    assert sorted(Path(path).stem for path, _ in images) == sorted(EXPECTED), "images differ"
    errors = []
    for path, objects in images:
        expected = EXPECTED[Path(path).stem]
        assert Path(path).is_file(), "an image is not found"
        assert [o[0] for o in objects] == [o[0] for o in expected], "labels are missing or differ"
        errors += [np.subtract(a[1], b[1]) for a, b in zip(objects, expected, strict=True)]
    error = np.abs(errors).max()
    assert error <= 1.5, "boxes differ"
    return error


def get_version(package):
    if package == "datumaro":  # CVAT's fork runs from a checkout.
        return importlib.import_module("datumaro.version").VERSION
    return importlib.metadata.version(package)


def main(directory):
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(directory)}
    sys.addaudithook(reject_network_access)
    sys.meta_path.insert(0, StubImporter())
    roots = {format_name: write_dataset(directory, format_name) for format_name in WRITERS}
    table, has_failed = csv.writer(sys.stdout, lineterminator="\n"), False
    table.writerow(["tool", "package", "version", "format", "loads", "max_error_pixels"])
    for tool, (package, read_dataset, supported, unsupported) in TOOLS.items():
        for format_name in supported + unsupported:
            try:
                with redirect_stdout(sys.stderr):
                    images = list(read_dataset(roots[format_name], format_name))
                result = ["yes", f"{compute_max_error(images):.2f}"]
            except Exception as error:
                print(f"{tool}, {format_name}: {error!r}", file=sys.stderr)
                result, has_failed = ["no", ""], has_failed or format_name in supported
            table.writerow([tool, package, get_version(package), format_name, *result])
    return has_failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        sys.exit(main(Path(temp_directory)))
