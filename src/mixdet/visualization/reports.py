"""Self-contained HTML reports: rendering of their templates, and images as data URIs."""

import base64
import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw

from mixdet.data.records import ImageRecord
from mixdet.features.sources import read_record_image
from mixdet.ops import boxes as geometry
from mixdet.utils.files import write_atomically
from mixdet.visualization.glyphs import render_filter

GROUND_TRUTH_COLOUR, DETECTION_COLOUR = "#00d26a", "#ff3b6b"
"""The colours of ground-truth and detected boxes, in crops and their legends."""

# The crops of many classes come from the same images. `render_page` empties the cache.
_MAX_CACHED_PIXELS, _read_cached_image = 1_000_000, lru_cache(200)(read_record_image)


def render_page(template: str, **values: Any) -> str:
    """Return the HTML of `template`, a path in the package, with `values` escaped."""
    _read_cached_image.cache_clear()
    environment = Environment(
        loader=PackageLoader("mixdet", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(labelled=GROUND_TRUTH_COLOUR, detected=DETECTION_COLOUR)
    return environment.get_template(template).render(values)


def save_page(page: str, path: Path) -> None:
    """Write the HTML `page` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def create_filter_uri(weights: np.ndarray) -> str:
    """Return a PNG data URI of the (rows, columns, channels) filter `weights`."""
    return _encode_data_uri(Image.fromarray(render_filter(weights)), "png")


def create_crop_uri(
    record: ImageRecord,
    box: np.ndarray,
    *,
    context_scale: float,
    outlines: Sequence[tuple[np.ndarray, str]],
    output_size: int = 160,
) -> str:
    """Return a JPEG data URI of a square crop around `box`, `output_size` pixels wide.

    Its side is `context_scale` times the longer side of `box`. `outlines` are (box, colour).
    """
    side = round(context_scale * geometry.compute_sizes(box).max()) + 1
    left, top = np.round((box[:2] + box[2:] - side) / 2).astype(int).tolist()
    # Resize only the part inside the image: the square of a huge box would not fit in memory.
    square = np.array([left, top, left + side, top + side])
    region = geometry.clip_boxes(square, record.width, record.height)

    def map_to_canvas(corners: np.ndarray) -> np.ndarray:
        return np.round((corners - [left, top, left, top]) * output_size / side).astype(int)

    destination = map_to_canvas(region)
    size = np.maximum(geometry.compute_sizes(destination), 1).tolist()
    canvas = Image.new("RGB", (output_size, output_size), "lightgrey")
    is_small = record.width * record.height <= _MAX_CACHED_PIXELS
    image = _read_cached_image(record) if is_small else read_record_image(record)
    visible = Image.fromarray(image).resize(size, box=tuple(region.tolist()))
    canvas.paste(visible, destination[:2].tolist())
    draw = ImageDraw.Draw(canvas)
    for corners, colour in outlines:
        draw.rectangle(map_to_canvas(corners).tolist(), outline=colour, width=2)
    return _encode_data_uri(canvas, "jpeg")


def _encode_data_uri(image: Image.Image, image_format: str) -> str:
    encoded = io.BytesIO()
    image.save(encoded, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}"
