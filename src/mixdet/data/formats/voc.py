"""PASCAL VOC XML: one file per image, in the devkit's layout or near the images."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from lxml import etree

from mixdet.data.parsing import (
    INVALID_BOX,
    Box,
    ClassList,
    ParseResult,
    RawAnnotation,
    RawRecord,
    convert_centre_to_box,
    convert_points_to_box,
    parse_flag,
    parse_number,
    read_items,
    rotate_box,
)
from mixdet.data.paths import VOC_SUBSET_FILE, DatasetDirectory, write_lines
from mixdet.data.records import LabelledImage
from mixdet.io.files import Element, read_lines, read_xml
from mixdet.ops.boxes import to_voc

NAME = "VOC XML"
SUFFIXES = (".xml",)
IMAGE_DIRECTORY = "JPEGImages"

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def matches_content(content: Element) -> bool:
    """Return whether the XML root `content` is a VOC annotation."""
    return content.tag == "annotation"


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each of `files`, and the class list of each labelmap.txt above them."""
    yield from read_items(files, lambda file: [_read_file(file, directory)])
    label_maps = {file.parent.parent / "labelmap.txt" for file in files}
    yield from read_items(sorted(f for f in label_maps if f.is_file()), _read_label_map)


def _read_label_map(file: Path) -> Iterator[ClassList]:
    """Yield the names in CVAT's rows of `name:colour:parts:actions`, without its background."""
    names = [line.rsplit(":", 3)[0] for line in read_lines(file) if not line.startswith("#")]
    yield ClassList(tuple(name for name in names if name != "background"))


def _read_file(file: Path, directory: DatasetDirectory) -> RawRecord:
    root, annotations = read_xml(file), []
    for position, element in enumerate(root.iter("object"), 1):
        attributes = {  # Written by CVAT.
            item.findtext("name", "").strip(): item.findtext("value")
            for item in element.iterfind("attributes/attribute")
        }
        flags = attributes | {child.tag: child.text for child in element}
        for box in [] if parse_flag(flags.get("deleted")) else _compute_boxes(element):
            box = rotate_box(box, attributes.get("rotation"))
            label = element.findtext("name") or ""
            annotations.append(RawAnnotation.from_flags(label, box, f"object {position}", flags))
    if root.xpath(".//bndbox[not(ancestor::object)]"):
        annotations.append(
            RawAnnotation("", INVALID_BOX, "a <bndbox>", error="is outside any <object>")
        )
    image = directory.find_image_for_annotation(file, root.findtext("filename", ""))
    size = parse_number(root.findtext("size/width")), parse_number(root.findtext("size/height"))
    return RawRecord(file, image, directory.get_split(file), annotations, size)


def _compute_boxes(element: Element) -> Iterator[Box]:
    """Yield the <bndbox> boxes of an <object>, or else roLabelImg's or LabelMe's shape."""
    bndboxes = element.findall("bndbox")
    if not bndboxes and element.find("robndbox") is not None:
        keys = "cx", "cy", "w", "h", "angle"
        x, y, width, height, angle = (
            parse_number(element.findtext(f"robndbox/{key}")) for key in keys
        )
        yield rotate_box(convert_centre_to_box(x, y, width, height), math.degrees(angle))
    elif not bndboxes and (points := element.findall("polygon/pt")):
        yield convert_points_to_box([[p.findtext("x"), p.findtext("y")] for p in points])
    else:
        for bndbox in bndboxes or [element]:
            xmin, ymin, xmax, ymax = (parse_number(bndbox.findtext(tag)) for tag in CORNERS)
            (xmin, xmax), (ymin, ymax) = sorted([xmin, xmax]), sorted([ymin, ymax])
            yield xmin - 1, ymin - 1, xmax, ymax  # VOC pixels are 1-based and inclusive.


def write_labels(root: Path, images: Sequence[LabelledImage], class_names: Sequence[str]) -> None:
    """Write the labels of `images` under `root`, in integer pixels."""

    def add_element(parent: Element, tag: str, **children: object) -> Element:
        element = etree.SubElement(parent, tag)
        for name, value in children.items():
            etree.SubElement(element, name).text = str(value)
        return element

    for image in images:
        annotation = etree.Element("annotation")
        add_element(annotation, "filename").text = image.path.name
        add_element(annotation, "size", width=image.width, height=image.height, depth=3)
        corners = to_voc(image.boxes.round()).astype(int)
        for label, box in zip(image.labels, corners, strict=True):
            element = add_element(annotation, "object", name=label, truncated=0, difficult=0)
            add_element(element, "bndbox", **dict(zip(CORNERS, box, strict=True)))
        text = etree.tostring(annotation, encoding="unicode", pretty_print=True)
        write_lines(root / "Annotations" / f"{image.path.stem}.xml", [text.rstrip()])
    # CVAT requires these two files.
    write_lines(root / VOC_SUBSET_FILE, [image.path.stem for image in images])
    write_lines(root / "labelmap.txt", [f"{label}:::" for label in class_names])
