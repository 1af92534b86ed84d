"""Reading and writing detections as CSV, one per row."""

import csv
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np

from mixdet.errors import InputError
from mixdet.evaluate.cells import escape_csv_field, from_cell
from mixdet.evaluate.table import DetectionTable, ImageResult, format_frame_name
from mixdet.io.files import parse_csv

COLUMNS = ("image", "label", "score", "xmin", "ymin", "xmax", "ymax")
PARTIAL_SUFFIX = ".partial"
"""Appended to the name of a detections file until it is complete."""
_FRAME = "frame"
_ROW_BATCH_SIZE = 2000


def write_csv(
    file: IO[str],
    results: Iterable[ImageResult],
    *,
    frames: bool = False,
    track_ids: bool = False,
    include_empty: bool = False,
) -> None:
    """Stream `results` to `file`. `frames` and `track_ids` add a column each.

    With `include_empty`, a result without detections gets a row with no label, score or box.
    """
    print(*COLUMNS, *[_FRAME] * frames, *["track_id"] * track_ids, sep=",", file=file)
    # Names are always quoted: in some locales a spreadsheet would split them at a semicolon.
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    for result in results:
        image, frame = escape_csv_field(result.image), [result.frame or 0] * frames
        writer.writerows(
            [image, escape_csv_field(label), score, *box, *frame, *[track_id] * track_ids]
            for label, score, box, track_id in result.iterate_rows()
        )
        if include_empty and not result.detections:
            writer.writerow([image, *[None] * (len(COLUMNS) - 1), *frame, *[None] * track_ids])


def read_csv(path: Path) -> DetectionTable:
    """Return the detections in a file from `write_csv`, also after a spreadsheet resaved it."""
    if path.suffix == PARTIAL_SUFFIX:
        raise InputError(f"{path}: is incomplete; finish it with `mixdet detect --resume`")
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text; save it as "CSV UTF-8"') from None
    if not (parsed := parse_csv(path, text, _is_header)):
        raise InputError(f"{path}: no header row that names each of {','.join(COLUMNS)} once")
    delimiter, rows = parsed
    header = [field.strip().lower() for field in next(rows)[1]]
    # Spreadsheets separate fields by semicolons where the comma is the decimal mark.
    to_float = (lambda field: float(field.replace(",", "."))) if delimiter == ";" else float
    convert = partial(_convert_rows, header=header, to_float=to_float, unescape=cache(from_cell))
    tables = []
    for batch in batched(rows, _ROW_BATCH_SIZE, strict=False):
        try:
            tables.append(convert([row for _, row in batch]))
        except ValueError:
            for line_number, row in batch:
                try:
                    convert([row])
                except ValueError as error:
                    raise InputError(f"{path}, line {line_number}: {error}") from None
            raise
    return DetectionTable.concatenate(tables)


def _is_header(fields: list[str]) -> bool:
    return all([field.lower() for field in fields].count(column) == 1 for column in COLUMNS)


def _convert_rows(
    rows: Sequence[list[str]],
    header: list[str],
    to_float: Callable[[str], float],
    unescape: Callable[[str], str],
) -> DetectionTable:
    """Return `rows` as a table, converted by column. A ValueError is exact only for one row."""
    indices = {column: header.index(column) for column in (*COLUMNS, _FRAME) if column in header}
    last_index, width = max(indices.values()), len(header)
    for row in rows:
        if len(row) != width and (len(row) <= last_index or "".join(row[width:]).strip()):
            raise ValueError(f"expected {width} fields as in the header, got {len(row)}")
    # `include_empty` writes rows that have only an image.
    rows = [row for row in rows if any(row[indices[column]] for column in COLUMNS[1:])]
    if not rows:
        return DetectionTable.concatenate([])
    columns = [*zip(*rows, strict=False)]
    images, labels = ([*map(unescape, columns[indices.pop(name)])] for name in COLUMNS[:2])
    values = np.array([_parse_floats(name, columns[i], to_float) for name, i in indices.items()])
    if not (all(images) and all(labels)):
        raise ValueError("the image or the label is empty")
    if (values[3:5] < values[1:3]).any():
        raise ValueError("xmax or ymax is below its minimum; give corners, not sizes")
    if _FRAME in indices:
        images = [*map(format_frame_name, images, map(int, values[5].tolist()), strict=True)]
    return DetectionTable.from_columns(images, labels, values[0], values[1:5].T)


def _parse_floats(name: str, fields: Sequence[str], to_float: Callable[[str], float]) -> np.ndarray:
    with suppress(ValueError):
        values = np.fromiter(map(to_float, fields), float, len(fields))
        if np.isfinite(values).all():
            return values
    raise ValueError(f"{name} must be a finite number such as 0.25, got {fields[0]!r}")
