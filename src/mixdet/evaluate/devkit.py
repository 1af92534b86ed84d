"""The VOC devkit's result files: one per class, with lines `image score xmin ymin xmax ymax`."""

import math
from pathlib import Path

from mixdet.errors import InputError
from mixdet.evaluate.table import DetectionTable
from mixdet.ops.boxes import from_voc, to_voc
from mixdet.utils.files import write_atomically


def write_results(path: Path, table: DetectionTable, label: str) -> None:
    """Write the detections of `label`, 1-based. Scores are not rounded, which would create ties."""
    table = table[table.labels == label]
    rows = zip(table.images, table.scores.tolist(), to_voc(table.boxes).tolist(), strict=True)
    with write_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        for image, score, box in rows:
            print(image, score, *(round(corner, 3) for corner in box), file=file)


def read_results(path: Path, label: str) -> DetectionTable:
    """Return the detections in the file at `path`, with class `label` and 0-based boxes."""
    images, scores, boxes = [], [], []
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
        if not line.strip():
            continue
        try:
            image, score, box = _parse_line(line)
        except ValueError:
            raise InputError(
                f"{path}, line {line_number}: expected an image id and five numbers, got {line!r}"
            ) from None
        images.append(image)
        scores.append(score)
        boxes.append(box)
    table = DetectionTable.from_columns(images, [label] * len(images), scores, boxes)
    return DetectionTable(table.images, table.labels, table.scores, from_voc(table.boxes))


def _parse_line(line: str) -> tuple[str, float, list[float]]:
    # Split from the right: outside VOC, an image's name may contain spaces.
    image, *fields = line.strip().rsplit(maxsplit=5)
    score, *box = values = [float(field) for field in fields]
    if len(box) != 4 or not all(map(math.isfinite, values)):
        raise ValueError(line)
    return image, score, box
