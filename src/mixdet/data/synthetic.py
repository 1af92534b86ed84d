"""Seeded synthetic scenes for the demo and the tests: birds and boats among clutter."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from mixdet.io.files import read_xml
from mixdet.ops import boxes

POSES: dict[str, dict[str, list[list[float]]]] = {
    "bird": {
        "flying": [
            [0, 8, 3, 7, 8, 6.5, 10, 7.5, 7, 9.5, 0, 10],
            [3.5, 7.2, 0.5, 0, 3, 1.5, 6, 7],
            [5.5, 7, 7, 0.5, 8.5, 2, 7.5, 7],
        ],
        "wading": [
            [0, 6.5, 2, 4, 7, 4, 6, 6.8],
            [5.6, 4.5, 5.6, 0, 7, 0, 10, 1.5, 6.9, 1.6, 6.9, 4.5],
            [2.6, 6.5, 3.4, 6.5, 3.4, 10, 2.6, 10],
            [4.8, 6.5, 5.6, 6.5, 5.6, 10, 4.8, 10],
        ],
        "pecking": [
            [0, 0, 3, 1, 7, 4, 8, 7, 5, 7, 2, 4.5],
            [7, 5, 9.3, 6, 10, 10, 7, 8],
            [4, 6, 5, 6.5, 3, 10, 2, 10],
        ],
        "swimming": [
            [0, 5.5, 2.5, 7, 9, 6.5, 9.5, 8.5, 8.5, 10, 1.5, 10],
            [7.3, 7, 4.5, 2.5, 5.5, 0, 8, 0, 10, 3, 7.5, 1.7, 6.3, 2.3, 9, 6.8],
        ],
    },
    "boat": {
        "sailing": [
            [0, 8.3, 10, 8, 8.5, 10, 1, 10],
            [6, 0, 6, 7.3, 0.7, 7.3],
            [6.8, 2, 9.5, 7.2, 6.8, 7.2],
        ],
        "steaming": [
            [0, 7, 10, 6.3, 9, 10, 0, 10],
            [0.8, 4, 6, 4, 6, 6.9, 0.8, 6.9],
            [1.3, 0, 2.6, 0, 2.6, 4, 1.3, 4],
            [3.9, 0.6, 5.2, 0.6, 5.2, 4, 3.9, 4],
        ],
        "heeling": [[0, 10, 0.3, 8, 10, 3.5, 8, 7.5], [0.5, 0, 6.5, 4.3, 2.5, 6.2]],
        "rowing": [
            [0, 0, 1.3, 0, 2.3, 4, 8, 4, 10, 2, 9, 6.5, 1.5, 6.5],
            [3.5, 5, 4.2, 5, 1.5, 10, 0.6, 10],
            [5.8, 5, 6.5, 5, 4, 10, 3.1, 10],
            [8, 5, 8.7, 5, 6.5, 10, 5.6, 10],
        ],
    },
}
"""The asymmetric polygons of each class and pose: x, y, x, y, ... from 0 to 10, with y down."""
_ASPECT_RATIOS = {"bird": 1.0, "boat": 1.25}
"""Width over height. It is constant within a class, so it does not reveal the pose."""

CLASSES = tuple(POSES)
WIDTH, HEIGHT = 320, 240

_CLASS_PROBABILITY = 0.36
_SECOND_OBJECT_PROBABILITY = 0.3
_HEIGHT_RANGE = (66, 104)
_VERTEX_JITTER = 0.25  # On the poses' grid of 10.
_ROTATION_STD = np.radians(5)
_OCCLUSION_PROBABILITY = 0.3
# HOG is sensitive to contrast polarity, so a class with both polarities would double its modes.
_BRIGHTNESS = {"bird": (155, 220), "boat": (40, 105)}
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class _SceneObject:
    label: str
    pose: str
    box: np.ndarray


def write_scenes(directory: Path, *, seed: int, train: int, val: int, test: int) -> None:
    """Write `train`, `val` and `test` scenes to `directory`, in the VOC devkit's layout."""
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for index, (split, count) in enumerate({"train": train, "val": val, "test": test}.items()):
        rng = np.random.default_rng([seed, index])
        names = [f"{split}{i:04}" for i in range(count)]
        for name, assignment in zip(names, _assign_objects(count, rng), strict=True):
            pixels, objects = _render_scene(assignment, rng)
            Image.fromarray(pixels).save(directory / "JPEGImages" / f"{name}.jpg", quality=90)
            _create_annotation(name, objects).write(directory / "Annotations" / f"{name}.xml")
        listing = "".join(f"{name}\n" for name in names)
        (directory / "ImageSets/Main" / f"{split}.txt").write_text(listing, "utf-8", newline="\n")


