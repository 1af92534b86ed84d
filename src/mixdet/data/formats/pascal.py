"""PASCAL Annotation Version 1.00: one text file per image, as in the INRIA Person data set."""

import re
from collections.abc import Iterator
from pathlib import Path

from mixdet.data.parsing import (
    ParseResult,
    RawAnnotation,
    RawRecord,
    ValidationIssue,
    parse_number,
    read_items,
)
from mixdet.data.paths import DatasetDirectory
from mixdet.io.files import MAX_TEXT_BYTES, FileError, read_bytes

NAME = "PASCAL 1.00 text"
SUFFIXES = (".txt",)

_HEADER = re.compile(r"PASCAL\s+Annotation\s+Version")
_IMAGE = re.compile(r'Image\s+filename\s*:\s*"(.+)"')
_SIZE = re.compile(r"Image\s+size[^:\n]*:\s*([\d.]+)\s*x\s*([\d.]+)")
_COUNT = re.compile(r"Objects\s+with\s+ground\s+truth\s*:\s*(\d{1,9})")
_ZERO_BASED = re.compile(r"Top\s+left\s+pixel[^:\n]*:\s*\(\s*0\s*,")
_BOX_START = re.compile(r"Bounding\s+box")
_BOX = re.compile(r'[^"]*"(.*)"[^":]*:\s*\(([^,]*),([^,)]*)\)\s*-\s*\(([^,]*),([^,)]*)\)')


def load_text(file: Path) -> str:
    """Return the text of `file`, replacing invalid UTF-8: INRIA's files contain Latin-1."""
    return read_bytes(file, MAX_TEXT_BYTES).decode("utf-8-sig", errors="replace")


def matches_content(content: str) -> bool:
    """Return whether the text `content` is a PASCAL annotation."""
    return bool(_HEADER.search(content))


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each of `files`, and an empty one for each image in INRIA's `neg`."""
    yield from read_items(files, lambda file: [_read_file(file, directory)])
    for parent in {file.parent for file in files if file.parent.name == "annotations"}:
        for file in {f for f in directory.list_children(parent) if f.suffix == ".txt"} - {*files}:
            yield ValidationIssue(
                file, "lacks the header '# PASCAL Annotation Version 1.00'", fatal=True
            )
    split_directories = {directory.root, *(file.parent.parent for file in files)}
    for image in directory.images:
        if image.parent.name.lower() == "neg" and image.parent.parent in split_directories:
            yield RawRecord(image, image, directory.get_split(image))


def _read_file(file: Path, directory: DatasetDirectory) -> RawRecord:
    text = load_text(file)
    origin = 0 if _ZERO_BASED.search(text) else 1
    annotations = [
        _parse_box(file, line, f"line {line_number}", origin)
        for line_number, line in enumerate(map(str.strip, text.splitlines()), 1)
        if _BOX_START.match(line)
    ]
    count, size, stated = _COUNT.search(text), _SIZE.search(text), _IMAGE.search(text)
    if count and int(count[1]) != len(annotations):
        raise FileError(file, f"declares {count[1]} objects, but has {len(annotations)} boxes")
    image = directory.find_image_for_annotation(file, stated[1] if stated else "")
    declared_size = (parse_number(size[1]), parse_number(size[2])) if size else None
    return RawRecord(file, image, directory.get_split(file), annotations, declared_size)


def _parse_box(file: Path, line: str, location: str, origin: int) -> RawAnnotation:
    if not (match := _BOX.match(line)):
        raise FileError(file, f"{location} does not end in a box like (10, 20) - (110, 220)")
    label, *corners = match.groups()
    if "\N{REPLACEMENT CHARACTER}" in label:
        raise FileError(file, f"the class name in {location} is not UTF-8; save the file as UTF-8")
    xmin, ymin, xmax, ymax = (parse_number(corner) - origin for corner in corners)
    return RawAnnotation(label, (xmin, ymin, xmax + 1, ymax + 1), location)  # Inclusive.
