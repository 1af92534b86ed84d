"""COCO JSON: one file per split, beside its images or in an annotation directory."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, batched, starmap
from pathlib import Path
from typing import IO, Any

from mixdet.data.parsing import (
    INVALID_BOX,
    Box,
    ClassList,
    JsonObject,
    ParseResult,
    RawAnnotation,
    RawRecord,
    ValidationIssue,
    convert_polygon_to_box,
    get_objects,
    parse_number,
    read_items,
    rotate_box,
)
from mixdet.data.paths import COCO_SUBSET_FILE, DatasetDirectory
from mixdet.data.records import LabelledImage
from mixdet.io.files import FileError, read_json

NAME = "COCO JSON"
SUFFIXES = (".json",)
IMAGE_DIRECTORY = "images/default"

type IdsByName = Mapping[str, int | str]
type ImageEntries = tuple[JsonObject, Iterable[JsonObject]]

_MODE_KEYS = ("bbox_mode", "bbox_format", "box_mode", "box_format")
# The numbers and the `_abs` names are Detectron2's BoxMode.
_XYWH_MODES = ("1", "xywh_abs", "xywh", "ltwh", "coco")
_XYXY_MODES = ("0", "xyxy_abs", "xyxy", "ltrb", "x1y1x2y2", "pascal_voc")


def matches_content(content: Any) -> bool:
    """Return whether the JSON value `content` is a COCO data set."""
    return isinstance(content, dict) and "images" in content and "categories" in content


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield the records of `files`. Classes are matched by name, so ids may differ by file."""
    # Detections are scored against the test file, so its category ids are read last and prevail.
    ordered = sorted(files, key=lambda file: directory.get_list_split(file) == "test")
    return read_items(ordered, lambda file: _read_file(file, directory))


def _read_file(file: Path, directory: DatasetDirectory) -> Iterator[ParseResult]:
    document = read_json(file)
    images = _index_by_id(file, document, "images", "file_name")
    categories = _index_by_id(file, document, "categories", "name")
    labels = {key: str(category["name"]).strip() for key, category in categories.items()}
    category_ids = {labels[key]: category["id"] for key, category in categories.items()}
    yield ClassList(tuple(labels[key] for key in sorted(labels, key=parse_number)), category_ids)
    if images and document.get("annotations") is None:
        yield ValidationIssue(file, "lists images, but has no 'annotations'; ignored")
        return

    items, info = get_objects(file, document, "annotations"), document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    default_mode = _get_box_mode(file, document) or _get_box_mode(file, info)
    if not default_mode and sum(map(_is_consistent_with_xyxy, items)) > len(items) / 2:
        default_mode = "xyxy"
    annotations, has_orphans = defaultdict(list), False
    for position, item in enumerate(items, 1):
        location = f"annotation {item.get('id', position)!r}"
        if (key := _normalise_id(item.get("image_id"))) not in images:
            has_orphans = True
            message = f"{location} has the unknown image_id {item.get('image_id')!r}; skipped"
            yield ValidationIssue(file, message, skipped_box=True)
            continue
        is_xyxy = (_get_box_mode(file, item) or default_mode) in _XYXY_MODES
        annotation = _parse_annotation(item, labels, location, is_xyxy=is_xyxy)
        # Label Studio declares the size before EXIF rotation and scales polygons, but not
        # rectangles, by it. Both were drawn after the rotation.
        size = _get_size(images[key])
        if is_label_studio and item.get("segmentation") and size[0] > 0 and size[1] > 0:
            xmin, ymin, xmax, ymax = (v / s for v, s in zip(annotation.box, size * 2, strict=True))
            annotation = annotation._replace(box=(xmin, ymin, xmax, ymax), normalised=True)
        annotations[key].append(annotation)

    split, file_names = directory.get_list_split(file), set()

    def read_image(key: str) -> Iterator[ParseResult]:
        file_name = str(images[key]["file_name"])
        if is_label_studio and file_name in file_names:  # One per annotator, the newest first.
            yield ValidationIssue(
                file, f"has several annotations of {file_name!r}; the newest is used"
            )
            return
        file_names.add(file_name)
        image = directory.resolve_image(file_name, file, split)
        yield RawRecord(
            file,
            image,
            split or directory.get_split(image),
            annotations[key],
            size=_get_size(images[key]),
            image_id=images[key]["id"],
            key=f"id {key}",
            # An annotation with an unknown image_id most likely belongs to an image without any.
            incomplete=has_orphans and not annotations[key],
            exif_applied=is_label_studio,
        )

    yield from read_items(images, read_image)