def read_poses(directory: Path, label: str) -> dict[str, list[str]]:
    """Return the poses of the objects of `label` by record name, in the order of their boxes."""
    return {
        file.stem: [
            element.findtext("pose", "")
            for element in read_xml(file).iterfind("object")
            if element.findtext("name") == label
        ]
        for file in sorted((directory / "Annotations").glob("*.xml"))
    }


def _assign_objects(count: int, rng: Generator) -> list[list[tuple[str, str]]]:
    """Return the (class, pose) pairs of `count` scenes. Poses cycle, so they are balanced."""
    assignments: list[list[tuple[str, str]]] = [[] for _ in range(count)]
    for label, poses in POSES.items():
        scenes = rng.permutation(count)[: round(_CLASS_PROBABILITY * count)]
        repeated = scenes[: round(_SECOND_OBJECT_PROBABILITY * len(scenes))]
        for index, scene in enumerate([*scenes, *repeated]):
            assignments[scene].append((label, list(poses)[index % len(poses)]))
    return assignments


def _render_scene(
    assignment: list[tuple[str, str]], rng: Generator
) -> tuple[np.ndarray, list[_SceneObject]]:
    canvas = _render_background(rng)
    objects: list[_SceneObject] = []
    for label, pose in assignment:
        box = _sample_free_box(_ASPECT_RATIOS[label], [item.box for item in objects], rng)
        if box is not None:
            objects.append(_SceneObject(label, pose, box))
    _draw_distractors(canvas, [item.box for item in objects], rng)
    for item in objects:
        polygons = _sample_polygons(POSES[item.label][item.pose], rng)
        _draw_polygons(canvas, item.label, polygons, item.box, rng)
        if rng.random() < _OCCLUSION_PROBABILITY:
            centre = rng.uniform(item.box[:2], item.box[2:])
            _draw_blob(
                canvas, centre, rng.uniform(0.2, 0.35, 2) * boxes.compute_sizes(item.box), rng
            )
    _draw_lines(canvas, 6, rng)
    noisy = cv2.GaussianBlur(canvas, (0, 0), 0.7) + 4 * rng.standard_normal((HEIGHT, WIDTH, 1))
    return noisy.clip(0, 255).astype(np.uint8), objects


