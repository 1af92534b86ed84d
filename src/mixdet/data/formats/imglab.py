"""dlib's imglab XML: one file per split, listing images and their boxes."""

from collections.abc import Iterator
from pathlib import Path

from mixdet.data.parsing import (
    DEFAULT_LABEL,
    ParseResult,
    RawAnnotation,
    RawRecord,
    parse_number,
    read_items,
)
from mixdet.data.paths import DatasetDirectory
from mixdet.io.files import Element, FileError, read_xml

NAME = "imglab XML"
SUFFIXES = (".xml",)


def matches_content(content: Element) -> bool:
    """Return whether the XML root `content` is an imglab data set."""
    return content.tag == "dataset"


def read_files(files: list[Path], directory: DatasetDirectory) -> Iterator[ParseResult]:
    """Yield one record for each image in `files`."""
    return read_items(files, lambda file: _read_file(file, directory))


def _read_file(file: Path, directory: DatasetDirectory) -> Iterator[ParseResult]:
    split = directory.get_list_split(file)

    def read_image(element: Element) -> Iterator[ParseResult]:
        if not (stated := element.get("file", "").strip()):
            raise FileError(file, "an <image> has no file attribute")
        image, boxes = directory.resolve_image(stated, file, split), element.iterfind("box")
        annotations = [_parse_box(b, f"box {i} of {image.name!r}") for i, b in enumerate(boxes, 1)]
        size = parse_number(element.get("width")), parse_number(element.get("height"))
        yield RawRecord(
            file, image, split or directory.get_split(image), annotations, size, key=repr(stated)
        )

    yield from read_items(read_xml(file).iterfind("images/image"), read_image)


def _parse_box(element: Element, location: str) -> RawAnnotation:
    x, y, width, height = (parse_number(element.get(k)) for k in ("left", "top", "width", "height"))
    label, flags = element.findtext("label", "").strip() or DEFAULT_LABEL, dict(element.items())
    return RawAnnotation.from_flags(label, (x, y, x + width, y + height), location, flags)