def _get_size(image: JsonObject) -> tuple[float, float]:
    return parse_number(image.get("width")), parse_number(image.get("height"))


def _index_by_id(
    file: Path, document: JsonObject, section: str, name_key: str
) -> dict[str, JsonObject]:
    by_id: dict[str, JsonObject] = {}
    for position, item in enumerate(get_objects(file, document, section), 1):
        for key in ("id", name_key):
            if not isinstance(item.get(key), str | int | float):
                raise FileError(file, f"item {position} of {section!r} has no {key!r}")
        if by_id.setdefault(_normalise_id(item["id"]), item)[name_key] != item[name_key]:
            raise FileError(file, f"two {section} have the id {item['id']!r}")
    return by_id


def _normalise_id(value: object) -> str:
    """Return the same key for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _get_box_mode(file: Path, item: Any) -> str | None:
    """Return the `bbox` mode that `item` declares, if any."""
    for key in _MODE_KEYS if isinstance(item, dict) else ():
        if item.get(key) is not None:
            mode = _normalise_id(item[key]).lower().removeprefix("boxmode.")
            if mode not in _XYWH_MODES + _XYXY_MODES:
                raise FileError(file, f"{key} must be xywh or xyxy in pixels, got {item[key]!r}")
            return mode
    return None


def _is_consistent_with_xyxy(item: JsonObject) -> bool:
    """Return whether the `area` or the polygon of `item` shows that `bbox` holds corners."""
    if "area" not in item and "segmentation" not in item:
        return False
    xmin, ymin, xmax, ymax = bbox = _parse_bbox(item)
    area, xyxy_area = parse_number(item.get("area")), (xmax - xmin) * (ymax - ymin)
    matches_area = abs(area - xyxy_area) <= min(0.01 * area, abs(area - xmax * ymax))
    return matches_area or math.dist(bbox, _convert_polygons_to_box(item.get("segmentation"))) < 2


def _parse_bbox(item: JsonObject) -> Box:
    match item.get("bbox"):
        case [a, b, c, d]:
            return parse_number(a), parse_number(b), parse_number(c), parse_number(d)
    return INVALID_BOX


def _convert_polygons_to_box(polygons: object) -> Box:
    if not isinstance(polygons, list):
        return INVALID_BOX
    nested = (polygon if isinstance(polygon, list) else [polygon] for polygon in polygons)
    return convert_polygon_to_box([parse_number(value) for polygon in nested for value in polygon])


def _convert_rle_to_box(rle: JsonObject) -> Box:
    """Return the bounding box of a column-major run-length mask, without decoding its pixels."""
    counts = rle.get("counts")
    counts = _decompress_rle_counts(counts) if isinstance(counts, str) else counts
    match rle.get("size"), counts:
        case [int(height), _], [*runs] if height > 0 and all(type(run) is int for run in runs):
            points = []
            for start, end in batched(accumulate(runs[: len(runs) // 2 * 2]), 2, strict=True):
                (left, top), (right, bottom) = divmod(start, height), divmod(end - 1, height)
                if start < end:  # A run over several columns spans the whole height.
                    top, bottom = (top, bottom) if left == right else (0, height - 1)
                    points += [left, top, right + 1, bottom + 1]
            return convert_polygon_to_box(list(map(parse_number, points)))
    return INVALID_BOX


def _decompress_rle_counts(text: str) -> list[int]:
    """Decode signed 5-bit varints. From the fourth on, each is relative to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, min(shift + 5, 65)
        if not code & 32:
            value -= (1 << shift) * bool(code & 16)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _parse_annotation(
    item: JsonObject, labels: dict[str, str], location: str, *, is_xyxy: bool
) -> RawAnnotation:
    attributes, segmentation = item.get("attributes"), item.get("segmentation")
    flags = item | attributes if isinstance(attributes, dict) else item  # CVAT uses `attributes`.
    is_rle = isinstance(segmentation, dict)
    x, y, width, height = box = _parse_bbox(item)
    if segmentation and (not item.get("bbox") or not any(box)):
        box = (
            _convert_rle_to_box(segmentation) if is_rle else _convert_polygons_to_box(segmentation)
        )
    elif not is_xyxy:
        box = x, y, x + width, y + height
    if flags.get("rotation") and not segmentation:  # A segmentation's bbox includes its rotation.
        box = rotate_box(box, flags["rotation"])
    if is_rle and isinstance(attributes, dict) and "occluded" in attributes:
        flags = {**item, "iscrowd": 0, **attributes}  # CVAT sets iscrowd on every mask.
    label = labels.get(_normalise_id(item.get("category_id")))
    error = f"has the unknown category_id {item.get('category_id')!r}" if label is None else ""
    return RawAnnotation.from_flags(label or "", box, location, flags, error)


