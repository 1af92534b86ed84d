"""The journal of `mixdet detect -o`, from which `--resume` continues.

It is a JSON Lines file: the run's settings, then for each source a line per image or frame with
its untracked, unrounded detections, and a line with the source's errors, which marks it complete.
A resumed run replays these through the tracker and the writers, so neither has state to restore.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixdet.cli.sources import SourceError
from mixdet.detections import Detections
from mixdet.errors import InputError
from mixdet.evaluate.table import ImageResult


class SourceEnd(NamedTuple):
    """The record that follows the last result of a source."""

    read_error: str | None
    drawing_errors: list[str]

    def create_errors(self, image: str) -> list[InputError]:
        """Return the errors of the source named `image` as exceptions."""
        read_errors = [SourceError(self.read_error, image)] if self.read_error else []
        return [*read_errors, *map(InputError, self.drawing_errors)]


class Journal:
    """The journal at `path`, opened for appending after its last intact line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.result_count = 0
        """The number of images and frames that earlier runs recorded."""
        self.source_count = 0
        """The number of sources that earlier runs completed."""
        # A kill can leave the last line incomplete, and a power failure can leave null bytes.
        with path.open("rb+") as file:
            intact_size = len(file.readline())
            with suppress(ValueError):
                for line in file:
                    if not line.endswith(b"}\n"):
                        break
                    is_result = "boxes" in json.loads(line)
                    self.result_count += is_result
                    self.source_count += not is_result
                    intact_size += len(line)
            file.truncate(intact_size)
        self._file = path.open("ab")

    def close(self) -> None:
        self._file.close()

    def read_records(self, class_names: Sequence[str]) -> Iterator[ImageResult | SourceEnd]:
        """Yield the records of earlier runs, with `class_names` as `Detections.classes`."""
        with self._path.open("rb") as file:
            for line in islice(file, 1, 1 + self.result_count + self.source_count):
                fields = json.loads(line)
                yield (
                    _parse_result(fields, class_names) if "boxes" in fields else SourceEnd(**fields)
                )

    def append_record(self, record: ImageResult | SourceEnd) -> None:
        """Write `record` through to the operating system."""
        fields = record._asdict() if isinstance(record, SourceEnd) else _format_result(record)
        self._file.write(json.dumps(fields).encode() + b"\n")
        self._file.flush()


def _format_result(result: ImageResult) -> dict[str, Any]:
    detections = result.detections
    return {
        "image": result.image,
        "frame": result.frame,
        "width": result.width,
        "height": result.height,
        "labels": detections.labels,
        "scores": detections.scores.tolist(),
        "boxes": detections.boxes.tolist(),
        "parts": [boxes.tolist() for boxes in detections.parts],
    }


def _parse_result(fields: dict[str, Any], class_names: Sequence[str]) -> ImageResult:
    boxes, *parts = (np.array(b, float).reshape(-1, 4) for b in (fields["boxes"], *fields["parts"]))
    scores = np.array(fields["scores"], float)
    detections = Detections(boxes, scores, fields["labels"], parts, class_names)
    return ImageResult(
        fields["image"], fields["width"], fields["height"], detections, fields["frame"]
    )
