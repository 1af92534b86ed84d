"""The output types of the annotation readers, and the parsing of numbers, flags and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from mixdet.io.files import FileError

type Box = tuple[float, float, float, float]
type JsonObject = dict[str, Any]
type ParseResult = RawRecord | ValidationIssue | ClassList

INVALID_BOX: Box = (math.nan,) * 4
DEFAULT_LABEL = "object"
NO_AREA_ERROR = "is a {!r}, which has no area"
MAX_NORMALISED_COORDINATE = 1.5
"""A normalised box may overshoot the image slightly. Larger coordinates are in pixels."""

_MESSAGE_ARGUMENTS = re.compile(r"""'[^']*'|"[^"]*"|[-\d\s()]""")
_EXAMPLE_COUNT = 2


@dataclass(frozen=True)
class ValidationIssue:
    """An error (`fatal`), or a warning whose message says how the file was handled."""

    file: Path
    message: str
    fatal: bool = False
    skipped_box: bool = False

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"

    @classmethod
    def from_error(cls, error: FileError) -> Self:
        """Return `error` as a fatal issue."""
        return cls(error.file, error.message, fatal=True)


def format_issues(issues: Iterable[ValidationIssue]) -> list[str]:
    """Return lines with the first few warnings of each message template, then all errors."""
    by_template, errors, lines = defaultdict(list), [], []
    for issue in issues:
        if issue.fatal:
            errors.append(f"error: {issue}")
        else:
            by_template[_MESSAGE_ARGUMENTS.sub("", issue.message)].append(issue)
    for warnings in by_template.values():
        examples = warnings if len(warnings) <= _EXAMPLE_COUNT + 1 else warnings[:_EXAMPLE_COUNT]
        lines += [f"warning: {issue}" for issue in examples]
        if omitted := len(warnings) - len(examples):
            lines.append(f"  and {omitted} more like these; `mixdet check --json` lists them all")
    return lines + errors


class RawAnnotation(NamedTuple):
    """One unvalidated box, in 0-based corners. An unreadable coordinate is NaN."""

    label: str
    box: Box
    location: str
    """Its position in the annotation file, such as "object 3" or "line 12"."""
    difficult: bool = False
    truncated: bool = False
    crowd: bool = False
    error: str = ""
    """Why the reader rejects the box, which then becomes an ignore region."""
    normalised: bool = False
    """Whether `box` is in fractions of the image size."""

    @classmethod
    def from_flags(
        cls, label: str, box: Box, location: str, flags: JsonObject, error: str = ""
    ) -> Self:
        """Return an annotation with the difficult, ignore, iscrowd and truncated `flags` set."""
        crowd = parse_flag(flags.get("iscrowd")) or parse_flag(flags.get("is_crowd"))
        difficult = crowd or parse_flag(flags.get("difficult")) or parse_flag(flags.get("ignore"))
        truncated = parse_flag(flags.get("truncated"))
        return cls(label, box, location, difficult, truncated, crowd, error)


@dataclass(frozen=True)
class RawRecord:
    """One image as the annotation file `source` describes it, before validation."""

    source: Path
    image: Path
    """The resolved path or, for a missing image, the expected one."""
    split: str | None
    """train, val, test or trainval; None if the data set does not specify it."""
    annotations: list[RawAnnotation] = field(default_factory=list)
    size: tuple[float, float] | None = None
    """The declared width and height."""
    image_id: int | str | None = None
    key: str = ""
    """Identifies the image within `source`, such as "id 7"."""
    incomplete: bool = False
    """Whether boxes of unknown position may be missing."""
    exif_applied: bool = False
    """Whether the tool is known to draw after EXIF rotation, whichever `size` it declares."""
    split_is_final: bool = False
    """Whether `split` comes from a data.yaml, so that split lists do not apply."""


@dataclass(frozen=True)
class ClassList:
    """The class names that an annotation file declares, in id order, and their COCO ids."""

    names: tuple[str, ...]
    category_ids: dict[str, int | str] = field(default_factory=dict)


