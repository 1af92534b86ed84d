"""LabelMe JSON: one file per image, with a list of shapes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixdet.data.parsing import (
    NO_AREA_ERROR,
    JsonObject,
    ParseResult,
    RawAnnotation,
    RawRecord,
    convert_ellipse_to_box,
    convert_points_to_box,
    get_objects,
    merge_grouped_shapes,
    parse_number,
    read_items,
)
from mixdet.data.paths import DatasetDirectory
from mixdet.io.files import read_json

NAME = "LabelMe JSON"
SUFFIXES = (".json",)

_AREA_SHAPES = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")


def matches_content(content: Any) -> bool:
    """Return whether the JSON value `content` is a LabelMe annotation."""
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each of `files`."""
    return read_items(files, lambda file: [_read_file(file, directory)])


def _read_file(file: Path, directory: DatasetDirectory) -> RawRecord:
    document = read_json(file)
    shapes = merge_grouped_shapes(
        (_parse_shape(shape, f"shape {i}"), shape.get("group_id"), _get_shape_type(shape))
        for i, shape in enumerate(get_objects(file, document, "shapes"), 1)
    )
    annotations = [shape for shape in shapes if shape.label != "_background_"]
    image = directory.find_image_for_annotation(file, str(document.get("imagePath") or ""))
    size = parse_number(document.get("imageWidth")), parse_number(document.get("imageHeight"))
    return RawRecord(file, image, directory.get_split(file), annotations, size)


def _get_shape_type(shape: JsonObject) -> str:
    return str(shape.get("shape_type") or "polygon").strip().lower()


def _parse_shape(shape: JsonObject, location: str) -> RawAnnotation:
    label = "" if shape.get("label") is None else str(shape["label"]).strip()
    box, shape_type = convert_points_to_box(shape.get("points")), _get_shape_type(shape)
    if shape_type == "circle" and math.isfinite(box[0]):  # The centre, then a point on the circle.
        x, y = map(parse_number, shape["points"][0])
        radius = math.dist(box[:2], box[2:])
        box = convert_ellipse_to_box(x, y, radius, radius)
    flags = shape | shape["flags"] if isinstance(shape.get("flags"), dict) else shape
    error = "" if shape_type in _AREA_SHAPES else NO_AREA_ERROR.format(shape_type)
    error = "marks an ignore region" if label == "__ignore__" else error
    return RawAnnotation.from_flags(label, box, location, flags, error)
