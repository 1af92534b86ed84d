"""The rows of a YOLO label file: boxes, boxes with keypoints, and polygons."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from mixdet.data.parsing import (
    MAX_NORMALISED_COORDINATE,
    Box,
    convert_centre_to_box,
    convert_polygon_to_box,
    parse_number,
)
from mixdet.io.files import FileError, read_lines

_POSE_SAMPLE_SIZE = 200


def parse_row(file: Path, location: str, line: str, *, is_pose: bool) -> tuple[int, Box]:
    """Return the class id and normalised corners of a box, a pose or a polygon."""
    class_id, *values = map(parse_number, line.split())
    is_box = len(values) in (4, 5) or (is_pose and len(values) > 4)
    is_polygon = len(values) >= 6 and len(values) % 2 == 0
    if not (class_id.is_integer() and (is_box or is_polygon) and all(map(math.isfinite, values))):
        expected = "'class x y width height', with or without keypoints, or a polygon"
        raise FileError(file, f"{location} must be {expected}, got {line[:60]!r}")
    if (largest := max(values[:4] if is_box else values)) > MAX_NORMALISED_COORDINATE:
        raise FileError(file, f"{location} must be in fractions, not in pixels, got {largest:g}")
    box = convert_centre_to_box(*values[:4]) if is_box else convert_polygon_to_box(values)
    return int(class_id), box


def infer_pose_format(label_files: Iterable[Path]) -> bool:
    """Return whether the long rows in `label_files` are boxes with keypoints, not polygons."""
    rows = []
    for file in islice(label_files, _POSE_SAMPLE_SIZE):
        with suppress(FileError):
            fields = (line.split() for line in read_lines(file) if not line.startswith("#"))
            rows += [list(map(parse_number, row[1:])) for row in fields if len(row) > 6]
    if len(set(map(len, rows))) != 1:  # The keypoint count is constant.
        return False
    values = np.nan_to_num(rows[:_POSE_SAMPLE_SIZE]).clip(-9, 9)
    has_triples = bool(values.shape[1] % 3 == 1 and values[:, 2:4].all())  # x, y and visibility.
    if values.shape[1] % 2 or (has_triples and np.isin(values[:, 6::3], (0, 1, 2)).all()):
        return has_triples
    point_sets = values.reshape(len(values), -1, 2)
    pose_fraction = np.mean([_is_plausible_pose(points) for points in point_sets])
    return bool(
        pose_fraction >= 0.6
        and np.mean([_is_plausible_polygon(points) for points in point_sets]) < 0.8 * pose_fraction
    )


def _is_plausible_pose(points: np.ndarray) -> bool:
    """Return whether `points`, (n, 2), are a centre, a size and keypoints inside that box."""
    centre, size, keypoints = points[0], points[1], points[2:]
    visible = keypoints[(keypoints > 0).any(axis=1)]
    is_inside_image = (abs(centre - 0.5) + size / 2 <= 0.55).all()
    return bool(is_inside_image and (abs(visible - centre) <= 0.6 * size).all())


def _is_plausible_polygon(points: np.ndarray) -> bool:
    """Return whether `points` form a simple polygon whose second vertex is not an outlier."""
    others = np.delete(points, 1, axis=0)
    if abs(points[1] - others.mean(axis=0)).max() > 2 * np.ptp(others, axis=0).max():
        return False
    edges, offsets = np.roll(points, -1, axis=0) - points, points - points[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, axis=1) < -1e-12
    return not (straddles & straddles.T).any()