def read_items[T](
    items: Iterable[T], read_item: Callable[[T], Iterable[ParseResult]]
) -> Iterator[ParseResult]:
    """Yield the results of `read_item` for all `items`, with each FileError as a fatal issue."""
    for item in items:
        try:
            yield from read_item(item)
        except FileError as error:
            yield ValidationIssue.from_error(error)


def get_objects(file: Path, parent: JsonObject, key: str) -> list[JsonObject]:
    """Return the list of JSON objects `parent[key]`, or [] if it is absent."""
    items = parent.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise FileError(file, f"{key!r} must be a list of objects, got {items!r:.60}")
    return items


def parse_number(value: object) -> float:
    """Return the number or numeric string `value` as a float, and anything else as NaN."""
    try:
        return float(value) if isinstance(value, (float, int, str)) else math.nan
    except ValueError, OverflowError:
        return math.nan


def parse_flag(value: object) -> bool:
    """Return whether `value` is "true", "yes" or a positive number."""
    return bool(value) and (
        str(value).strip().lower() in ("true", "yes") or parse_number(value) > 0
    )


def merge_grouped_shapes(
    shapes: Iterable[tuple[RawAnnotation, object, str]],
) -> list[RawAnnotation]:
    """Return one annotation per object, given each shape's annotation, group id and type.

    Polygons and masks with one label and group id are parts of one object, as is a single box.
    """
    groups, merged = defaultdict(list), []
    for index, (shape, group_id, shape_type) in enumerate(shapes):
        is_grouped = group_id not in (None, "") and not shape.error
        groups[(shape.label, str(group_id)) if is_grouped else index].append((shape, shape_type))
    for group in groups.values():
        members = [shape for shape, _ in group]
        if sum(shape_type not in ("polygon", "mask") for _, shape_type in group) <= 1 < len(group):
            box = convert_polygon_to_box([value for member in members for value in member.box])
            members = [members[0]._replace(box=box)]
        merged += members
    return merged


def convert_points_to_box(points: object) -> Box:
    """Return the bounding box of a list of [x, y] `points`; NaN if they are malformed."""
    if not isinstance(points, list) or not all(isinstance(p, list) and len(p) == 2 for p in points):
        return INVALID_BOX
    return convert_polygon_to_box([parse_number(value) for point in points for value in point])


def convert_polygon_to_box(values: Sequence[float]) -> Box:
    """Return the bounding box of the flat `values` x, y, x, y, ...; NaN if they are malformed."""
    if not values or len(values) % 2 or not all(map(math.isfinite, values)):
        return INVALID_BOX
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def convert_centre_to_box(x: float, y: float, width: float, height: float) -> Box:
    """Return the corners of the box of `width` by `height` that is centred on (`x`, `y`)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def convert_ellipse_to_box(x: float, y: float, rx: float, ry: float, degrees: object = 0) -> Box:
    """Return the bounding box of the ellipse with radii `rx` and `ry`, rotated about its centre."""
    cos, sin = _compute_cos_sin(degrees)
    width, height = 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos)
    return convert_centre_to_box(x, y, width, height)


def rotate_box(box: Box, degrees: object, pivot: tuple[float, float] | None = None) -> Box:
    """Return the bounding box of `box` rotated clockwise about `pivot`, by default its centre."""
    cos, sin = _compute_cos_sin(degrees)
    if cos == 1:
        return box
    px, py = pivot or ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2)
    offsets = [(x - px, y - py) for x in box[::2] for y in box[1::2]]
    corners = [[px + x * cos - y * sin, py + x * sin + y * cos] for x, y in offsets]
    return convert_points_to_box(corners)


def _compute_cos_sin(degrees: object) -> tuple[float, float]:
    angle = math.radians(parse_number(degrees or 0) % 360)
    return round(math.cos(angle), 15), round(math.sin(angle), 15)
