"""Drawing of detections and of a dataset's contact sheet, and saving of drawings."""

import colorsys
import math
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from mixdet.io.images import read_image
from mixdet.utils.files import DRAWING_COMMENT, DRAWING_SUFFIX, write_atomically

if TYPE_CHECKING:
    from mixdet.detections import Detections

# Pillow's default font covers little beyond ASCII. This one ships with matplotlib.
_FONT_PATH = "mpl-data/fonts/ttf/DejaVuSans.ttf"
_HUE_STEP = 0.618  # The golden ratio keeps any number of hues distinct.


def draw_detections(image: np.ndarray, detections: Detections) -> Image.Image:
    """Return a copy of the RGB `image` with labelled boxes, coloured by class."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    line_width = max(2, round(max(canvas.size) / 400))
    font = ImageFont.truetype(str(files("matplotlib") / _FONT_PATH), 6 * line_width)
    colours = [compute_class_colour(class_id) for class_id in detections.class_ids.tolist()]
    # The highest score is drawn last, so that nothing covers it.
    for i in reversed(range(len(detections))):
        label, box, colour = detections.labels[i], detections.boxes[i].tolist(), colours[i]
        for part in detections.parts[i] if detections.parts else ():
            draw.rectangle(part.tolist(), outline=colour, width=line_width // 2)
        draw.rectangle(box, outline=colour, width=line_width)

        caption = f" {' '.join(label.split())} {detections.scores[i]:.2f} "
        if detections.track_ids is not None and detections.track_ids[i] > 0:
            caption = f" #{detections.track_ids[i]}{caption}"
        width, height = font.getlength(caption), 7.5 * line_width
        left, top = max(min(box[0], canvas.width - width), 0), max(box[1] - height, 0)
        draw.rectangle((left, top, left + width, top + height), fill=colour)
        draw.text((left, top), caption, fill="black", font=font)
    return canvas


def create_drawing_names(paths: Sequence[Path]) -> list[str]:
    """Return a file name for each drawing that collides with no other and with none of `paths`."""
    # File names are case-insensitive on macOS and Windows.
    used_names = {name.casefold() for path in paths for name in (path.name, path.resolve().name)}
    counters = {path.stem.casefold(): chain([""], (f"-{n}" for n in count(2))) for path in paths}
    names = []
    for path in paths:
        candidates = (f"{path.stem}{n}{DRAWING_SUFFIX}" for n in counters[path.stem.casefold()])
        names.append(next(name for name in candidates if name.casefold() not in used_names))
        used_names.add(names[-1].casefold())
    return names


def compute_class_colour(class_id: int) -> tuple[int, ...]:
    """Return a light RGB colour. Consecutive values of `class_id` are far apart in hue."""
    rgb = colorsys.hsv_to_rgb((0.15 + class_id * _HUE_STEP) % 1, 0.65, 1)
    return tuple(round(255 * channel) for channel in rgb)


def save_drawing(image: Image.Image, path: Path) -> None:
    """Write a JPEG or PNG, by the suffix of `path`, with the comment that marks it as output."""
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Comment", DRAWING_COMMENT)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, quality=90, comment=DRAWING_COMMENT, pnginfo=png_info)


if TYPE_CHECKING:
    from mixdet.data.read import Dataset
    from mixdet.data.records import ImageRecord

COLUMNS, ROWS = 4, 4
_CELL_WIDTH, _CELL_HEIGHT, _CAPTION_HEIGHT, _GAP = 480, 360, 22, 8
_BACKGROUND = (32, 32, 32)
_DIFFICULT_COLOUR = (170, 170, 170)


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Write a grid of annotated sample images of the non-empty `dataset` to `path`."""
    labels = sorted({label for record in dataset.pictures for label in record.labels})
    colours = {label: compute_class_colour(i) for i, label in enumerate(labels)}
    sample = _sample_records(dataset, labels)
    x_step, y_step = _CELL_WIDTH + _GAP, _CELL_HEIGHT + _CAPTION_HEIGHT + _GAP
    columns, rows = min(COLUMNS, len(sample)), math.ceil(len(sample) / COLUMNS)
    sheet = Image.new("RGB", (_GAP + columns * x_step, _GAP + rows * y_step), _BACKGROUND)
    for i, record in enumerate(sample):
        row, column = divmod(i, COLUMNS)
        sheet.paste(_draw_thumbnail(record, colours), (_GAP + column * x_step, _GAP + row * y_step))
    save_drawing(sheet, path)


def _sample_records(dataset: Dataset, labels: list[str]) -> list[ImageRecord]:
    """Return a row of records with validation issues, one per class, then evenly spaced ones."""
    records = [record for record in dataset.pictures if record.labels] or dataset.pictures
    flagged_paths = {issue.file for issue in dataset.issues}
    sample = [record for record in records if record.path in flagged_paths][:COLUMNS]
    for label in labels:
        if not any(label in record.labels for record in sample):
            sample.append(next(record for record in records if label in record.labels))
    sample += records[:: max(1, len(records) // (COLUMNS * ROWS))]
    return list(dict.fromkeys(sample))[: COLUMNS * ROWS]


def _draw_thumbnail(record: ImageRecord, colours: dict[str, tuple[int, ...]]) -> Image.Image:
    scale = min(_CELL_WIDTH / record.width, _CELL_HEIGHT / record.height)
    size = math.ceil(record.width * scale), math.ceil(record.height * scale)
    canvas = Image.new("RGB", (_CELL_WIDTH, _CELL_HEIGHT + _CAPTION_HEIGHT), _BACKGROUND)
    canvas.paste(
        Image.fromarray(read_image(record.path, apply_exif=record.exif_applied)).resize(size)
    )

    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(13)
    corners = np.round(record.boxes * scale).tolist()
    for box, label, difficult in zip(corners, record.labels, record.difficult, strict=True):
        colour = _DIFFICULT_COLOUR if difficult else colours[label]
        draw.rectangle(box, outline=colour, width=2)
        corner = box[0], max(0, box[1] - 15)
        draw.text(corner, label, colour, font, stroke_width=2, stroke_fill="black")
    draw.text((0, size[1] + 3), f"{record.split}: {record.name}", "white", font)
    return canvas