def _render_background(rng: Generator) -> np.ndarray:
    patches = rng.normal(rng.uniform(100, 160, (4, 5, 1)), 12, (4, 5, 3)).astype(np.uint8)
    canvas = cv2.resize(patches, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    for _ in range(30):
        _draw_blob(canvas, rng.uniform(0, [WIDTH, HEIGHT]), rng.uniform(8, 45, 2), rng)
    _draw_lines(canvas, 14, rng)
    return canvas


def _sample_free_box(
    aspect_ratio: float, occupied: list[np.ndarray], rng: Generator
) -> np.ndarray | None:
    """Return an integer box with an IoU under 0.03 with all of `occupied`, or None."""
    for _ in range(100):
        size = rng.uniform(*_HEIGHT_RANGE) * np.array([aspect_ratio * rng.uniform(0.94, 1.06), 1])
        corner = rng.uniform(4, np.array([WIDTH, HEIGHT]) - size - 4)
        box = np.concatenate([corner, corner + size]).round()
        if (boxes.compute_iou(box[None], np.reshape(occupied, (-1, 4))) < 0.03).all():
            return box
    return None


def _sample_polygons(pose: list[list[float]], rng: Generator) -> list[np.ndarray]:
    """Return the polygons of `pose`, jittered, rotated and randomly flipped, in the unit square."""
    angle = rng.normal(0, _ROTATION_STD)
    transform = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    transform *= [rng.choice([-1, 1]), 1]
    polygons = [rng.normal(np.reshape(part, (-1, 2)), _VERTEX_JITTER) @ transform for part in pose]
    points = np.concatenate(polygons)
    return [(polygon - points.min(axis=0)) / np.ptp(points, axis=0) for polygon in polygons]


def _draw_distractors(canvas: np.ndarray, occupied: list[np.ndarray], rng: Generator) -> None:
    """Draw hard negatives: half of one pose, with an upside-down polygon of another."""
    for _ in range(rng.integers(1, 3)):
        label = CLASSES[rng.integers(len(CLASSES))]
        box = _sample_free_box(_ASPECT_RATIOS[label], occupied, rng)
        if box is not None:
            first, second = _sample_half_pose(label, rng), _sample_half_pose(label, rng)
            _draw_polygons(canvas, label, [*first, second[0] * [1, -1] + [0, 1]], box, rng)
            occupied = [*occupied, box]


def _sample_half_pose(label: str, rng: Generator) -> list[np.ndarray]:
    """Return half of the polygons of a random pose of `label`, in random order."""
    poses = list(POSES[label].values())
    polygons = _sample_polygons(poses[rng.integers(len(poses))], rng)
    return [polygons[i] for i in rng.permutation(len(polygons))[::2]]


def _draw_polygons(
    canvas: np.ndarray, label: str, polygons: list[np.ndarray], box: np.ndarray, rng: Generator
) -> None:
    colour = _sample_colour(*_BRIGHTNESS[label], rng)
    for polygon in polygons:
        _fill_polygon(canvas, box[:2] + polygon * boxes.compute_sizes(box), rng.normal(colour, 10))


def _draw_lines(canvas: np.ndarray, count: int, rng: Generator) -> None:
    for _ in range(count):
        start = rng.uniform(0, [WIDTH, HEIGHT])
        endpoints = np.array([start, rng.normal(start, 45)]).astype(int).tolist()
        colour = _sample_colour(50, 210, rng).tolist()
        cv2.line(canvas, endpoints[0], endpoints[1], colour, int(rng.integers(1, 4)), cv2.LINE_AA)


def _draw_blob(canvas: np.ndarray, centre: np.ndarray, radii: np.ndarray, rng: Generator) -> None:
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 9)))
    polygon = centre + radii * np.column_stack([np.cos(angles), np.sin(angles)])
    _fill_polygon(canvas, polygon, _sample_colour(70, 190, rng))


def _sample_colour(min_brightness: int, max_brightness: int, rng: Generator) -> np.ndarray:
    return rng.normal(rng.uniform(min_brightness, max_brightness), 18, 3)


def _fill_polygon(canvas: np.ndarray, polygon: np.ndarray, colour: np.ndarray) -> None:
    points = (polygon * 2**_SUBPIXEL_BITS).round().astype(np.int32)
    cv2.fillPoly(canvas, [points], colour.clip(0, 255).tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)


def _create_annotation(name: str, objects: list[_SceneObject]) -> ElementTree:
    root = Element("annotation")
    _add_children(root, filename=f"{name}.jpg")
    _add_children(SubElement(root, "source"), database="mixdet synthetic scenes")
    _add_children(SubElement(root, "size"), width=WIDTH, height=HEIGHT, depth=3)
    for item in objects:
        element = SubElement(root, "object")
        _add_children(element, name=item.label, pose=item.pose, truncated=0, difficult=0)
        xmin, ymin, xmax, ymax = boxes.to_voc(item.box).astype(int)
        _add_children(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    indent(root)
    return ElementTree(root)


def _add_children(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)
