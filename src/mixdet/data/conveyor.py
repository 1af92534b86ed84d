"""A seeded synthetic conveyor belt, for the tutorial and the tests of tracking."""

import csv
import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mixdet.io.video import VideoFrame, write_video
from mixdet.ops.boxes import clip_boxes, compute_areas

CLASSES = ("nut", "bracket")
WIDTH, HEIGHT = 320, 160

_FRAME_RATE = 25
_SIZE_RANGE = (48, 60)
_LANE_CENTRES = (42, 118)
_OUTLINES = {
    "nut": [(0, 0.5), (0.25, 0), (0.75, 0), (1, 0.5), (0.75, 1), (0.25, 1)],
    "bracket": [(0, 0), (0.4, 0), (0.4, 0.6), (1, 0.6), (1, 1), (0, 1)],
}
_MIN_ANNOTATED_FRACTION = 0.5


class ConveyorFrame(NamedTuple):
    """An RGB image, and the (objects, 4) boxes of all objects, whether in view or not."""

    image: np.ndarray
    boxes: np.ndarray


class Conveyor:
    """`object_count` parts in two lanes, which enter at the left edge and leave at the right.

    `speed` is in pixels per frame, and `spacing` is the minimum gap in a lane, in pixels.
    """

    def __init__(
        self, object_count: int, *, seed: int, speed: float = 8, spacing: float = 30
    ) -> None:
        rng = np.random.default_rng(seed)
        self.labels = [CLASSES[i] for i in rng.integers(len(CLASSES), size=object_count)]
        self._seed, self._speed = seed, speed
        self._colours = rng.normal(rng.uniform(160, 220, (object_count, 1)), 12, (object_count, 3))
        self._boxes = np.zeros((object_count, 4))
        lane_ends = np.zeros(len(_LANE_CENTRES))
        for index, box in enumerate(self._boxes):
            lane, size = index % len(lane_ends), rng.uniform(*_SIZE_RANGE)
            right = lane_ends[lane] - spacing * rng.uniform(1, 2)
            top = _LANE_CENTRES[lane] + rng.uniform(-5, 5) - size / 2
            box[:] = right - size, top, right, top + size
            lane_ends[lane] = box[0]
        self.frame_count = math.ceil((WIDTH - lane_ends.min()) / speed) + 1
        texture = rng.normal(80, 10, (HEIGHT // 8, WIDTH // 8, 1)).repeat(3, axis=2)
        self._belt = cv2.resize(texture.astype(np.uint8), (WIDTH, HEIGHT))

    def render_frame(self, index: int) -> ConveyorFrame:
        """Return frame `index`. The belt is empty in frame 0, and in the last frame."""
        offset = index * self._speed
        canvas = np.roll(self._belt, round(offset), axis=1)
        boxes = self._boxes + np.array([offset, 0, offset, 0])
        for i in np.flatnonzero((boxes[:, 2] > 0) & (boxes[:, 0] < WIDTH)):
            corner, size = boxes[i, :2], boxes[i, 2] - boxes[i, 0]
            outline = (corner + size * np.array(_OUTLINES[self.labels[i]])).round().astype(np.int32)
            cv2.fillPoly(canvas, [outline], self._colours[i].tolist(), cv2.LINE_AA)
            if self.labels[i] == "nut":
                centre = (corner + size / 2).round().astype(int).tolist()
                cv2.circle(canvas, centre, round(size / 4), (70, 70, 70), cv2.FILLED, cv2.LINE_AA)
        noise = np.random.default_rng([self._seed, index]).normal(0, 3, (HEIGHT, WIDTH, 1))
        return ConveyorFrame((canvas + noise).clip(0, 255).astype(np.uint8), boxes)

    def write_video(self, path: Path) -> None:
        """Write all frames to `path`, as an MP4 file."""
        with write_video(path) as write_frame:
            for i in range(self.frame_count):
                image = self.render_frame(i).image
                write_frame(VideoFrame(image, i, i / _FRAME_RATE, (i + 1) / _FRAME_RATE))

    def write_dataset(self, directory: Path) -> None:
        """Write the frames with objects at least half in view, and their CSV, to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "label", "xmin", "ymin", "xmax", "ymax"])
            for index in range(self.frame_count):
                (image, boxes), name = self.render_frame(index), f"{index:04}.jpg"
                visible = clip_boxes(boxes, WIDTH, HEIGHT)
                fractions = compute_areas(visible) / compute_areas(boxes)
                annotated = np.flatnonzero(fractions >= _MIN_ANNOTATED_FRACTION)
                if len(annotated):
                    Image.fromarray(image).save(directory / name, quality=90)
                for i in annotated:
                    writer.writerow([name, self.labels[i], *visible[i].round(1).tolist()])