def create_image_entry(image_id: int, file_name: str, width: int, height: int) -> JsonObject:
    """Return an item of a document's `images`."""
    return {"id": image_id, "file_name": file_name, "width": width, "height": height}


def create_annotation(image_id: int | str, category_id: int | str, box: list[float]) -> JsonObject:
    """Return the fields that labels and detections share, for the corners `box`."""
    bbox = [round(value, 2) for value in (box[0], box[1], box[2] - box[0], box[3] - box[1])]
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox}


def write_item(file: IO[str], item_count: int, item: object) -> None:
    """Write `item` on a new line of a JSON list, which then has `item_count` items."""
    file.write((",\n" if item_count > 1 else "\n") + json.dumps(item))


def write_document(
    file: IO[str], header: JsonObject, entries: Iterable[ImageEntries], category_ids: IdsByName
) -> None:
    """Stream a COCO document to `file`. `entries` pairs each image with its annotations."""
    count = 0
    file.write(json.dumps(header)[:-1] + ',\n"annotations": [')
    with tempfile.TemporaryFile("w+") as images:  # Keeps memory constant for long videos.
        for image_count, (image, annotations) in enumerate(entries, start=1):
            write_item(images, image_count, image)
            for annotation in annotations:
                count, area = count + 1, round(math.prod(annotation["bbox"][2:]), 2)
                write_item(file, count, {"id": count, **annotation, "area": area, "iscrowd": 0})
        file.write('\n],\n"images": [')
        images.seek(0)
        file.writelines(images)
    categories = [{"id": i, "name": label} for label, i in category_ids.items()]
    file.write(f'\n],\n"categories": {json.dumps(categories)}}}\n')


def write_labels(root: Path, images: Sequence[LabelledImage], class_names: Sequence[str]) -> None:
    """Write the labels of `images` under `root`. Ids start at 1: CVAT reads 0 as no category."""

    def create_entries(image_id: int, image: LabelledImage) -> ImageEntries:
        return create_image_entry(image_id, image.path.name, image.width, image.height), (
            create_annotation(image_id, category_ids[label], box) | {"segmentation": []}
            for label, box in zip(image.labels, image.boxes.tolist(), strict=True)
        )

    category_ids = {label: i for i, label in enumerate(class_names, start=1)}
    header = {"info": {"description": "Pre-labels by mixdet"}, "licenses": []}
    (path := root / COCO_SUBSET_FILE).parent.mkdir()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        write_document(file, header, starmap(create_entries, enumerate(images, 1)), category_ids)
