"""CSV with one box per row: with a header (TensorFlow, Open Images) or without (RetinaNet)."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mixdet.data.parsing import (
    DEFAULT_LABEL,
    MAX_NORMALISED_COORDINATE,
    Box,
    ParseResult,
    RawAnnotation,
    RawRecord,
    ValidationIssue,
    read_items,
)
from mixdet.data.paths import DatasetDirectory, parse_split_name
from mixdet.io.files import (
    FileError,
    detect_decimal_mark,
    parse_csv,
    parse_localised_number,
    read_text,
)
from mixdet.io.images import is_image

NAME = "CSV"
SUFFIXES = (".csv", ".tsv")

_COLUMN_NAMES = {  # In order of precedence, in lower case, and without spaces or punctuation.
    "image": "filename image imagename imagepath filepath file path imageid frame",
    "label": "classname labelname class label category name classid",
    "xmin": "xmin x1 left",
    "ymin": "ymin y1 top",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "width": "imagewidth width",
    "height": "imageheight height",
    "split": "split subset set",
    "difficult": "difficult isdifficult",
    "ignore": "ignore",
    "iscrowd": "iscrowd isgroupof",
    "truncated": "truncated istruncated",
    "score": "score confidence conf",
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_HEADERLESS_LAYOUTS = (
    ("image", *_CORNERS, "label"),
    ("image", "label", *_CORNERS),
    ("image", "width", "height", "label", *_CORNERS),
)
_ADVICE = "add a header row, such as filename,xmin,ymin,xmax,ymax,class"


@dataclass(frozen=True)
class BoxTable:
    """The data rows of a CSV file, by line number. `header` has keys of `_COLUMN_NAMES`, or ""."""

    header: list[str] | None
    rows: dict[int, list[str]]
    decimal_mark: str

    def parse_field(self, field: str | None) -> float:
        """Return the number in `field`, or NaN."""
        return parse_localised_number(field or "", self.decimal_mark)

    def get_scores(self) -> list[float] | None:
        """Return the score of each row, or None if there is no such column."""
        if not self.header or "score" not in self.header:
            return None
        column = self.header.index("score")
        return [self.parse_field("".join(row[column : column + 1])) for row in self.rows.values()]


def load_table(file: Path) -> BoxTable | None:
    """Return the rows of `file` from its header or first box on, or None if it has neither."""

    def is_first_row(fields: list[str]) -> bool:
        return bool(_parse_header(fields)) or (len(fields) >= 6 and is_image(Path(fields[0])))

    if not (parsed := parse_csv(file, read_text(file), is_first_row)):
        return None
    rows = {line: [field.strip() for field in fields] for line, fields in parsed[1]}
    first_row = next(iter(rows.values()))
    if header := _parse_header(first_row):  # Concatenated files repeat their header.
        rows = {line: fields for line, fields in rows.items() if fields != first_row}
    all_fields = (field for fields in rows.values() for field in fields)
    return BoxTable(header, rows, detect_decimal_mark(all_fields, parsed[0]))


def matches_content(content: BoxTable | None) -> bool:
    """Return whether `load_table` found boxes."""
    return content is not None


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each image in `files`."""
    return read_items(files, lambda file: _read_file(file, directory))


def _parse_header(fields: list[str]) -> list[str] | None:
    names, header = [re.sub(r"[\W_]", "", field.lower()) for field in fields], [""] * len(fields)
    for column, aliases in _COLUMN_NAMES.items():
        if indices := [names.index(alias) for alias in aliases.split() if alias in names]:
            header[indices[0]] = column
    if "image" not in header and "name" in names:
        header[names.index("name")] = "image"
    # A quadrilateral, x1 to y4, is not two corners.
    return header if {"image", *_CORNERS} <= set(header) and "x3" not in names else None


def _infer_header(file: Path, table: BoxTable) -> list[str]:
    """Return the layout in which the corners are numbers and the class is a name or a small id."""
    rows = [row for row in table.rows.values() if any(row[1:])]
    columns = [set(column) for column in zip(*rows, strict=False) if any(column)]
    is_text = [sum(math.isnan(table.parse_field(f)) for f in c) > len(c) / 2 for c in columns]
    for layout in _HEADERLESS_LAYOUTS:
        label = layout.index("label")
        if not rows or (len(layout) == len(columns) and (is_text[label] or not any(is_text[1:]))):
            corners = [layout.index(corner) for corner in _CORNERS]
            if rows and not is_text[label] and len(columns[label]) >= len(columns[corners[0]]):
                continue
            boxes = [[table.parse_field(row[i]) for i in corners] for row in rows]
            if sum(c < a or d < b for a, b, c, d in boxes) > len(rows) / 10:
                raise FileError(file, f"its boxes may be sizes, not corners; if not, {_ADVICE}")
            return list(layout)
    raise FileError(file, f"its column order is ambiguous; {_ADVICE}")


def _read_file(file: Path, directory: DatasetDirectory) -> Iterator[ParseResult]:
    table = load_table(file) or BoxTable([], {}, ".")
    header = table.header or _infer_header(file, table)
    by_image: dict[tuple[str, str], dict[int, dict[str, str]]] = defaultdict(dict)
    boxes: dict[int, Box] = {}
    has_box_sizes = True  # Whether `width` is that of the box, not of the image.
    for line, fields in table.rows.items():
        if any(fields[len(header) :]):
            message = f"line {line} has {len(fields)} fields, not {len(header)}; quote any commas"
            raise FileError(file, message)
        row = dict.fromkeys(header, "") | dict(zip(header, fields, strict=False))
        if not row["image"]:
            raise FileError(file, f"line {line} names no image")
        by_image[row["image"], row.get("split", "")][line] = row
        if any(map(row.get, ("label", *_CORNERS))):  # Otherwise, an image without objects.
            xmin, ymin, xmax, ymax = (table.parse_field(row[key]) for key in _CORNERS)
            boxes[line] = xmin, ymin, xmax, ymax
            has_box_sizes &= abs(xmax - xmin - table.parse_field(row.get("width"))) <= 1
    largest = max((v for box in boxes.values() for v in box if not math.isnan(v)), default=0)
    has_suffixes = any(is_image(Path(name)) for name, _ in by_image)  # Unlike a "Total" row.
    normalised = 0 < largest <= MAX_NORMALISED_COORDINATE

    def read_image(name_and_split: tuple[str, str]) -> Iterator[ParseResult]:
        rows, (name, stated_split) = by_image[name_and_split], name_and_split
        split = parse_split_name(stated_split) or directory.get_list_split(file)
        image, first_row = directory.resolve_image(name, file, split), next(iter(rows.values()))
        has_box = any(not math.isnan(sum(boxes[line])) for line in rows if line in boxes)
        if has_suffixes and not (has_box or is_image(image) or image.is_file()):
            yield ValidationIssue(file, f"line {min(rows)} has no image and no box; ignored")
            return
        annotations = [
            RawAnnotation.from_flags(
                row.get("label", DEFAULT_LABEL), boxes[line], f"line {line}", row
            )._replace(normalised=normalised)
            for line, row in rows.items()
            if line in boxes
        ]
        width, height = (table.parse_field(first_row.get(key)) for key in ("width", "height"))
        size = None if has_box_sizes else (width, height)
        split = split or directory.get_split(image)
        yield RawRecord(file, image, split, annotations, size, key=repr(name.casefold()))

    yield from read_items(by_image, read_image)
