"""Label Studio JSON: a list of tasks, each an image with its annotations."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mixdet.data.parsing import (
    DEFAULT_LABEL,
    INVALID_BOX,
    NO_AREA_ERROR,
    Box,
    JsonObject,
    ParseResult,
    RawAnnotation,
    RawRecord,
    ValidationIssue,
    convert_ellipse_to_box,
    convert_points_to_box,
    get_objects,
    parse_flag,
    parse_number,
    read_items,
    rotate_box,
)
from mixdet.data.paths import DatasetDirectory
from mixdet.io.files import FileError, read_json
from mixdet.io.images import is_image

NAME = "Label Studio JSON"
SUFFIXES = (".json",)

_AREA_SHAPES = ("rectangle", "polygon", "ellipse")
_OTHER_SHAPES = ("keypoint", "brush", "bitmask", "magicwand", "vector")
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-(?=[^/]*$)")


def matches_content(content: Any) -> bool:
    """Return whether the JSON value `content` is a list of tasks."""
    return isinstance(content, list) and any(
        isinstance(task, dict) and "data" in task and "annotations" in task for task in content
    )


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each annotated task in `files`."""

    def read_file(file: Path) -> Iterator[ParseResult]:
        tasks = enumerate(get_objects(file, {"tasks": read_json(file)}, "tasks"), 1)
        return read_items(tasks, lambda item: [_read_task(file, *item, directory)])

    return read_items(files, read_file)


def _read_task(
    file: Path, position: int, task: JsonObject, directory: DatasetDirectory
) -> ParseResult:
    key, split = f"task {task.get('id', position)}", directory.get_list_split(file)
    stated = _get_image_path(file, key, task.get("data"))
    image = directory.resolve_image(stated, file, split)
    if not image.is_file():
        image = directory.resolve_image(_UPLOAD_PREFIX.sub("", stated), file, split)
    items = [
        a
        for a in get_objects(file, task, "annotations")[::-1]
        if not parse_flag(a.get("was_cancelled"))
    ]
    if not items:
        return ValidationIssue(image, "its task was skipped, or has no annotation yet; excluded")
    best = max(items, key=lambda a: (parse_flag(a.get("ground_truth")), str(a.get("updated_at"))))

    regions = defaultdict(list)  # A region's shape and class may be two results with one id.
    for index, result in enumerate(get_objects(file, best, "result")):
        regions[str(result.get("id") or index)].append(result)
    annotations = [a for results in regions.values() for a in _parse_region(results, key)]
    split = split or directory.get_split(image)
    return RawRecord(file, image, split, annotations, key=key, exif_applied=True)


def _get_image_path(file: Path, key: str, data: object) -> str:
    """Return the path in the image URL of a task's `data`. Local storage uses the query `d`."""
    values = data.values() if isinstance(data, dict) else []
    paths = [unquote(str(value).split("?d=")[-1].split("?")[0]).strip() for value in values]
    images = [path for path in paths if is_image(Path(path))]
    if len({Path(path).name for path in images}) != 1:
        raise FileError(file, f"the data of {key} must name one image file, got {len(images)}")
    return images[0].split("://")[-1]


def _get_labels(value: JsonObject) -> list[str]:
    """Return a region's labels, or else its taxonomy paths as `a/b`, or else its choices."""
    keys = [key for key in value if key.endswith("labels")] + ["taxonomy", "choices"]
    labels = next(filter(None, map(value.get, keys)), "" if keys[2:] else DEFAULT_LABEL)
    return [
        "/".join(map(str, label)) if isinstance(label, list) else str(label)
        for label in (labels if isinstance(labels, list) else [labels])
    ]


def _parse_region(results: list[JsonObject], key: str) -> Iterator[RawAnnotation]:
    value: JsonObject = {}
    for result in results:
        value |= result["value"] if isinstance(result.get("value"), dict) else {}
    for result in results:
        shape = str(result.get("type")).strip().lower().removesuffix("labels")
        if shape in _AREA_SHAPES + _OTHER_SHAPES or (len(results) == 1 and "x" in value):
            size = (
                parse_number(result.get("original_width")),
                parse_number(result.get("original_height")),
            )
            error = "" if shape in _AREA_SHAPES else NO_AREA_ERROR.format(shape)
            box, location = (
                _compute_box(shape, value, size),
                f"region {result.get('id', '')!r} of {key}",
            )
            for label in _get_labels(value):
                yield RawAnnotation(label, box, location, error=error, normalised=True)


def _compute_box(shape: str, value: JsonObject, size: tuple[float, float]) -> Box:
    """Return normalised corners from percentages. A rotation needs the image's aspect ratio."""
    degrees = value.get("rotation")
    has_size = all(1 <= side < math.inf for side in size)
    aspect = (size[0] / size[1] if has_size else math.nan) if degrees else 1
    x, y = aspect * parse_number(value.get("x")), parse_number(value.get("y"))
    match shape:
        case "rectangle":
            width, height = (
                aspect * parse_number(value.get("width")),
                parse_number(value.get("height")),
            )
            box = rotate_box((x, y, x + width, y + height), degrees, pivot=(x, y))
        case "ellipse":
            rx, ry = aspect * parse_number(value.get("radiusX")), parse_number(value.get("radiusY"))
            box = convert_ellipse_to_box(x, y, rx, ry, degrees)
        case "polygon":
            box, aspect = convert_points_to_box(value.get("points")), 1
        case _:
            box = (x, y, x, y) if shape == "keypoint" else INVALID_BOX
    return box[0] / aspect / 100, box[1] / 100, box[2] / aspect / 100, box[3] / 100
