"""CVAT for images 1.1: one XML file that lists images and their shapes."""

from collections.abc import Iterator
from pathlib import Path

from mixdet.data.parsing import (
    NO_AREA_ERROR,
    Box,
    ClassList,
    ParseResult,
    RawAnnotation,
    RawRecord,
    convert_ellipse_to_box,
    convert_points_to_box,
    convert_polygon_to_box,
    merge_grouped_shapes,
    parse_number,
    read_items,
    rotate_box,
)
from mixdet.data.paths import DatasetDirectory, parse_split_name
from mixdet.io.files import Element, FileError, read_xml

NAME = "CVAT XML"
SUFFIXES = (".xml",)


def matches_content(content: Element) -> bool:
    """Return whether the XML root `content` is a CVAT export."""
    return content.tag == "annotations" and bool(content.xpath("image|track|meta"))


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield the class list and the records of each of `files`."""
    return read_items(files, lambda file: _read_file(file, directory))


def _read_file(file: Path, directory: DatasetDirectory) -> Iterator[ParseResult]:
    root = read_xml(file)
    if root.find("track") is not None:
        raise FileError(file, "has the tracks of 'CVAT for video'; export 'CVAT for images 1.1'")
    labels = root.xpath("meta/*/labels/label[not(parent) and not(type='tag')]/name")
    yield ClassList(tuple(label.text or "" for label in labels))

    def read_image(element: Element) -> Iterator[ParseResult]:
        name, subset = element.get("name", "").strip(), element.get("subset", "").strip()
        if not name:
            raise FileError(file, "an <image> has no name attribute")
        # A project export has one image directory per subset.
        split = parse_split_name(subset) or directory.get_list_split(file)
        image = directory.resolve_image(f"{subset}/{name}" if subset else name, file, split)
        annotations = merge_grouped_shapes(
            (_parse_shape(shape, f"shape {i} of {name!r}"), _get_group_id(shape), shape.tag)
            for i, shape in enumerate((shape for shape in element if shape.tag != "tag"), 1)
        )
        size = parse_number(element.get("width")), parse_number(element.get("height"))
        key = f"id {element.get('id', name)}"
        yield RawRecord(
            file, image, split or directory.get_split(image), annotations, size, key=key
        )

    yield from read_items(root.iterfind("image"), read_image)


def _get_group_id(shape: Element) -> str | None:
    return None if shape.get("group_id") == "0" else shape.get("group_id")


def _parse_shape(shape: Element, location: str) -> RawAnnotation:
    flags = {item.get("name", ""): item.text for item in shape.iterfind("attribute")}
    has_area = shape.tag in ("box", "polygon", "ellipse", "mask")
    error = "" if has_area else NO_AREA_ERROR.format(shape.tag)
    return RawAnnotation.from_flags(
        shape.get("label", ""), _compute_box(shape), location, flags, error
    )


def _compute_box(shape: Element) -> Box:
    def get_numbers(*keys: str) -> list[float]:
        return [parse_number(shape.get(key)) for key in keys]

    match shape.tag:
        case "box":
            box = convert_polygon_to_box(get_numbers("xtl", "ytl", "xbr", "ybr"))
            return rotate_box(box, shape.get("rotation"))
        case "ellipse":
            x, y, rx, ry = get_numbers("cx", "cy", "rx", "ry")
            return convert_ellipse_to_box(x, y, rx, ry, shape.get("rotation"))
        case "mask":
            left, top, width, height = get_numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
    points = ";".join(filter(None, (part.get("points") for part in shape.iter())))
    return convert_points_to_box([point.split(",") for point in points.split(";")])
